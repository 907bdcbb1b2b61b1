"""Scoring results against labels, into `metrics.json` and `report.html`."""

import json
import logging
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dist import is_main_process
from mmengine.evaluator import BaseMetric

from sam_peft.errors import UserError
from sam_peft.evaluation.base import ImageMetric, check_pair
from sam_peft.evaluation.counting import CountMetric
from sam_peft.evaluation.episodes import EpisodeMetric
from sam_peft.evaluation.foreground import ForegroundMetric
from sam_peft.evaluation.matching import Matches
from sam_peft.evaluation.objects import ObjectMetric
from sam_peft.evaluation.regions import RegionMetric, class_maps
from sam_peft.formats.atomic import write_text
from sam_peft.formats.coco import write_coco
from sam_peft.formats.images import read_image
from sam_peft.formats.ledger import Ledger
from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Instance, Legend, Record
from sam_peft.inference.advice import scale_advice
from sam_peft.inference.packing import pack, unpack
from sam_peft.inference.result import Result
from sam_peft.registry import METRICS
from sam_peft.visualization.overlay import write_overlay
from sam_peft.visualization.panel import Panel, areas_by_class
from sam_peft.visualization.report import Report, write_report

log = logging.getLogger(__name__)
REPORTED: tuple[type[ImageMetric], ...] = ObjectMetric, CountMetric, RegionMetric, ForegroundMetric


@dataclass
class _Scored:
    """What stays in memory of one image. Its record has no instances."""

    record: Record
    legend: Legend
    summaries: dict[type[BaseMetric], Any]
    suggested_scale: float | None
    panel: Path


def score_results(
    pairs: Iterable[tuple[Record, Result]],
    legend: Legend,
    out: Path,
    *,
    title: str,
    notes: Sequence[str] = (),
) -> dict[str, float]:
    """Score truths and results, one pair at a time, and write the two files in `out`."""
    out = Path(out)
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as spool:
        scored = [
            _score(record, result, read_image(record.path), Path(spool)) for record, result in pairs
        ]
        return _conclude(scored, legend, out, title, notes)


def write_metrics(out: Path, metrics: dict[str, float]) -> None:
    write_text(out / "metrics.json", json.dumps(metrics, indent=2, default=float) + "\n")


@METRICS.register_module()
class ReportMetric(BaseMetric):
    """`score_results` as the one metric of a test loop. Ranks need a common file system.

    `show_dir` gets an overlay of each image, and `out_file` the predictions as a COCO data set.
    `episodes` has the arguments of an `EpisodeMetric`, whose figures then lead the report.
    """

    default_prefix = ""

    def __init__(
        self,
        out_dir: str | Path,
        title: str = "Test score",
        notes: Sequence[str] = (),
        show_dir: str | Path | None = None,
        out_file: str | Path | None = None,
        episodes: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.out_dir, self.title, self.notes = Path(out_dir), title, notes
        self.show_dir, self.out_file = show_dir, Path(out_file) if out_file else None
        self.episodes = None if episodes is None else EpisodeMetric(**episodes)
        self.spool = self.out_dir / ".partial-report"
        if self.out_file:
            Ledger(self.out_file.parent, "test").check([self.out_file])

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            record, result = sample["record"], sample["result"]
            image = read_image(record.path)
            scored = _score(record, result, image, self.spool)
            if self.episodes:
                scored.summaries[EpisodeMetric] = self.episodes.summarize(sample)
            if self.show_dir:
                found = Record(record.path, record.name, record.shape, result.instances)
                write_overlay(
                    _overlay_path(Path(self.show_dir), record), image, found, result.legend
                )
            if self.out_file:
                write_text(scored.panel.with_suffix(".found"), json.dumps(pack(result.instances)))
            self.results.append(scored)

    def compute_metrics(self, results: list[_Scored]) -> dict[str, float]:
        if not results:
            return {}
        if self.out_file:
            with Ledger(self.out_file.parent, "test").writing(self.out_file) as draft:
                write_coco(draft, results[0].legend, map(_found_record, results))
        return _conclude(results, results[0].legend, self.out_dir, self.title, self.notes)

    def evaluate(self, size: int) -> dict[str, float]:
        try:
            return super().evaluate(size)
        finally:
            if is_main_process():
                shutil.rmtree(self.spool, ignore_errors=True)


def _overlay_path(folder: Path, record: Record) -> Path:
    name = record.name if record.name.endswith(".jpg") else f"{record.name}.jpg"
    path = folder.joinpath(*(part for part in name.split("/") if part != ".."))
    if path.parent.resolve() == record.path.parent.resolve():
        raise UserError(f"{path.parent} holds the images. Give the overlays another folder.")
    return path


def _found_record(scored: _Scored) -> Record:
    record, packed = scored.record, json.loads(scored.panel.with_suffix(".found").read_bytes())
    return Record(record.path, record.name, record.shape, unpack(packed, record.shape))


def _score(record: Record, result: Result, image: np.ndarray, spool: Path) -> _Scored:
    check_pair(record, result)
    summaries: dict[type[BaseMetric], Any] = {
        metric: metric().summarize(record, result) for metric in REPORTED
    }
    panel = Panel.of(record.name, image)
    panel.draw("ignore", [Instance(mask) for mask in record.ignore])
    if matches := summaries[ObjectMetric]:
        _mark_objects(panel, record, result, matches)
    else:
        _mark_regions(panel, record, result)
    panel.draw("truth", record.instances)
    file = spool / f"{uuid.uuid4().hex}.panel"
    panel.save(file)
    bare = Record(record.path, record.name, record.shape)
    return _Scored(bare, result.legend, summaries, result.suggested_scale, file)


def _mark_objects(panel: Panel, record: Record, result: Result, matches: Matches) -> None:
    correct, counted = matches.hit[:, 0], ~matches.ignored[:, 0]
    panel.draw("correct", result.instances, correct)
    panel.draw("missed", record.instances, matches.missed)
    panel.draw("false", result.instances, counted & ~correct)
    found = [each for each, counts in zip(result.instances, counted, strict=True) if counts]
    panel.found = areas_by_class(found, len(matches.classes))
    panel.true = areas_by_class(record.instances, len(matches.classes))
    panel.missed, panel.false = len(panel.layers["missed"]), len(panel.layers["false"])


def _mark_regions(panel: Panel, record: Record, result: Result) -> None:
    """A pixel given the wrong class is a false find; one given no class is missed."""
    truth, found = class_maps(record, result)
    classes = len(result.legend.classes)

    def regions(pixels: np.ndarray, where: np.ndarray) -> list[Instance]:
        masks = (Mask.from_array((pixels == label + 1) & where) for label in range(classes))
        return [Instance(mask, label) for label, mask in enumerate(masks) if mask.area]

    scored = truth >= 0
    missed, false = regions(truth, found == 0), regions(found, scored & (found != truth))
    panel.draw("correct", regions(found, found == truth))
    panel.draw("missed", missed)
    panel.draw("false", false)
    panel.found = areas_by_class(regions(found, scored), classes)
    panel.true = areas_by_class(regions(truth, scored), classes)
    panel.missed, panel.false = (sum(each.mask.area for each in side) for side in (missed, false))


def _conclude(
    scored: list[_Scored], legend: Legend, out: Path, title: str, notes: Sequence[str]
) -> dict[str, float]:
    if not scored:
        raise UserError("There is no labelled image to score.")
    metrics = {
        f"{metric.default_prefix}/{name}": value
        for metric in scored[0].summaries
        for name, value in metric().compute_metrics([s.summaries[metric] for s in scored]).items()
    }
    write_metrics(out, metrics)
    advice = scale_advice({each.record.name: each.suggested_scale for each in scored})
    for line in advice:
        log.warning(line)
    report = Report(title, legend, [*notes, *advice], metrics)
    write_report(out / "report.html", report, [each.panel for each in scored])
    return metrics
