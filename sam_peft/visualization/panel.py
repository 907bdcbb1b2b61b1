"""One image's part of a report: a small photo, outlines in layers, and a few numbers."""

from __future__ import annotations

import base64
import io
import json
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from sam_peft.formats.atomic import write_text
from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Instance
from sam_peft.visualization.overlay import outlines, shrink

# A report's photos share this many pixels, each between the two bounds.
REPORT_PIXELS, FEWEST_PIXELS, MOST_PIXELS = 250_000_000, 60_000, 4_000_000


def photo_pixels(images: int) -> int:
    """The size of each photo in a report of so many images."""
    return min(max(REPORT_PIXELS // max(images, 1), FEWEST_PIXELS), MOST_PIXELS)


@dataclass
class Panel:
    """Kept in a file until the report is written, so that memory stays flat.

    `photo` is a JPEG in base64. A shape in `layers` is `[id, label, score, area, *rims]`, a rim
    being its first x and y, then the steps to each next corner, in the full image's pixels.
    `found` and `true` hold, for each class, the area of each object or region. `missed` and
    `false` count objects or, for regions, pixels.
    """

    name: str
    shape: tuple[int, int]
    photo: str
    layers: dict[str, list[list]] = field(default_factory=dict)
    found: list[list[int]] = field(default_factory=list)
    true: list[list[int]] | None = None
    missed: int = 0
    false: int = 0
    overlay: str | None = None

    @classmethod
    def of(cls, name: str, image_rgb: np.ndarray, pixels: int = MOST_PIXELS) -> Panel:
        return cls(name, image_rgb.shape[:2], _encode(shrink(image_rgb, pixels)))

    def draw(self, layer: str, instances: list[Instance], chosen: np.ndarray | None = None) -> None:
        """Add the instances, or the `chosen` among them (a bool each), numbered from 1."""
        self.layers[layer] = [
            [index + 1, int(each.label), round(float(each.score), 2), *_shape(each.mask)]
            for index, each in enumerate(instances)
            if chosen is None or chosen[index]
        ]

    def photo_within(self, pixels: int) -> str:
        photo = Image.open(io.BytesIO(base64.b64decode(self.photo)))
        if photo.width * photo.height <= 1.1 * pixels:
            return self.photo
        return _encode(shrink(np.asarray(photo), pixels))

    def save(self, path: Path) -> None:
        write_text(path, json.dumps(vars(self), separators=(",", ":")))

    @classmethod
    def load(cls, path: Path) -> Panel:
        return cls(**json.loads(path.read_bytes()))


def areas_by_class(instances: list[Instance], classes: int) -> list[list[int]]:
    return [[each.mask.area for each in instances if each.label == k] for k in range(classes)]


def _encode(image_rgb: np.ndarray) -> str:
    jpeg = io.BytesIO()
    Image.fromarray(image_rgb).save(jpeg, "JPEG", quality=72)
    return base64.b64encode(jpeg.getbuffer()).decode()


def _shape(mask: Mask) -> list:
    """The area, then the rims. Corners that no eye would miss at the mask's size are dropped."""
    tolerance = max(0.6, max(mask.crop.shape) / 1000)
    shape: list = [mask.area]
    for rim in outlines(mask):
        corners = cv2.approxPolyDP(rim, tolerance, True).ravel().astype(int)
        corners[2:] -= corners[:-2].copy()
        shape.append(corners.tolist())
    return shape
