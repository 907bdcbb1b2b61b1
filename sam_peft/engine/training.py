"""A whole training run: fit, check, score and report."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import is_main_process
from mmengine.registry import DefaultScope

from sam_peft.datasets.few_shot import split_name, unseen
from sam_peft.engine.adapter_file import FILE_NAME, build_model, read_adapter
from sam_peft.engine.checkpoints import FIRST_WEIGHTS
from sam_peft.engine.configs import (
    DEFAULT_CONFIG,
    Options,
    building,
    find_config,
    is_ours,
    load_config,
)
from sam_peft.engine.folds import fold_config, fold_notes, forget_folds, split_folds
from sam_peft.engine.hooks import EXAMPLE_RESULTS, unwrapped
from sam_peft.engine.runner import build_runner
from sam_peft.engine.work_folder import refuse_finished, refuse_foreign
from sam_peft.errors import UserError
from sam_peft.evaluation.scoring import score_results
from sam_peft.formats.images import read_image
from sam_peft.formats.levels import Levels
from sam_peft.formats.records import Record
from sam_peft.inference.result import Result
from sam_peft.patches import config_folder
from sam_peft.plural import counted
from sam_peft.progress import track
from sam_peft.registry import DATASETS

log = logging.getLogger(__name__)


def train(
    name: str | Path, options: Options, resume: bool = False, folds: int | None = None
) -> dict[str, float]:
    """Train the config `name`. Returns the metrics that it writes beside the adapter file."""
    config = load_config(name, options)
    config.resume = resume or config.get("resume", False)
    if not (config.resume or config.overwrite):
        refuse_finished(Path(config.work_dir))
    if not config.overwrite:
        refuse_foreign(Path(config.work_dir), Path(config.filename))
    if not is_ours(config.model):
        if folds is not None:
            raise UserError(f"{config.filename}: --folds needs a model of sam_peft.")
        build_runner(config).train()
        return {}

    # An earlier run of this process may have left another library's scope as the default.
    with building(config), DefaultScope.overwrite_default_scope(config.get("default_scope")):
        dataset = DATASETS.build(config.train_dataloader.dataset)
        config.setdefault("must_learn", not _shortened(config))
    parts = [] if folds is None else split_folds(dataset.records, folds, dataset.seed)
    config.model.legend = asdict(dataset.legend)
    if not config.resume:
        forget_folds(Path(config.work_dir))
    runner = build_runner(config)
    runner.train()
    model, made = unwrapped(runner).eval(), runner.message_hub.pop_info(EXAMPLE_RESULTS)
    start = runner.message_hub.get_info(FIRST_WEIGHTS, config.get("load_from"))
    fold_configs = [fold_config(config, fold, part, start) for fold, part in enumerate(parts, 1)]
    for fold, own in enumerate(fold_configs, 1):
        if is_main_process():
            log.info("Fold %d of %d", fold, folds)
        build_runner(own).train()

    if not folds and any(Path(config.work_dir).glob(f"folds/*/{FILE_NAME}")):
        log.warning("This score replaces the cross-validated one. Add --folds to get that again.")

    held_out, notes = split_name(dataset.data, "test"), list(dataset.notes)
    scored = [] if folds or held_out == "train" else dataset.data.splits[held_out]
    # Against the whole split, so that every choice of shots is scored on the same images.
    offered = dataset.data.splits[dataset.split]
    scored, left_out = unseen(scored, offered, "training") if scored else ([], [])
    for note in left_out:
        log.warning(note)
        notes.append(note)
    if folds:
        title = f"Cross-validated score, {folds} folds"
        notes += fold_notes(parts, dataset.legend, start)
        pairs = _fold_predictions(fold_configs, parts)
    elif scored:
        title = "Test score" if held_out == "test" else "Validation score"
        pairs = predictions(model.segment, scored, model.sample_levels)
    else:
        title = "Training score"
        examples = dataset.examples()
        notes.append(
            f"This score is of {counted(len(examples), 'image')} that the model was trained on, so "
            "new images will score lower. For an honest score, train with --folds or evaluate on "
            "other labelled images."
        )
        anew = predictions(model.segment, examples, model.sample_levels)
        pairs = zip(examples, made, strict=True) if made else anew
    if not is_main_process():
        return {}
    metrics = score_results(pairs, dataset.legend, config.work_dir, title=title, notes=notes)
    log.info("%s: %s", title, headline(metrics))
    log.info("Model: %s", Path(config.work_dir, FILE_NAME))
    log.info("Report: %s", Path(config.work_dir, "report.html"))
    return metrics


def headline(metrics: dict[str, float]) -> str:
    wanted = "AP50", "F1", "error", "class_error", "mIoU"
    chosen = {name: value for name, value in metrics.items() if name.partition("/")[2] in wanted}
    shown = ", ".join(f"{name} {value:.3f}" for name, value in chosen.items())
    return shown if metrics.get("count/true") != 0 else f"{metrics['count/found']:.0f} false finds"


def predictions(
    segment: Callable[[np.ndarray], Result], records: Sequence[Record], levels: Levels | None
) -> Iterator[tuple[Record, Result]]:
    for record in track(records, "Scoring", len(records)):
        yield record, segment(read_image(record.path, levels))


def _shortened(config: Config) -> bool:
    """Whether the run is shorter than its shipped recipe; for a user's file, than the default."""
    path = Path(config.filename).resolve()
    paths = (
        [path] if config_folder().resolve() in path.parents else [path, find_config(DEFAULT_CONFIG)]
    )
    return any(
        0 < (config.train_cfg.get(length) or 0) < (usual.get(length) or 0)
        for usual in (Config.fromfile(path).get("train_cfg") or {} for path in paths)
        for length in ("max_iters", "max_epochs")
    )


def _fold_predictions(
    configs: Sequence[Config], held_out: Sequence[Sequence[Record]]
) -> Iterator[tuple[Record, Result]]:
    for config, records in zip(configs, held_out, strict=True):
        model = build_model(read_adapter(config.work_dir)).to(get_device())
        yield from predictions(model.segment, records, model.sample_levels)
