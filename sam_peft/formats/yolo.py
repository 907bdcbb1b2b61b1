"""YOLO segmentation labels: a text file for each image, and a line for each object."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from sam_peft.errors import UserError
from sam_peft.formats import shapes
from sam_peft.formats.class_names import NAME_FILES, find_above, numbered_class, read_class_names
from sam_peft.formats.files import fold, read_text, split_of
from sam_peft.formats.pairing import ImageIndex
from sam_peft.formats.source import Sheet, Source

_YAML_FILES = ("data.yaml", "dataset.yaml", "data.yml", "dataset.yml")
_NAMES = re.compile(rb"^\W*names\W*:", re.MULTILINE)
_LINE = re.compile(rb"^\W*\d+(\.0*)?([ \t]+[-+.,\de]+){4}", re.MULTILINE)


def _has_label_line(file: Path) -> bool:
    with file.open("rb") as text:
        return bool(_LINE.search(text.read(1000)))


def find_yolo(files: list[Path], index: ImageIndex) -> dict[Path, list[Path]]:
    """The label files by folder: text files named after a photo, or shaped like labels."""
    groups = defaultdict(list)
    for file in files:
        if file.suffix.lower() == ".txt" and fold(file.name) not in NAME_FILES:
            groups[file.parent].append(file)
    found = {}
    for folder, texts in groups.items():
        named = {text for text in texts if index.by_stem[fold(text.stem)].images}
        in_labels = "labels" in map(fold, folder.parts[-2:])
        shaped = {text for text in texts if (named or in_labels) and _has_label_line(text)}
        if shaped or (named and in_labels):
            found[folder] = sorted(named | shaped)
    return found


def _read_names(path: Path) -> dict[object, str]:
    if path.suffix.lower() in (".yaml", ".yml"):
        import yaml

        try:
            # The base loader keeps every name as text: `no` and `007` are classes too.
            names = yaml.load(read_text(path), yaml.BaseLoader)["names"]
        except (yaml.YAMLError, RecursionError) as error:
            raise UserError(f"not valid YAML ({' '.join(str(error).split())})") from error
        names = (
            {int(key): name for key, name in names.items()} if isinstance(names, dict) else names
        )
    else:
        names = read_class_names(path)
    if isinstance(names, str):
        raise UserError("`names` must be a list")
    return {
        n: name.strip()
        for n, name in (names.items() if isinstance(names, dict) else enumerate(names))
    }


def _add(sheet: Sheet, line: str, names: dict[object, str]) -> bool:
    """Returns whether the line was a box."""
    number, *coordinates = map(float, line.split())
    if number < 0 or number % 1 or (names and number not in names):
        raise UserError(f"its class {number:g} is not in the list of names")
    if len(coordinates) % 2 or len(coordinates) < 4:
        raise UserError("expected a class and then pairs of x and y")
    fractions = np.reshape(coordinates, (-1, 2))
    if not (np.abs(fractions - 0.5) < 1).all():
        raise UserError("x and y must be fractions of the image's size, from 0 to 1")
    points = fractions * sheet.frame[::-1]
    if len(points) == 2:
        (left, top), (right, bottom) = points[0] - points[1] / 2, points[0] + points[1] / 2
        mask = shapes.rectangle(left, top, right, bottom, sheet.frame)
    else:
        mask = shapes.polygon(points, sheet.frame)
    sheet.add(names.get(number) or numbered_class(int(number)), mask)
    return len(points) == 2


def read_yolo(source: Source, files: list[Path], index: ImageIndex, root: Path) -> None:
    names = {}
    others = [fold(f.name) for f in sorted(root.glob("*.y*ml")) if _NAMES.search(f.read_bytes())]
    if names_file := find_above(source.path, (*_YAML_FILES, *others, *NAME_FILES)):
        with source.checking(names_file):
            names = _read_names(names_file)
        source.classes = list(names.values())
    boxes = []
    for file in files:
        with source.checking(file):
            named = index.by_stem[fold(file.stem)]
            image = index.nearest(named, file, file, split_of(file.parent, root))
            if not image:
                raise UserError("no image has the name of this label file")
            sheet = source.sheet(image, file)
            for number, line in enumerate(sheet.within_limits(read_text(file).splitlines()), 1):
                with source.checking(f"{file}: line {number}"):
                    if line.strip() and _add(sheet, line, names):
                        boxes.append(image)
    source.refuse_only_boxes(boxes)
    # X-AnyLabeling writes no YAML file, and an empty label file for each photo that has none.
    if not find_above(source.path, (*_YAML_FILES, *others)):
        source.leave_out_unvisited()
