"""What every reader fills in: the labels of one file or folder, and what was wrong with them."""

import csv
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from sam_peft.errors import UserError
from sam_peft.formats.decoding import image_header
from sam_peft.formats.files import fold
from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Legend
from sam_peft.formats.shapes import check_size, turned

IGNORE = "__ignore__"
UNNAMED = "object"
_Entry = TypeVar("_Entry")
_MALFORMED = (
    csv.Error,
    RecursionError,
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    ArithmeticError,
)


@dataclass(eq=False)
class Sheet:
    """The labels of one image. `frame` is the (H, W) in which they were drawn."""

    image: Path
    label_file: Path
    shape: tuple[int, int]
    frame: tuple[int, int]
    orientation: int
    objects: list[tuple[str, Mask, float]] = field(default_factory=list)
    ignore: list[Mask] = field(default_factory=list)
    arealess: int = 0
    box_pixels: int = 0

    def within_limits(self, entries: Sequence[_Entry]) -> Iterator[_Entry]:
        """A file's entries for this image, for as long as what they add stays within the limits."""
        for entry in entries:
            check_size(len(entries), self.box_pixels)
            yield entry

    def add(self, name: str, mask: Mask, score: Any = None) -> None:
        if not mask.area:
            self.arealess += 1
            return
        self.box_pixels += mask.crop.size
        if self.frame != self.shape:
            mask = turned(mask, self.orientation)
        if fold(name) == IGNORE:
            self.ignore.append(mask)
        else:
            self.objects.append(
                (name.strip() or UNNAMED, mask, 1.0 if score is None else float(score))
            )


@dataclass(eq=False)
class Source:
    """One annotation file, or one folder with a label file for each image."""

    format: str
    path: Path
    split: str | None = None
    sheets: list[Sheet] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    legend: Legend | None = None  # where the files themselves say that they hold regions
    generated: bool = False  # written by this package
    blank: list[Sheet] = field(default_factory=list)  # empty, or perhaps never opened
    problems: list[str] = field(default_factory=list)
    remarks: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))

    @contextmanager
    def checking(self, where: object) -> Iterator[None]:
        """Keep a failure as a problem at `where`, so that one run names all of them."""
        try:
            yield
        except UserError as error:
            named = str(error).startswith(f"{where}: ")
            self.problems.append(str(error) if named else f"{where}: {error}")
        except OSError as error:
            self.problems.append(f"{where}: {error.strerror or error}")
        except _MALFORMED as error:
            cause = f"a value is empty or of the wrong kind: {str(error)[:200]}"
            cause = f"{error} is missing" if isinstance(error, KeyError) else cause
            self.problems.append(f"{where}: not valid as {self.format} labels ({cause})")

    def sheet(self, image: Path, label_file: Path, height: Any = None, width: Any = None) -> Sheet:
        """Start an image's labels, given the size that the label file states, if it does."""
        shape, orientation = image_header(image)
        frame = (int(float(height)), int(float(width))) if height and width else shape
        if frame != shape and (orientation < 5 or frame != shape[::-1]):
            raise UserError(
                f"the labels are for {frame[1]} x {frame[0]} pixels, "
                f"but {image} has {shape[1]} x {shape[0]}"
            )
        if frame != shape:
            self.remarks["Labels turned upright with their image (EXIF)"].append(image)
        elif orientation > 1:
            self.remarks["Turned upright (EXIF), labels taken as drawn upright"].append(image)
        self.sheets.append(Sheet(image, label_file, shape, frame, orientation))
        return self.sheets[-1]

    def leave_out_unvisited(self) -> None:
        """For tools that list every image of a project, whether or not anyone has opened it."""
        drawn = [sheet for sheet in self.sheets if sheet.objects or sheet.ignore or sheet.arealess]
        if drawn and len(self.sheets) - len(drawn) > max(len(drawn), 2):
            self.remarks["Listed without shapes, as most are: taken as not yet labelled"] += [
                sheet.image for sheet in self.sheets if not (sheet.objects or sheet.ignore)
            ]
            self.sheets = drawn
        self.blank = [sheet for sheet in self.sheets if not (sheet.objects or sheet.ignore)]

    def refuse_only_boxes(self, boxes: list[Path]) -> None:
        """`boxes` has the image of each object that came as a box with no outline."""
        if boxes and len(boxes) >= sum(len(sheet.objects) for sheet in self.sheets):
            self.problems.append(
                f"{self.path}: it holds boxes but no outlines; export the labels as segmentation"
            )
        self.remarks["Boxes without an outline, filled as rectangles"] += boxes


def legend_entry(legend: Legend) -> dict[str, Any]:
    """What a written file adds so that regions are read back as regions."""
    return asdict(legend)


def stated_legend(entry: dict[str, Any]) -> Legend | None:
    def value(item: Any) -> Any:
        return tuple(map(int, item)) if isinstance(item, list) else int(item)

    if entry.get("task") != "regions":
        return None
    background = None if entry["background"] is None else value(entry["background"])
    classes, values = tuple(map(str, entry["classes"])), tuple(map(value, entry["values"]))
    return Legend("regions", classes, values, background)
