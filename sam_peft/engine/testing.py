"""MMEngine's test loop, on a checkpoint or an adapter file."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.registry import DefaultScope
from mmengine.runner import Runner

from sam_peft.datasets.few_shot import SYNTHETIC_NOTE, FewShotDataset, unseen
from sam_peft.engine.adapter_file import FILE_NAME, read_adapter
from sam_peft.engine.configs import (
    Options,
    building,
    is_ours,
    load_config,
    own_datasets,
    resolve_weights,
)
from sam_peft.engine.flags import (
    Outputs,
    draw_predictions,
    listed_metrics,
    save_predictions,
    use_tta,
)
from sam_peft.engine.runner import build_runner
from sam_peft.errors import UserError
from sam_peft.evaluation.scoring import REPORTED, write_metrics
from sam_peft.formats.files import fold
from sam_peft.formats.records import Record, legend_from
from sam_peft.registry import DATASETS, SCOPE

log = logging.getLogger(__name__)
PERHAPS_SEEN = "If the model was trained on these images, this is a training score, and too high."


def fair_records(
    dataset: FewShotDataset, support: Sequence[Record] = ()
) -> tuple[list[Record], list[str]]:
    """The images to score, without copies of those that the model saw; and notes for the report."""
    records, notes = dataset.records, []
    training = dataset.data.splits.get("train") if dataset.split != "train" else None
    for kind, shown in ("support", support), ("training", training):
        if not shown:
            continue
        new, left_out = unseen(records, shown, kind)
        records = new or records
        flattered = (
            f"All are copies of {kind} images: if the model saw them, its score is too high."
        )
        notes += left_out if new else [flattered]
    for note in notes:
        log.warning(note)
    return records, notes + [PERHAPS_SEEN] * (dataset.split == "train")


class _OwnThreshold(Hook):
    """Keeps a score threshold from the command line, which the checkpoint's would replace."""

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        checkpoint["state_dict"]["score_threshold"] = torch.tensor(float(self.threshold))


class _SameClasses(Hook):
    """Another library's model knows its classes by number, so the folder must number them alike."""

    def after_load_checkpoint(self, runner: Runner, checkpoint: Mapping) -> None:
        trained = checkpoint.get("meta", {}).get("dataset_meta", {}).get("classes")
        labelled = runner.test_dataloader.dataset.metainfo["classes"]
        theirs, ours = list(map(fold, trained or labelled)), list(map(fold, labelled))
        moved = any(theirs.index(name) != ours.index(name) for name in set(theirs) & set(ours))
        both = f"The checkpoint's classes are {', '.join(theirs)}; the data's {', '.join(ours)}."
        if moved or len(theirs) != len(ours):
            raise UserError(f"{both} Label it with the same classes, in the same order.")
        if theirs != ours:
            log.warning("%s They are paired in this order.", both)


def run_test(
    name: str | Path,
    checkpoint: str | Path,
    options: Options,
    outputs: Outputs | None = None,
    tta: bool = False,
) -> dict[str, float]:
    """Run the test loop of the config `name`. An adapter file brings its own model config."""
    config, outputs = load_config(name, options), outputs or Outputs()
    config.load_from, config.resume = str(checkpoint), False
    if config.get("test_dataloader") is None:
        raise UserError(f"{config.filename}: it has no test_dataloader.")
    ours, is_adapter = is_ours(config.model), Path(checkpoint).suffix == ".safetensors"
    if ours and is_adapter:
        config.model = read_adapter(checkpoint).config
        own = {key: value for key, value in options.cfg_options.items() if key.startswith("model.")}
        config.merge_from_dict(own)
        if options.weights:
            config.model.backbone.weights = resolve_weights(options.weights)
    dataset = dict(own_datasets(config)).get("test")
    reported = None
    if ours and dataset is not None:
        dataset["legend"] = config.model.legend
        reported = _report(config, _leave_out_copies(config, dataset), outputs)
        outputs = replace(outputs, out=None, show_dir=None)
    elif dataset is not None:
        _leave_out_copies(config, dataset)
    if outputs.out:
        save_predictions(config, outputs.out)
    if outputs.show or outputs.show_dir:
        draw_predictions(config, outputs)
    if tta:
        use_tta(config)
    runner = build_runner(config)
    if ours and "model.score_threshold" in options.cfg_options:
        runner.register_hook(_OwnThreshold(config.model.score_threshold))
    elif ours and not is_adapter and _is_calibrated(config.model):
        log.warning("A checkpoint's score threshold is not yet calibrated. %s has it.", FILE_NAME)
    if not ours and dataset is not None:
        runner.register_hook(_SameClasses())
    metrics = runner.test()
    if reported and is_main_process():  # the config's other metrics join the report's own
        write_metrics(reported, metrics)
    return metrics


def _is_calibrated(model: dict[str, Any]) -> bool:
    return bool(model.get("threshold_range")) and legend_from(model["legend"]).task == "objects"


def _leave_out_copies(config: Config, dataset: dict[str, Any]) -> list[str]:
    """Hold copies of training images out of the test set. Returns the notes for a report."""
    if str(dataset["type"]).removeprefix("sam_peft.") != FewShotDataset.__name__:
        return [PERHAPS_SEEN]
    with building(config), DefaultScope.overwrite_default_scope(SCOPE):
        whole = DATASETS.build({**dataset, "pipeline": ()})
    records, notes = fair_records(whole)
    copies = {record.name for record in whole.records} - {record.name for record in records}
    dataset["held_out"] = [*dataset.get("held_out", ()), *sorted(copies)]
    return notes if dataset.get("data_root") else [SYNTHETIC_NOTE]


def _report(config: Config, notes: Sequence[str], outputs: Outputs) -> Path:
    """Put the metric that writes the report in the place of those it holds. Returns its folder."""
    report: dict[str, Any] = {
        "type": "sam_peft.ReportMetric",
        "title": "Score",
        "notes": notes,
        "out_dir": str(Path(config.work_dir, "test")),
    }
    held, others = {metric.__name__ for metric in REPORTED}, []
    for metric in listed_metrics(config):
        kind = str(metric["type"]).removeprefix("sam_peft.")
        if kind == "ReportMetric":
            report |= metric
        elif kind == "EpisodeMetric":
            report["episodes"] = {key: value for key, value in metric.items() if key == "size"}
        elif kind not in held:
            others.append(metric)
    asked = {"out_file": outputs.out, "show_dir": outputs.show_dir}
    config.test_evaluator = [report | {key: one for key, one in asked.items() if one}, *others]
    return Path(report["out_dir"])
