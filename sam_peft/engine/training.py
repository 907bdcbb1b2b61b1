"""A whole training run: fit, check, score and report."""

import copy
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from mmengine.config import Config
from mmengine.dist import is_main_process

from sam_peft.datasets.few_shot import FewShotDataset, choose_shots, split_name
from sam_peft.engine.adapter_file import FILE_NAME
from sam_peft.engine.configs import Options, find_config, is_ours, load_config
from sam_peft.engine.hooks import unwrapped
from sam_peft.engine.runner import build_runner
from sam_peft.errors import UserError
from sam_peft.evaluation.scoring import score_results
from sam_peft.formats.images import read_image
from sam_peft.formats.records import Record
from sam_peft.inference.result import Result
from sam_peft.models.segmentors.base import Segmentor
from sam_peft.progress import track
from sam_peft.registry import DATASETS

log = logging.getLogger(__name__)
MOST_TRAINING_IMAGES_SCORED = 10


def train(
    name: str | Path, options: Options, resume: bool = False, folds: int | None = None
) -> dict[str, float]:
    """Train the config `name`. Returns the metrics that it writes beside the adapter file."""
    config = load_config(name, options)
    config.resume = resume
    if not is_ours(config.model):
        build_runner(config).train()
        return {}

    dataset = DATASETS.build(config.train_dataloader.dataset)
    if folds is not None and not 2 <= folds <= len(dataset.records):
        raise UserError(f"--folds {folds}: give from 2 to the {len(dataset.records)} images.")
    config.model.legend = asdict(dataset.legend)
    usual = Config.fromfile(find_config(name)).train_cfg
    shortened = any(
        config.train_cfg.get(k, 0) < usual.get(k, 0) for k in ("max_iters", "max_epochs")
    )
    model = _fit(config, dataset.records, shortened)

    held_out, notes = split_name(dataset.data, "test"), list(dataset.notes)
    if folds:
        title = f"Cross-validated score, {folds} folds"
        notes.append("Each image is scored by a model that was trained without it.")
        pairs = iter(list(_cross_validate(config, dataset, folds, shortened)))
    elif held_out != "train":
        title = "Test score" if held_out == "test" else "Validation score"
        pairs = predictions(model, dataset.data.splits[held_out])
    else:
        title = "Training score"
        count = min(len(dataset.records), MOST_TRAINING_IMAGES_SCORED)
        notes.append(
            f"These are {count} images that the model was trained on, so new images will score "
            "lower. For an honest score, train with --folds or evaluate on other labelled images."
        )
        pairs = predictions(model, choose_shots(dataset.records, count, dataset.seed))
    if not is_main_process():
        return {}
    metrics = score_results(pairs, dataset.legend, config.work_dir, title=title, notes=notes)
    log.info("%s: %s", title, headline(metrics))
    log.info("Model: %s", Path(config.work_dir, FILE_NAME))
    log.info("Report: %s", Path(config.work_dir, "report.html"))
    return metrics


def headline(metrics: dict[str, float]) -> str:
    wanted = "AP50", "F1", "error", "mIoU"
    chosen = {name: value for name, value in metrics.items() if name.partition("/")[2] in wanted}
    return ", ".join(f"{name} {value:.3f}" for name, value in chosen.items())


def predictions(model: Segmentor, records: Sequence[Record]) -> Iterator[tuple[Record, Result]]:
    for record in track(records, "Scoring", len(records)):
        yield record, model.segment(read_image(record.path))


def _fit(config: Config, records: Sequence[Record], shortened: bool) -> Segmentor:
    runner = build_runner(config)
    runner.train()
    model = unwrapped(runner).eval()
    labelled = [record for record in records if record.instances][:MOST_TRAINING_IMAGES_SCORED]
    if not any(model.segment(read_image(record.path)).count for record in labelled):
        finding = "The model finds nothing in its own training images."
        if not shortened:
            Path(config.work_dir, FILE_NAME).unlink(missing_ok=True)
            raise UserError(f"{finding} Check the labels with `sam-peft inspect DATA --out DIR`.")
        log.warning("%s The run was shortened; it needs more steps.", finding)
    return model


def _cross_validate(
    config: Config, dataset: FewShotDataset, folds: int, shortened: bool
) -> Iterator[tuple[Record, Result]]:
    order = np.random.default_rng(dataset.seed).permutation(len(dataset.records))
    for fold in range(folds):
        log.info("Fold %d of %d", fold + 1, folds)
        held_out = [dataset.records[index] for index in sorted(order[fold::folds])]
        names = {record.name for record in held_out}
        own = copy.deepcopy(config)
        own.work_dir = str(Path(config.work_dir, "folds", str(fold + 1)))
        own.train_dataloader.dataset.held_out = sorted(names)
        rest = [record for record in dataset.records if record.name not in names]
        yield from predictions(_fit(own, rest, shortened), held_out)
