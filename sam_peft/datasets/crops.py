"""Training crops: a small, randomly warped view of a labelled image at the working scale."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from sam_peft.datasets.scale import PAD_COLOUR, WorkingScale, typical_size
from sam_peft.errors import UserError
from sam_peft.formats.images import read_image
from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Instance, Record
from sam_peft.registry import TRANSFORMS

_CACHE_BYTES = 3 << 29
_PLAIN_AREA = 32 * 32  # pixels that are enough to know an object by


class Pyramids:
    """BGR images halved 0, 1, 2... times, kept while they fit in memory."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Path, int], np.ndarray] = {}
        self._bytes = 0

    def get(self, path: Path, level: int) -> np.ndarray:
        if (path, level) in self._kept:
            return self._kept[path, level]
        finer = max((kept for kept in range(level) if (path, kept) in self._kept), default=0)
        image = self._kept.get((path, finer))
        if image is None:
            image = cv2.cvtColor(read_image(path), cv2.COLOR_RGB2BGR)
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


def _shift(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]])


def _warp(pixels: np.ndarray, matrix: np.ndarray, shape: Sequence[int], fill: Any) -> np.ndarray:
    """`matrix` maps coordinates whose origin is the corner of the first pixel."""
    low, high = _bounds(np.linalg.inv(matrix), (0, 0, shape[1], shape[0]), pixels.shape, 2)
    part = pixels[low[1] : high[1], low[0] : high[0]]  # OpenCV warps no side over 32,767
    if not part.size:
        return np.full((*shape, *pixels.shape[2:]), fill, pixels.dtype)
    centred = _shift(-0.5, -0.5) @ matrix @ _shift(*(low + 0.5))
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
    local = _shift(*-low) @ matrix @ _shift(mask.x, mask.y)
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


def random_turn(rng: np.random.Generator, degrees: float, stretch: float) -> np.ndarray:
    """A 3 x 3 rotation, mirror image and change of aspect that keep areas."""
    angle = np.radians(rng.uniform(-degrees, degrees))
    cos, sin, aspect = np.cos(angle), np.sin(angle), log_uniform(rng, 1 / stretch, stretch)
    rotation = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
    return rotation @ np.diag([aspect * rng.choice([-1, 1]), 1 / aspect, 1])


def _to_typical(record: Record, scale: WorkingScale) -> float:
    """The enlargement that gives this image's objects the size that is typical of all images."""
    own = typical_size([instance.mask.area for instance in record.instances])
    return float(np.clip(scale.size / own, 0.15, 2))


def _point_in(mask: Mask, rng: np.random.Generator) -> np.ndarray:
    counts = np.count_nonzero(mask.crop, axis=1)
    row = rng.choice(len(counts), p=counts / counts.sum())
    return np.array([mask.x + rng.choice(np.flatnonzero(mask.crop[row])), mask.y + row]) + 0.5


@TRANSFORMS.register_module()
@dataclass
class RandomCrop:
    """Reads the image and gives `img` and `record` as one `size` x `size` view of it.

    Args:
        zoom: The range of random enlargement, on top of the working scale.
        near_object: The share of crops that are placed on an object.
        stretch: The largest change of aspect.
        sliver: An object is background if the crop holds no more than this share of it.
        framed_zoom, framed_degrees: The gentler ranges for images that are resized whole.
    """

    size: int = 224
    zoom: tuple[float, float] = (0.6, 1.6)
    near_object: float = 0.75
    stretch: float = 1.12
    framed_zoom: tuple[float, float] = (0.85, 1.2)
    framed_degrees: float = 12.0
    sliver: float = 0.0

    def __post_init__(self) -> None:
        if self.size < 16 or self.size % 16:
            raise UserError(f"RandomCrop: the size is a multiple of 16, not {self.size}.")

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        record, dataset, rng = results["record"], results["dataset"], results["rng"]
        shape = results.get("crop_shape", (self.size, self.size))  # a `Mosaic` asks for less
        objects = dataset.legend.task == "objects"
        if dataset.scale.side:
            matrix = self._framed(record, dataset.scale, rng)
        else:
            matrix = self._anywhere(record, dataset.scale, objects, np.array(shape[::-1]), rng)
        results["img"] = dataset.pyramids.warp(record, matrix, shape)
        results["record"] = warp_record(record, matrix, shape, self.sliver * objects)
        return results

    def _framed(self, record: Record, scale: WorkingScale, rng: np.random.Generator) -> np.ndarray:
        y, x = scale.zoom(record.shape) * log_uniform(rng, *self.framed_zoom)
        slack = max(0.0, scale.side - self.size) / 2 + 0.06 * self.size
        centre = _shift(*(self.size / 2 + rng.uniform(-slack, slack, 2)))
        turn = random_turn(rng, self.framed_degrees, self.stretch**0.5)
        return centre @ turn @ np.diag([x, y, 1]) @ _shift(*np.divide(record.shape[::-1], -2))

    def _anywhere(
        self,
        record: Record,
        scale: WorkingScale,
        objects: bool,
        sides: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        zoom = scale.factor * log_uniform(rng, *self.zoom)
        if objects and record.instances:
            # A photo from nearer or farther is mostly shown so that its objects are typical.
            zoom *= _to_typical(record, scale) ** rng.uniform(0.5, 1)
        extent, reach = np.array(record.shape[::-1]), sides.mean() / zoom
        if record.instances and rng.random() < self.near_object:
            anchor = record.instances[rng.integers(len(record.instances))].mask
            centre = _point_in(anchor, rng) + rng.uniform(-0.35, 0.35, 2) * reach
        else:
            centre = rng.random(2) * extent
        margin = np.minimum(0.45 * reach, extent / 2)
        centre = np.clip(centre, margin, extent - margin)
        turn = random_turn(rng, 180, self.stretch) @ np.diag([zoom, zoom, 1])
        return _shift(*sides / 2) @ turn @ _shift(*-centre)


@TRANSFORMS.register_module()
@dataclass
class PasteObjects:
    """Pastes objects of any training image into a crop. Regions pass unchanged.

    A crop of a sparse scene holds few objects; this shows more of them for the same work.

    Args:
        most, crowd: The most objects to paste, and the most that a crop is filled up to.
        beside: The share that is put against another object, to teach where two meet.
        decoys: The chance, for each object, of also pasting background in an object's shape, so
            that the seam of a paste tells nothing.
    """

    most: int = 4
    crowd: int = 10
    probability: float = 0.7
    beside: float = 0.35
    decoys: float = 0.6
    zoom: tuple[float, float] = (0.7, 1.4)

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        crop, dataset, rng = results["record"], results["dataset"], results["rng"]
        if dataset.legend.task != "objects" or rng.random() >= self.probability:
            return results
        part = np.prod(crop.shape) / 224**2 if "crop_shape" in results else 1
        wanted = rng.integers(1, self.most + 1)
        wanted = wanted if part == 1 else rng.binomial(wanted, min(1, part))
        count = max(0, min(wanted, round(part * self.crowd) - len(crop.instances)))
        for decoy in [True] * rng.binomial(count, self.decoys) + [False] * count:
            source = dataset.records[rng.choice(len(dataset), p=dataset.shares)]
            if source.instances:
                self._paste(results["img"], crop, source, dataset, decoy, rng)
        return results

    def _paste(
        self,
        image: np.ndarray,
        crop: Record,
        source: Record,
        dataset: Any,
        decoy: bool,
        rng: np.random.Generator,
    ) -> None:
        instance = source.instances[rng.integers(len(source.instances))]
        left, top, right, bottom = instance.mask.box
        if not left or not top or bottom == source.shape[0] or right == source.shape[1]:
            return  # the image's border has cut it
        scale = dataset.scale
        zoom = scale.factor * _to_typical(source, scale) * log_uniform(rng, *self.zoom)
        place = rng.random(2) * crop.shape[::-1]
        if crop.instances and not decoy and rng.random() < self.beside:
            other = crop.instances[rng.integers(len(crop.instances))].mask
            gap = 0.5 * (other.area**0.5 + zoom * instance.mask.area**0.5)
            angle = rng.uniform(0, 2 * np.pi)
            place = np.reshape(other.box, (2, 2)).mean(0) + gap * np.array(
                [np.cos(angle), np.sin(angle)]
            )
        placed = _shift(*place) @ random_turn(rng, 180, 1.15) @ np.diag([zoom, zoom, 1])
        matrix = placed @ _shift(-(left + right) / 2, -(top + bottom) / 2)
        mask = warp_mask(instance.mask, matrix, crop.shape)
        hides = [mask.overlap(other.mask) / other.mask.area for other in crop.instances]
        if not mask.area or max(hides, default=0) > 0.25 or any(map(mask.overlap, crop.ignore)):
            return
        if decoy:
            matrix = placed @ _shift(*-rng.random(2) * source.shape[::-1])
            there = warp_record(source, matrix, crop.shape)
            if any(map(mask.overlap, [one.mask for one in there.instances] + there.ignore)):
                return
        pixels = np.asarray(mask)
        alpha = cv2.GaussianBlur(pixels.astype(np.float32), (5, 5), 1.0)
        pasted = dataset.pyramids.warp(source, matrix, crop.shape)
        image[:] = cv2.blendLinear(pasted, image, alpha, 1 - alpha)
        crop.instances = [
            replace(other, mask=Mask.from_array(np.asarray(other.mask) & ~pixels)) if hid else other
            for other, hid in zip(crop.instances, hides, strict=True)
        ]
        if not decoy:
            crop.instances.append(Instance(mask, instance.label))


@TRANSFORMS.register_module()
class ResizeWhole:
    """Reads the image and resizes it and its labels to the working scale, with no augmentation."""

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        record = results["record"]
        y, x = results["dataset"].scale.zoom(record.shape)
        shape = round(record.shape[0] * y), round(record.shape[1] * x)
        image = cv2.cvtColor(read_image(record.path), cv2.COLOR_RGB2BGR)
        method = cv2.INTER_AREA if x * y < 1 else cv2.INTER_CUBIC
        results["img"] = cv2.resize(image, shape[::-1], interpolation=method)
        results["record"] = warp_record(record, np.diag([x, y, 1]), shape)
        return results
