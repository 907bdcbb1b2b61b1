"""Objects of one training image, pasted into a crop of another."""

from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np

from sam_peft.datasets.warping import log_uniform, random_turn, shift, warp_mask, warp_record
from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Instance, Record
from sam_peft.registry import TRANSFORMS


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
        wanted, crowd = rng.integers(1, self.most + 1), self.crowd
        if share := results.get("crop_share"):  # a part of a `Mosaic` gets its share
            wanted, crowd = rng.binomial(wanted, share), round(share * crowd)
        count = max(0, min(wanted, crowd - len(crop.instances)))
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
        others = [one.mask for one in source.instances if one.label != instance.label]
        # A lesion would come along with its leaf, and without its label.
        if instance.mask.touches_border or any(
            2 * instance.mask.overlap(m) > m.area for m in others
        ):
            return
        left, top, right, bottom = instance.mask.box
        scale = dataset.scale
        zoom = scale.factor * scale.to_typical(source) * log_uniform(rng, *self.zoom)
        place = rng.random(2) * crop.shape[::-1]
        if crop.instances and not decoy and rng.random() < self.beside:
            other = crop.instances[rng.integers(len(crop.instances))].mask
            gap = 0.5 * (other.area**0.5 + zoom * instance.mask.area**0.5)
            angle = rng.uniform(0, 2 * np.pi)
            place = np.reshape(other.box, (2, 2)).mean(0) + gap * np.array(
                [np.cos(angle), np.sin(angle)]
            )
        placed = shift(*place) @ random_turn(rng, 180, 1.15) @ np.diag([zoom, zoom, 1])
        matrix = placed @ shift(-(left + right) / 2, -(top + bottom) / 2)
        mask = warp_mask(instance.mask, matrix, crop.shape)
        hides = [mask.overlap(other.mask) / other.mask.area for other in crop.instances]
        if not mask.area or max(hides, default=0) > 0.25 or any(map(mask.overlap, crop.ignore)):
            return
        if decoy:
            matrix = placed @ shift(*-rng.random(2) * source.shape[::-1])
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
