"""What a work folder holds: checkpoints, `last_checkpoint` and perhaps a finished model."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sam_peft.engine.adapter_file import FILE_NAME
from sam_peft.engine.identity import RunIdentity
from sam_peft.errors import UserError

POINTER = "last_checkpoint"
LOCK = ".training.lock"
META_KEY = "sam_peft"


@dataclass
class Checkpoint:
    """`run` is None for a file that is damaged or another program's.

    `is_model` marks the last checkpoint of a run that writes no adapter file, and `load_from` is
    its command's. `first_weights` is what the run began with, however often it was resumed.
    """

    path: Path
    run: RunIdentity | None = None
    is_model: bool = True
    load_from: str | None = None
    first_weights: str | None = None


def read_checkpoint(path: Path) -> Checkpoint:
    """Describes the file. Only tensors and plain values are read; nothing in it is run."""
    try:
        meta: dict[str, Any] = torch.load(path, "cpu", weights_only=True)["meta"][META_KEY]
        starts = meta["load_from"], meta.get("first_weights", meta["load_from"])
        return Checkpoint(path, RunIdentity(**meta["run"]), meta["is_model"], *starts)
    except Exception:
        return Checkpoint(path)


def last_checkpoint(folder: Path) -> Checkpoint | None:
    """The one that `last_checkpoint` names, looked for in `folder` first, which may have moved."""
    if not (folder / POINTER).is_file():
        return None
    written = Path((folder / POINTER).read_text(encoding="utf-8").strip())
    path = folder / written.name
    # The hook's `out_dir` puts it elsewhere; but a copied folder must not use its original's.
    if not path.is_file() and not (folder / written).with_name(POINTER).exists():
        path = folder / written
    return read_checkpoint(path) if path.is_file() else None


def numbered(folder: Path, template: str) -> dict[int, Path]:
    """The files that `template`, such as `iter_{}.pth`, names, by rising number."""
    pattern = r"(\d+)".join(map(re.escape, re.split(r"\{.*\}", template)))
    matches = {path: re.fullmatch(pattern, path.name) for path in folder.glob("*")}
    return dict(sorted((int(match[1]), path) for path, match in matches.items() if match))


def refuse_finished(folder: Path) -> None:
    if (folder / FILE_NAME).exists() or ((last := last_checkpoint(folder)) and last.is_model):
        raise UserError(
            f"{folder} holds a finished model. Give another --work-dir, --overwrite to replace "
            "it, or --resume to score it again or train it longer."
        )


def refuse_foreign(folder: Path, config_file: Path) -> None:
    """Training replaces these files, so they must be from an earlier training."""
    if (folder / POINTER).exists() or (folder / FILE_NAME).exists() or (folder / LOCK).exists():
        return
    names = "report.html", "metrics.json", config_file.name
    for path in [*(folder / name for name in names), *folder.glob("iter_*.pth")]:
        if path.exists() and path.resolve() != config_file.resolve():
            raise UserError(f"{path} would be lost. Give another --work-dir, or --overwrite.")
