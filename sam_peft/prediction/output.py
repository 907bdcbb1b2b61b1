"""The folder of results that `predict` fills: which files it has, and which are up to date.

A hidden folder keeps an entry for each finished image, written after the image's own files. The
tables, the COCO file and the report are streamed from the entries when all images are done.
"""

import json
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from sam_peft.errors import UserError
from sam_peft.formats.atomic import write_text
from sam_peft.formats.coco import write_coco
from sam_peft.formats.images import gather_images
from sam_peft.formats.labelme import write_labelme
from sam_peft.formats.ledger import STATE, Ledger, key_of
from sam_peft.formats.mask_images import write_mask_image
from sam_peft.formats.records import Legend, Record
from sam_peft.inference.packing import pack, unpack
from sam_peft.inference.result import Result
from sam_peft.inference.tables import write_csv
from sam_peft.inference.traits import COLUMNS, count_by_class, in_units, measure
from sam_peft.prediction.jobs import Job, Origin, make_jobs
from sam_peft.visualization.overlay import write_overlay
from sam_peft.visualization.panel import Panel, areas_by_class
from sam_peft.visualization.report import Report, write_report

SUFFIXES = {"overlays": ".jpg", "masks": ".png", "labelme": ".json"}
SUMMARIES = ("annotations.json", "counts.csv", "objects.csv", "label_next.csv", "report.html")


class OutputFolder:
    def __init__(self, root: Path, legend: Legend, labelme: bool) -> None:
        self.root, self.legend = root, legend
        self.kinds = [kind for kind in SUFFIXES if labelme or kind != "labelme"]
        self.state = root / STATE
        self.entries, self.settings_file = self.state / "images", self.state / "settings"
        self.ledger = Ledger(root, "written")

    def _file(self, job: Job | Origin, kind: str) -> Path:
        return self.root / kind / f"{job.stem}{SUFFIXES[kind]}"

    def _entry(self, job: Job | Origin, part: str = "result") -> Path:
        return self.entries / f"{key_of(job.stem)}.{part}"

    def _done(self) -> list[Origin]:
        files = self.entries.glob("[!.]*.origin")
        return [Origin.read(file) for file in files if file.with_suffix(".result").exists()]

    def jobs(self, inputs: Sequence[str | Path]) -> list[Job]:
        depths = gather_images(inputs, self.root)
        return make_jobs(depths, self._done(), self.entries, self._worked_on)

    def _worked_on(self, done: Origin) -> bool:
        """Whether its files could not be written again as they are; a label file may be checked."""
        return self._weeded(done) or any(
            file.exists() and not (kind in self.kinds and self.ledger.is_ours(file))
            for kind in SUFFIXES
            for file in [self._file(done, kind)]
        )

    def _missing(self, job: Job) -> list[str]:
        return [
            kind
            for kind in self.kinds
            if not self._file(job, kind).exists() and not (kind == "labelme" and self._weeded(job))
        ]

    def _weeded(self, job: Job | Origin) -> bool:
        """Whether the user took this label file out of the folder, so as not to train on it."""
        file = self._file(job, "labelme")
        deleted = self.ledger.wrote(file) and not file.exists()
        return deleted and self._entry(job).exists() and (self.root / "labelme").exists()

    def _follow(self, job: Job, old: Origin) -> None:
        """Note where an unchanged image is now, also in its label file unless that was mended."""
        if job.link != old.link and self.ledger.is_ours(file := self._file(job, "labelme")):
            with self.ledger.writing(file) as draft:
                write_labelme(draft, self.legend, _record(*next(self.read([job]))))
        if (job.link, job.status) != (old.link, old.status):
            job.origin().write(self._entry(job, "origin"))

    @contextmanager
    def claimed(self, jobs: Sequence[Job]) -> Iterator[None]:
        """Keep other runs out, having made sure that the folder is no input and nobody's work."""
        if self.root.exists() and not self.root.is_dir():
            raise UserError(f"{self.root} is a file; --out names a folder.")
        folders = [self.root / kind for kind in SUFFIXES]
        resolved = {folder.resolve() for folder in folders}
        for job in jobs:
            if resolved.intersection(job.path.resolve().parents):
                raise UserError(f"{job.path} lies where results would go. Choose another --out.")
        self.ledger.check(self.root / name for name in SUMMARIES)
        for folder in folders:
            if not self.settings_file.exists() and folder.exists() and any(folder.iterdir()):
                raise UserError(f"{folder} is not from a prediction. Choose another --out.")
        self.state.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.state / "lock").acquire(timeout=0)
        except Timeout as error:
            raise UserError(f"Another prediction is writing to {self.root}.") from error
        with lock:
            yield

    def prepare(self, jobs: Sequence[Job], settings: str) -> list[Job]:
        """Remove what is out of date, or refuse with nothing removed. Return the jobs to do.

        Other settings' results go only if all their images are among `jobs`, to be done again.
        """
        same = self.settings_file.exists() and self.settings_file.read_text("utf-8") == settings
        stale = [job for job in jobs if not (same and job.same)]
        stale += [replace(job, stem=job.former) for job in jobs if job.former]
        files = [self._file(job, kind) for job in stale for kind in SUFFIXES]
        present = [path for kind in SUFFIXES for path in (self.root / kind).rglob("*")]
        if not same:
            if set(self.entries.glob("[!.]*.result")) - {self._entry(job) for job in stale}:
                raise UserError(
                    f"{self.root} holds other images' results from another model, scale or "
                    "precision. Choose another --out."
                )
            files += filter(self.ledger.wrote, present)
        files = list(dict.fromkeys(files))
        self.ledger.check(files)
        if stale:
            files += [self.root / name for name in SUMMARIES]
        left_by_kills = [
            path
            for path in (*present, *self.root.iterdir(), *self.entries.glob("*"))
            if path.name.startswith(".partial-") and path.is_file()
        ]
        # Entries go first: without one, whatever remains of an image's files is out of date.
        parts = [self._entry(job, part) for part in ("result", "origin", "panel") for job in stale]
        for path in (*parts, *files, *left_by_kills):
            path.unlink(missing_ok=True)
        if "labelme" in self.kinds and not (self.root / "labelme").exists():
            files += [self._file(done, "labelme") for done in self._done()]
        for path in files:
            self.ledger.forget(path)  # or it would pass for one that the user weeded out
        if not same:
            shutil.rmtree(self.entries, ignore_errors=True)
            write_text(self.settings_file, settings)
        for job in jobs:
            if same and job.same:
                self._follow(job, job.same)
        return [job for job in jobs if not self._entry(job).exists() or self._missing(job)]

    def earlier_result(self, job: Job) -> Result | None:
        """What a finished image's missing files are to show. Another device might differ a little.

        It has no foreground map, which no file needs.
        """
        for _, entry in self.read([job]):
            record, no_map = _record(job, entry), np.zeros((0, 0), np.uint8)
            more = entry["suggested_scale"], entry["doubt"]
            return Result(self.legend, record.shape, record.instances, no_map, *more)
        return None

    def write_image(self, job: Job, image: np.ndarray, result: Result, photo_pixels: int) -> None:
        legend, instances = self.legend, result.instances
        record = Record(job.path, job.name, result.shape, instances)
        # Compressing a picture leaves Python free for the rest.
        with ThreadPoolExecutor() as threads:
            files = threads.map(partial(self._write_file, job, image, record), self._missing(job))
            panel = Panel.of(job.name, image, photo_pixels)
            panel.draw("found", instances)
            panel.found = areas_by_class(instances, len(legend.classes))
            panel.overlay = self._file(job, "overlays").relative_to(self.root).as_posix()
            panel.save(self._entry(job, "panel"))
            traits = measure(instances, legend, result.shape)
            job.origin().write(self._entry(job, "origin"))
            list(files)
        entry = {
            "shape": [int(side) for side in result.shape],
            "instances": pack(instances),
            "counts": count_by_class(instances, legend),
            "traits": traits,
            "suggested_scale": result.suggested_scale and float(result.suggested_scale),
            "doubt": float(result.doubt),
        }
        write_text(self._entry(job), json.dumps(entry, separators=(",", ":")))

    def _write_file(self, job: Job, image: np.ndarray, record: Record, kind: str) -> None:
        with self.ledger.writing(self._file(job, kind)) as draft:
            if kind == "overlays":
                write_overlay(draft, image, record, self.legend)
            else:
                (write_mask_image if kind == "masks" else write_labelme)(draft, self.legend, record)

    def read(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, dict[str, Any]]]:
        """The entries of those `jobs` that are done, one at a time."""
        for job in jobs:
            if self._entry(job).exists():
                yield job, json.loads(self._entry(job).read_bytes())

    def write_summaries(
        self, jobs: Sequence[Job], report: Report, pixel_size: float | None, unit: str
    ) -> None:
        counts = (
            {"image": job.name, "class": name, "count": count}
            for job, entry in self.read(jobs)
            for name, count in zip(self.legend.classes, entry["counts"], strict=True)
        )
        with self.ledger.writing(self.root / "counts.csv") as draft:
            write_csv(draft, ("image", "class", "count"), counts)
        traits = (
            {"image": job.name, **row}
            for job, entry in self.read(jobs)
            for row in in_units(entry["traits"], pixel_size, unit)
        )
        with self.ledger.writing(self.root / "objects.csv") as draft:
            write_csv(draft, ("image", *COLUMNS[self.legend.task]), traits)
        with self.ledger.writing(self.root / "annotations.json") as draft:
            write_coco(draft, self.legend, (_record(*done) for done in self.read(jobs)))
        self._write_ranking(jobs)
        panels = [self._entry(job, "panel") for job in jobs if self._entry(job).exists()]
        with self.ledger.writing(self.root / "report.html") as draft:
            write_report(draft, report, panels)

    def _write_ranking(self, jobs: Sequence[Job]) -> None:
        rows = [{"image": job.name, "doubt": entry["doubt"]} for job, entry in self.read(jobs)]
        with self.ledger.writing(self.root / "label_next.csv") as draft:
            write_csv(draft, ("image", "doubt"), sorted(rows, key=lambda row: -row["doubt"]))


def _record(job: Job, entry: dict[str, Any]) -> Record:
    shape = tuple(entry["shape"])
    return Record(job.path, job.name, shape, unpack(entry["instances"], shape))
