"""Training crops: a small, randomly warped view of a labelled image at the working scale."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from sam_peft.datasets.scale import WorkingScale
from sam_peft.datasets.warping import log_uniform, random_turn, shift, warp_record
from sam_peft.errors import UserError
from sam_peft.formats.images import read_image
from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Record
from sam_peft.registry import TRANSFORMS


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
            matrix = self._framed(record, dataset.scale, not dataset.has_sides, rng)
        else:
            matrix = self._anywhere(record, dataset.scale, objects, np.array(shape[::-1]), rng)
        results["img"] = dataset.pyramids.warp(record, matrix, shape)
        results["record"] = warp_record(record, matrix, shape, self.sliver * objects)
        return results

    def _framed(
        self, record: Record, scale: WorkingScale, mirror: bool, rng: np.random.Generator
    ) -> np.ndarray:
        y, x = scale.zoom(record.shape) * log_uniform(rng, *self.framed_zoom)
        slack = max(0.0, scale.side - self.size) / 2 + 0.06 * self.size
        centre = shift(*(self.size / 2 + rng.uniform(-slack, slack, 2)))
        turn = random_turn(rng, self.framed_degrees, self.stretch**0.5, mirror)
        return centre @ turn @ np.diag([x, y, 1]) @ shift(*np.divide(record.shape[::-1], -2))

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
            zoom *= scale.to_typical(record) ** rng.uniform(0.5, 1)
        extent, reach = np.array(record.shape[::-1]), sides.mean() / zoom
        if record.instances and rng.random() < self.near_object:
            anchor = record.instances[rng.integers(len(record.instances))].mask
            centre = _point_in(anchor, rng) + rng.uniform(-0.35, 0.35, 2) * reach
        else:
            centre = rng.random(2) * extent
        margin = np.minimum(0.45 * reach, extent / 2)
        centre = np.clip(centre, margin, extent - margin)
        turn = random_turn(rng, 180, self.stretch) @ np.diag([zoom, zoom, 1])
        return shift(*sides / 2) @ turn @ shift(*-centre)


@TRANSFORMS.register_module()
class ResizeWhole:
    """Reads the image and resizes it and its labels to the working scale, with no augmentation."""

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        record = results["record"]
        y, x = results["dataset"].scale.zoom(record.shape)
        shape = round(record.shape[0] * y), round(record.shape[1] * x)
        image = cv2.cvtColor(read_image(record.path, results["dataset"].levels), cv2.COLOR_RGB2BGR)
        method = cv2.INTER_AREA if x * y < 1 else cv2.INTER_CUBIC
        results["img"] = cv2.resize(image, shape[::-1], interpolation=method)
        results["record"] = warp_record(record, np.diag([x, y, 1]), shape)
        return results
