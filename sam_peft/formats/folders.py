"""A user's folder or annotation file, read as labelled images in splits."""

import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from sam_peft.errors import UserError
from sam_peft.formats.decoding import check_whole
from sam_peft.formats.discovery import Folder, choose, discover
from sam_peft.formats.files import absolute, fold, split_of
from sam_peft.formats.legends import align, as_objects, as_regions, suits_objects
from sam_peft.formats.mask_sets import read_mask_sets
from sam_peft.formats.records import Data, Instance, Legend, Record, Task
from sam_peft.formats.source import Sheet, Source
from sam_peft.plural import counted

__all__ = ["align", "read_data", "refuse", "survey"]

_SHOWN_PROBLEMS = 50
_AREALESS = "Points, lines and shapes that cover no pixel, left out"


def _listed(paths: list[Path]) -> str:
    names = list(dict.fromkeys(path.name for path in paths))
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return f"({len(paths)}): {', '.join(names[:5])}{more}."


def _split_sheets(sources: list[Source], root: Path) -> dict[str, list[Sheet]]:
    """An image with only points or lines has objects that nobody outlined: it is not empty."""
    splits: dict[str, dict[Path, Sheet]] = {"train": {}, "val": {}, "test": {}}
    for source in sources:
        for sheet in source.sheets:
            source.remarks[_AREALESS] += [sheet.image] * sheet.arealess
            if sheet.arealess and not sheet.objects:
                continue
            split = (
                split_of(sheet.label_file.parent, root)
                or source.split
                or split_of(sheet.image.parent, root)
                or "train"
            )
            for other in (s[sheet.image] for s in splits.values() if sheet.image in s):
                source.problems.append(
                    f"{sheet.label_file}: {sheet.image.name} is also labelled in {other.label_file}"
                )
            splits[split][sheet.image] = sheet
    filled = {name: [found[i] for i in sorted(found)] for name, found in splits.items() if found}
    return {"train": next(iter(filled.values()))} if len(filled) == 1 else filled


def _legend(sources: list[Source], sheets: list[Sheet], notes: list[str]) -> Legend:
    """Classes keep the order in which the files list them; unlisted ones follow by name."""
    used: dict[str, str] = {}
    for name in sorted({name for sheet in sheets for name, _, _ in sheet.objects}, reverse=True):
        if (first := used.setdefault(fold(name), name)) != name:
            notes.append(f"The classes {first} and {name} are read as one.")
    stated = next((source.legend for source in sources if source.legend), None)
    declared: dict[str, str] = {}
    for name in [*(stated.classes if stated else ()), *(n for s in sources for n in s.classes)]:
        declared.setdefault(fold(name), name.strip())
    if unused := [name for key, name in declared.items() if key not in used]:
        notes.append(f"Classes with nothing labelled, left out: {', '.join(unused)}.")
    classes = tuple(name for key, name in declared.items() if key in used)
    classes += tuple(used[key] for key in sorted(used) if key not in declared)
    if not stated:
        return Legend("objects", classes)
    values = dict(zip(map(fold, stated.classes), stated.values, strict=False))
    if not used.keys() <= values.keys():
        return Legend("regions", classes, (), None if stated.background is None else 0)
    return Legend("regions", classes, tuple(values[fold(c)] for c in classes), stated.background)


def _records(sheets: list[Sheet], legend: Legend) -> list[Record]:
    labels = {fold(name): label for label, name in enumerate(legend.classes)}
    base = Path(os.path.commonpath([sheet.image.parent for sheet in sheets]))
    return [
        Record(
            sheet.image,
            sheet.image.relative_to(base).as_posix(),
            sheet.shape,
            [Instance(mask, labels[fold(name)], score) for name, mask, score in sheet.objects],
            sheet.ignore,
        )
        for sheet in sheets
    ]


def _settle_task(data: Data, sources: list[Source], task: Task | None) -> Data:
    """Class masks decide where there are any, and then training's before the other splits'."""
    outlined = {sheet.image for source in sources if not source.legend for sheet in source.sheets}
    masked = {sheet.image for s in sources if s.format == "masks" for sheet in s.sheets} - outlined
    splits = ([r for r in records if r.path in masked] for records in data.splits.values())
    masks = next(filter(None, splits), None)
    if data.legend.task == "objects":
        found, reason = "objects", "each is labelled on its own"
    elif not masks:
        found, reason = "regions", "the labels were written as regions"
    elif data.legend.background is not None and suits_objects(masks):
        found, reason = "objects", "the masks are mostly background, with five or more parts each"
    else:
        found, reason = "regions", "the masks have few parts or little background"
    why = "" if task else f", because {reason} (--task changes it)"
    data.notes.append(f"Task: {task or found}{why}.")
    if (task or found) == "objects":
        return as_objects(data, outlined)
    only_class_masks = all(source.format == "masks" and source.legend for source in sources)
    return data if only_class_masks else as_regions(data)


def _drop_damaged(source: Source) -> None:
    whole = []
    for sheet in source.sheets:
        with source.checking(sheet.image):
            check_whole(sheet.image)
            whole.append(sheet)
    source.sheets = whole


def _remarks(folder: Folder, sources: list[Source], sheets: list[Sheet]) -> list[str]:
    remarks: dict[str, list[Path]] = defaultdict(list)
    for source in sources:
        for remark, paths in source.remarks.items():
            remarks[remark] += paths
    unchosen = [source for source in folder.sources if source not in sources + folder.class_halves]
    labelled = {sheet.image for sheet in sheets}
    remarks["Other labellings, left out"] = [
        s.path for s in unchosen if s.path not in folder.results
    ]
    if not any(source.problems for source in sources):  # A damaged file is neither of these.
        remarks["Labelled as empty"] = [sheet.image for sheet in sheets if not sheet.objects]
        remarks["Not labelled, left out"] = [p for p in folder.photos if p not in labelled]
    remarks["Earlier results of sam-peft, left out unless --labels names them"] = folder.results
    remarks["Not read, as they are in no known label format"] = folder.unread
    return [f"{remark} {_listed(paths)}" for remark, paths in remarks.items() if paths]


@dataclass
class Survey:
    """What could be read, from which files and folders, and the problems with the rest."""

    data: Data
    inputs: list[Path]
    problems: list[str]


def survey(
    path: str | Path,
    task: Task | None = None,
    labels: str | list[str] | None = None,
    model: Legend | None = None,
) -> Survey:
    if not os.path.exists(absolute(path)):
        raise UserError(f"{path}: no such file or folder")
    folder = discover(absolute(path))
    sources = choose(folder, labels)
    if not sources:
        unread = f" Not recognised {_listed(folder.unread)}" if folder.unread else ""
        raise UserError(
            f"{path}: found {counted(len(folder.photos), 'image')} and no labels. Expected COCO, "
            f"LabelMe, VIA or YOLO files, or mask images in a masks folder.{unread}"
        )
    notes = [f"Format: {', '.join(dict.fromkeys(source.format for source in sources))}."]
    for source in sources:
        _drop_damaged(source)
    if masks := [source for source in sources if source.format == "masks"]:
        notes += read_mask_sets(masks, folder.class_halves, task, model)
    splits = _split_sheets(sources, folder.root)
    sheets = [sheet for split in splits.values() for sheet in split]
    legend = _legend(sources, sheets, notes)
    problems = [problem for source in sources for problem in source.problems]
    data = Data(legend, {name: _records(split, legend) for name, split in splits.items()}, notes)
    arealess = any(sheet.arealess for source in sources for sheet in source.sheets)
    if legend.classes:
        data = _settle_task(data, sources, task)
    elif not problems and (arealess or not (model and sheets)):
        cause = "only points, lines or shapes outside the image" if arealess else "no objects"
        problems.append(f"{path}: the labels hold {cause}; outline at least one object")
    data.notes += _remarks(folder, sources, sheets)
    return Survey(data, [source.path for source in sources], problems)


def refuse(problems: list[str]) -> None:
    """Raise all the problems at once, if there are any."""
    lines = list(dict.fromkeys(problems))
    if len(lines) > _SHOWN_PROBLEMS:
        lines[_SHOWN_PROBLEMS:] = [f"... and {len(lines) - _SHOWN_PROBLEMS} more problems"]
    if lines:
        raise UserError("\n".join(lines))


def read_data(
    path: str | Path,
    task: Task | None = None,
    labels: str | list[str] | None = None,
    model: Legend | None = None,
) -> Data:
    """Read a folder or an annotation file, whatever its format, splits and task.

    `labels` picks one of several labellings of the same images, by its format or its path.
    `model` has the classes of a model to be scored, for which all images may be empty.
    """
    found = survey(path, task, labels, model)
    refuse(found.problems)
    return found.data
