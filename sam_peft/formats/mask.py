"""A binary mask that costs memory for its box, not for its image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import sub
from typing import Any

import cv2
import numpy as np
from pycocotools import mask as coco_mask


@dataclass(frozen=True, eq=False)
class Mask:
    """`crop` (h, w, bool) placed at column `x` and row `y` of an image of `shape` (H, W).

    `numpy.asarray(mask)` gives the image-sized array.
    """

    crop: np.ndarray
    x: int
    y: int
    shape: tuple[int, int]

    @classmethod
    def from_array(
        cls, pixels: np.ndarray, x: int = 0, y: int = 0, shape: tuple[int, int] | None = None
    ) -> Mask:
        """Trim `pixels`, which lie at (x, y) inside an image of `shape`, to their box."""
        pixels = np.ascontiguousarray(pixels, dtype=bool)
        left, top, w, h = cv2.boundingRect(pixels.view(np.uint8)) if pixels.size else (0, 0, 0, 0)
        crop = pixels[top : top + h, left : left + w].copy()
        return cls(crop, int(x + left), int(y + top), shape or pixels.shape[:2])

    @cached_property
    def area(self) -> int:
        return int(np.count_nonzero(self.crop))

    @property
    def box(self) -> tuple[int, int, int, int]:
        """Left, top, right and bottom; the last two are exclusive."""
        return self.x, self.y, self.x + self.crop.shape[1], self.y + self.crop.shape[0]

    @property
    def slices(self) -> tuple[slice, slice]:
        left, top, right, bottom = self.box
        return slice(top, bottom), slice(left, right)

    @property
    def touches_border(self) -> bool:
        left, top, right, bottom = self.box
        return not (left and top and right < self.shape[1] and bottom < self.shape[0])

    def depths(self) -> np.ndarray:
        """(h, w): the distance from each pixel of `crop` to the nearest one outside the mask."""
        bordered = np.pad(self.crop, 1).view(np.uint8)
        return cv2.distanceTransform(bordered, cv2.DIST_L2, cv2.DIST_MASK_5)[1:-1, 1:-1]

    def overlap(self, other: Mask) -> int:
        """The number of pixels in both masks."""
        a, b = self.box, other.box
        left, top, right, bottom = *map(max, a[:2], b[:2]), *map(min, a[2:], b[2:])
        if left >= right or top >= bottom:
            return 0
        mine = self.crop[top - a[1] : bottom - a[1], left - a[0] : right - a[0]]
        theirs = other.crop[top - b[1] : bottom - b[1], left - b[0] : right - b[0]]
        return int(np.count_nonzero(mine & theirs))

    def to_rle(self) -> dict[str, Any]:
        """COCO's compressed RLE, made without an image-sized array."""
        height, width = self.shape
        h, w = self.crop.shape
        # An empty cell parts the columns, unless a run can go on from one into the next.
        step = min(h + 1, height)
        cells = np.zeros(w * step + 2, bool)
        cells[1:-1].reshape(w, step)[:, :h] = self.crop.T
        (edges,) = (cells[1:] != cells[:-1]).nonzero()
        edges += edges // step * (height - step) + self.x * height + self.y
        ends = [0, *edges[edges < height * width].tolist(), height * width]
        counts = list(map(sub, ends[1:], ends))
        rle = coco_mask.frPyObjects({"size": [height, width], "counts": counts}, height, width)
        return {"size": [int(height), int(width)], "counts": rle["counts"].decode()}

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        pixels = np.zeros(self.shape, dtype or bool)
        pixels[self.slices] = self.crop
        return pixels


def paint(
    masks: Sequence[Mask], values: Sequence[int], shape: tuple[int, int], dtype: Any = np.int32
) -> np.ndarray:
    """One map with each mask's value, 0 elsewhere. Later masks cover earlier ones."""
    canvas = np.zeros(shape, dtype)
    for mask, value in zip(masks, values, strict=True):
        canvas[mask.slices][mask.crop] = value
    return canvas
