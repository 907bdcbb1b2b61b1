"""Cross-validation: which images each fold holds out, and each fold's config."""

import copy
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from mmengine.config import Config

from sam_peft.engine.adapter_file import FILE_NAME
from sam_peft.engine.work_folder import POINTER
from sam_peft.errors import UserError
from sam_peft.formats.likeness import originals
from sam_peft.formats.records import Legend, Record

_ROBOFLOW_VARIANT = re.compile(r"\.rf\.\w+$")


def _photos(records: Sequence[Record]) -> dict[Path, Path]:
    """For each image, the first of its copies, or of the variants that Roboflow made of it."""
    first, variants = originals(record.path for record in records), dict[Path, Path]()
    for path, original in first.items():
        if _ROBOFLOW_VARIANT.search(original.stem):
            photo = original.with_name(_ROBOFLOW_VARIANT.sub("", original.stem))
            first[path] = variants.setdefault(photo, original)
    return first


def _labels(records: Sequence[Record]) -> set[int]:
    return {instance.label for record in records for instance in record.instances}


def split_folds(records: Sequence[Record], folds: int, seed: int) -> list[list[Record]]:
    """Each fold's held-out images, dealt by their rarest class so that the folds share it.

    Copies and variants of one image are held out together.
    """
    first, every = _photos(records), records
    records = [record for record in every if first[record.path] == record.path]
    if not 2 <= folds <= len(records):
        raise UserError(
            f"--folds {folds}: give 2 or more, and at most the {len(records)} images. "
            "Copies and variants of a photo count once."
        )
    if sum(bool(record.instances) for record in records) < 2:
        raise UserError("--folds needs two or more images with something labelled in them.")
    shown = Counter(label for record in records for label in _labels([record]))

    def rarest(index: int) -> tuple[int, int]:
        ranks = [(shown[label], label) for label in _labels([records[index]])]
        return min(ranks, default=(len(records) + 1, 0))

    order = sorted(np.random.default_rng(seed).permutation(len(records)), key=rarest)
    dealt = [{records[index].path for index in order[fold::folds]} for fold in range(folds)]
    return [[record for record in every if first[record.path] in paths] for paths in dealt]


def fold_notes(
    held_out: Sequence[Sequence[Record]], legend: Legend, start: str | None = None
) -> list[str]:
    notes = ["Each image is scored by a model that was trained without it."]
    if start:
        notes.append(
            f"All folds began with {Path(start).name}. If that model was trained on these images, "
            "the score is too high."
        )
    for fold, records in enumerate(held_out, 1):
        rest = [record for other in held_out if other is not records for record in other]
        for label in sorted(_labels(records) - _labels(rest)):
            notes.append(
                f"Only the images of fold {fold} show {legend.classes[label]}, so the model that "
                "scores them never saw it, and its score is too low."
            )
    return notes


def fold_config(config: Config, fold: int, held_out: Sequence[Record], start: str | None) -> Config:
    """A fold is resumed where it can be, and one that learns nothing is scored as it is."""
    own = copy.deepcopy(config)
    own.work_dir, own.load_from = str(Path(config.work_dir, "folds", str(fold))), start
    own.train_dataloader.dataset.held_out = sorted(record.name for record in held_out)
    own.resume, own.overwrite, own.must_learn = True, True, False
    return own


def forget_folds(folder: Path) -> None:
    """Leave no fold of an earlier run to be resumed."""
    for name in FILE_NAME, POINTER:
        for path in folder.glob(f"folds/[0-9]*/{name}"):
            path.unlink(missing_ok=True)
