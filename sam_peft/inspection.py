"""`sam-peft inspect`: what training would read from a folder, without loading a model."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from sam_peft.errors import UserError
from sam_peft.formats.coco import write_coco
from sam_peft.formats.files import unique_stems
from sam_peft.formats.folders import refuse, survey
from sam_peft.formats.images import read_image
from sam_peft.formats.ledger import Ledger
from sam_peft.formats.records import Data, Legend, Record, Task
from sam_peft.plural import counted
from sam_peft.visualization.overlay import write_overlay


def _size_lines(legend: Legend, records: list[Record]) -> list[str]:
    areas = defaultdict(list)
    for record in records:
        for instance in record.instances:
            areas[instance.label].append(instance.mask.area)
    pixels = sum(record.shape[0] * record.shape[1] for record in records)
    lines = []
    for label, name in enumerate(legend.classes):
        found = areas[label]
        if legend.task == "regions":
            share = sum(found) / pixels
            lines.append(f"{name}: in {counted(len(found), 'image')}, {share:.1%} of the pixels")
        elif found:
            sizes = f"{min(found):,} to {max(found):,} px, median {np.median(found):,.0f}"
            lines.append(f"{name}: {counted(len(found), 'object')}, area {sizes}")
        else:
            lines.append(f"{name}: 0 objects")
    return lines


def describe(data: Data) -> str:
    lines = [*data.notes, f"Classes: {', '.join(data.legend.classes) or 'none'}"]
    for split, records in data.splits.items():
        shapes = sorted({record.shape for record in records}, key=lambda shape: shape[0] * shape[1])
        sizes = " to ".join(dict.fromkeys(f"{w} x {h}" for h, w in (shapes[0], shapes[-1])))
        line = f"{split}: {counted(len(records), 'image')} of {sizes} px"
        if data.legend.task == "objects":
            counts = [len(record.instances) for record in records]
            line += f", {counted(sum(counts), 'object')} ({min(counts)} to {max(counts)} an image)"
        if ignored := sum(len(record.ignore) for record in records):
            line += f", {counted(ignored, 'region')} to ignore"
        lines += [line, *(f"  {text}" for text in _size_lines(data.legend, records))]
    return "\n".join(lines)


def _check_out(out: Path, inputs: list[Path], records: list[Record]) -> None:
    target, overlays = out / "annotations.json", (out / "overlays").resolve()
    if out.exists() and not out.is_dir():
        raise UserError(f"{out}: --out must be a folder")
    is_input = any(path.resolve() in (out.resolve(), target.resolve()) for path in inputs)
    if is_input or any(record.path.resolve().is_relative_to(overlays) for record in records):
        raise UserError(f"{out}: this folder holds the input; give --out a folder of its own")


def _write(out: Path, legend: Legend, records: list[Record]) -> list[str]:
    """Replace what an earlier `inspect` wrote, if nobody edited it. Gives unreadable images."""
    ledger, target = Ledger(out, "inspection"), out / "annotations.json"
    stems = unique_stems([record.name for record in records])
    overlays = [out / "overlays" / f"{stem}.jpg" for stem in stems]
    ledger.check([target, *overlays])
    for earlier in list(filter(ledger.is_ours, (out / "overlays").rglob("*.jpg"))):
        earlier.unlink()
    with ledger.writing(target) as draft:
        write_coco(draft, legend, records)
    problems = []
    for record, path in zip(records, overlays, strict=True):
        try:
            image = read_image(record.path)
        except UserError as error:
            problems.append(str(error))
            continue
        with ledger.writing(path) as draft:
            write_overlay(draft, image, record, legend)
    return problems


def inspect(
    data: str | Path,
    out: str | Path | None = None,
    task: Task | None = None,
    labels: str | list[str] | None = None,
) -> None:
    """Print what was read, and then raise the problems, if any.

    With `out`, write there `annotations.json` and `overlays/` of all that could be read.
    """
    found = survey(data, task, labels)
    read, problems = found.data, found.problems
    print(describe(read))
    records = [
        replace(record, name=f"{split}/{record.name}") if len(read.splits) > 1 else record
        for split, members in read.splits.items()
        for record in members
    ]
    if out is not None and read.legend.classes:
        out = Path(out)
        _check_out(out, [Path(data), *found.inputs], records)
        problems += _write(out, read.legend, records)
        print(f"Wrote {out / 'annotations.json'} and {out / 'overlays'}")
    refuse(problems)
