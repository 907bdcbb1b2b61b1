"""Files that name the classes of mask images or YOLO labels."""

import re
from pathlib import Path

from sam_peft.formats.files import fold, read_text
from sam_peft.formats.source import IGNORE

Value = int | tuple[int, int, int]

FOREGROUND = "foreground"
NAME_FILES = (
    "classes.txt",
    "class_names.txt",
    "labelmap.txt",
    "labels.txt",
    "_classes.csv",
    "class_dict.csv",
    "obj.names",
)


def find_above(folder: Path, names: tuple[str, ...], levels: int = 3) -> Path | None:
    """The nearest file with one of `names`, in `folder` or up to `levels` above it."""
    for place in (folder, *folder.parents[:levels]):
        files = {fold(file.name): file for file in sorted(place.glob("*.*"))}
        if name := next((name for name in names if name in files), None):
            return files[name]
    return None


def numbered_class(value: Value) -> str:
    """The name of a class that no file names."""
    return (
        f"class {value}"
        if isinstance(value, int)
        else f"colour #{bytes(min(c, 255) for c in value).hex()}"
    )


def is_background(name: str) -> bool:
    return fold(name).strip("_") in ("background", "bg")


def is_void(name: str) -> bool:
    return fold(name).strip("_") in ("ignore", "void")


def _entry(line: str) -> tuple[Value, str] | None:
    """A name with its value or colour: `1, leaf`, `1 leaf`, `leaf,0,255,0` or `leaf:0,255,0::`."""
    line = re.sub(r"^(\d+) +(?=[^\W\d]|_)", r"\1,", line)
    cells = [cell.strip(' "') for cell in re.split(r"[,:;=\t]", line)]
    numbers = [int(cell) for cell in cells if cell.isdecimal()]
    name = next((cell for cell in cells if cell and not cell.isdecimal()), None)
    if name and len(numbers) == 3:
        return (numbers[0], numbers[1], numbers[2]), name
    return (numbers[0], name) if name and len(numbers) == 1 else None


def read_class_names(path: Path) -> list[str] | dict[Value, str]:
    """A plain list, one name a line, or the names by value where the file gives values."""
    lines = [line.strip() for line in read_text(path).splitlines()]
    lines = [line for line in lines if line.strip(",;") and not line.startswith("#")]
    entries = [_entry(line) for line in lines]
    rows = entries[1:] if path.suffix.lower() == ".csv" else entries
    # In `1 seed`, `2 seed` and `3 seed`, the numbers are part of the names.
    counted = len(rows) > 1 and len({row and row[1] for row in rows}) == 1
    if rows and all(rows) and not (counted and re.match(r"\d+ +\w", lines[-1])):
        return dict(filter(None, entries))
    return lines[1:] if lines[:1] == [IGNORE] else lines  # LabelMe numbers that line -1.
