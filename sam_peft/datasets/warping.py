"""Affine views of an image and its labels. A matrix is 3 x 3."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from sam_peft.datasets.scale import PAD_COLOUR
from sam_peft.formats.images import read_image
from sam_peft.formats.levels import Levels
from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Record

_CACHE_BYTES = 3 << 29
_PLAIN_AREA = 32 * 32  # pixels that are enough to know an object by


class Pyramids:
    """BGR images halved 0, 1, 2... times, kept while they fit in memory."""

    def __init__(self, levels: Levels | None = None) -> None:
        self._levels = levels
        self._kept: dict[tuple[Path, int], np.ndarray] = {}
        self._bytes = 0

    def get(self, path: Path, level: int) -> np.ndarray:
        if (path, level) in self._kept:
            return self._kept[path, level]
        finer = max((kept for kept in range(level) if (path, kept) in self._kept), default=0)
        image = self._kept.get((path, finer))
        if image is None:
            image = cv2.cvtColor(read_image(path, self._levels), cv2.COLOR_RGB2BGR)
        for _ in range(level - finer):  # by halves, so that the result does not depend on the start
            size = [max(1, length // 2) for length in image.shape[1::-1]]
            image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
        if self._bytes + image.nbytes <= _CACHE_BYTES:
            self._kept[path, level] = image
            self._bytes += image.nbytes
        return image

    def warp(self, record: Record, matrix: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
        """The record's image through `matrix` (3 x 3), from a level at which it does not alias."""
        zoom = np.sqrt(abs(np.linalg.det(matrix)))
        image = self.get(record.path, max(0, int(np.log2(1.3 / zoom))))
        y, x = np.divide(record.shape, image.shape[:2])
        return _warp(image, matrix @ np.diag([x, y, 1]), shape, PAD_COLOUR[::-1])


def shift(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]])


def _warp(pixels: np.ndarray, matrix: np.ndarray, shape: Sequence[int], fill: Any) -> np.ndarray:
    """`matrix` maps coordinates whose origin is the corner of the first pixel."""
    low, high = _bounds(np.linalg.inv(matrix), (0, 0, shape[1], shape[0]), pixels.shape, 2)
    part = pixels[low[1] : high[1], low[0] : high[0]]  # OpenCV warps no side over 32,767
    if not part.size:
        return np.full((*shape, *pixels.shape[2:]), fill, pixels.dtype)
    centred = shift(-0.5, -0.5) @ matrix @ shift(*(low + 0.5))
    return cv2.warpAffine(part, centred[:2], (int(shape[1]), int(shape[0])), borderValue=fill)


def _bounds(
    matrix: np.ndarray, box: Sequence[int], shape: Sequence[int], margin: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """The corners (x, y) of the box round `box`'s image under `matrix`, inside `shape`."""
    left, top, right, bottom = box
    corners = matrix[:2] @ [[left, right, left, right], [top, top, bottom, bottom], [1, 1, 1, 1]]
    ends = np.floor(corners.min(1)) - margin, np.ceil(corners.max(1)) + margin
    low, high = np.clip(ends, 0, (shape[1], shape[0])).astype(int)
    return low, high


def warp_mask(mask: Mask, matrix: np.ndarray, shape: tuple[int, int]) -> Mask:
    low, high = _bounds(matrix, mask.box, shape)
    if (high <= low).any():
        return Mask(np.zeros((0, 0), bool), 0, 0, shape)
    local = shift(*-low) @ matrix @ shift(mask.x, mask.y)
    warped = _warp(mask.crop.view(np.uint8), local, (high - low)[::-1], 0)
    return Mask.from_array(warped > 0, low[0], low[1], shape)


def warp_record(
    record: Record, matrix: np.ndarray, shape: tuple[int, int], sliver: float = 0
) -> Record:
    """The labels through `matrix`. What lies outside the image is ignored.

    An object is dropped if no more than the share `sliver` of it is left, unless that is large.
    """
    low, high = _bounds(np.linalg.inv(matrix), (0, 0, shape[1], shape[0]), record.shape)
    boxes = np.array([instance.mask.box for instance in record.instances]).reshape(-1, 4)
    near = np.flatnonzero(((boxes[:, :2] < high) & (boxes[:, 2:] > low)).all(1))
    instances, enlargement = [], abs(np.linalg.det(matrix))
    for instance in (record.instances[index] for index in near):
        mask = warp_mask(instance.mask, matrix, shape)
        if mask.area > sliver * min(instance.mask.area * enlargement, _PLAIN_AREA):
            instances.append(replace(instance, mask=mask))
    frame = Mask(np.broadcast_to(True, record.shape), 0, 0, record.shape)
    ignore = [warp_mask(mask, matrix, shape) for mask in record.ignore]
    ignore.append(Mask.from_array(~np.asarray(warp_mask(frame, matrix, shape))))
    return Record(
        record.path, record.name, shape, instances, [mask for mask in ignore if mask.area]
    )


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def random_turn(
    rng: np.random.Generator, degrees: float, stretch: float, mirror: bool = True
) -> np.ndarray:
    """A 3 x 3 rotation, mirror image and change of aspect that keep areas."""
    angle = np.radians(rng.uniform(-degrees, degrees))
    cos, sin, aspect = np.cos(angle), np.sin(angle), log_uniform(rng, 1 / stretch, stretch)
    rotation = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
    return rotation @ np.diag([aspect * rng.choice([-1, 1] if mirror else [1]), 1 / aspect, 1])
