"""What every reader fills in: the labels of one file or folder, and what was wrong with them."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sam_peft.errors import UserError
from sam_peft.formats.files import fold
from sam_peft.formats.images import image_header
from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Legend
from sam_peft.formats.shapes import check_size, turned

IGNORE = "__ignore__"
UNNAMED = "object"
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


@dataclass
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

    def add(self, name: str, mask: Mask, score: float = 1.0) -> None:
        if not mask.area:
            self.arealess += 1
            return
        self.box_pixels += mask.crop.size
        check_size(len(self.objects) + len(self.ignore) + 1, self.box_pixels)
        if self.frame != self.shape:
            mask = turned(mask, self.orientation)
        if fold(name) == IGNORE:
            self.ignore.append(mask)
        else:
            self.objects.append((name.strip() or UNNAMED, mask, score))


@dataclass
class Source:
    """One annotation file, or one folder with a label file for each image."""

    format: str
    path: Path
    split: str | None = None
    sheets: list[Sheet] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    legend: Legend | None = None  # where the files themselves say that they hold regions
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
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            self.problems.append(f"{where}: not valid as {self.format} labels ({cause[:200]})")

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

    def refuse_only_boxes(self, boxes: list[Path]) -> None:
        """`boxes` has the image of each object that came as a box with no outline."""
        if boxes and len(boxes) >= sum(len(sheet.objects) for sheet in self.sheets):
            self.problems.append(
                f"{self.path}: it holds boxes but no outlines; export the labels as segmentation"
            )
        self.remarks["Boxes without an outline, filled as rectangles"] += boxes


def regions_entry(legend: Legend) -> dict[str, Any]:
    """What a written file adds so that regions are read back as regions."""
    return {"task": legend.task} | (
        {"classes": legend.classes, "values": legend.values, "background": legend.background}
        if legend.task == "regions"
        else {}
    )


def regions_legend(entry: dict[str, Any]) -> Legend | None:
    def value(item: Any) -> Any:
        return tuple(map(int, item)) if isinstance(item, list) else int(item)

    if entry.get("task") != "regions":
        return None
    background = None if entry["background"] is None else value(entry["background"])
    classes, values = tuple(map(str, entry["classes"])), tuple(map(value, entry["values"]))
    return Legend("regions", classes, values, background)
