"""One training crop made of four views."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, product
from typing import Any

import numpy as np
from mmengine.dataset import Compose

from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Record
from sam_peft.registry import TRANSFORMS


@TRANSFORMS.register_module()
class Mosaic:
    """Runs `pipeline`, which starts with a `RandomCrop`, for each quarter of a crop.

    A step then sees four images, scales and colours for the work of one. Regions, and the share
    1 - `probability` of crops, get the pipeline once.
    """

    def __init__(self, pipeline: Sequence[dict[str, Any]], probability: float = 0.5) -> None:
        steps = [TRANSFORMS.build(step) for step in pipeline]
        self.pipeline, self.size, self.probability = Compose(steps), steps[0].size, probability

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        dataset, rng, source = results["dataset"], results["rng"], results["record"]
        objects = dataset.legend.task == "objects" and not dataset.scale.side
        if not objects or rng.random() >= self.probability:
            return self.pipeline(results)
        shape = self.size, self.size
        image = np.empty((*shape, 3), np.uint8)
        whole = Record(source.path, source.name, shape, [], [])
        seams = (rng.uniform(0.35, 0.65, 2) * self.size).astype(int).tolist()
        rows, columns = (pairwise([0, seam, self.size]) for seam in seams)
        for (top, bottom), (left, right) in product(rows, columns):
            h, w = bottom - top, right - left
            asked = {"record": source, "crop_shape": (h, w), "crop_share": h * w / self.size**2}
            quarter = self.pipeline(results | asked)
            image[top:bottom, left:right], part = quarter["img"], quarter["record"]
            whole.instances += [
                replace(one, mask=_moved(one.mask, left, top, shape)) for one in part.instances
            ]
            whole.ignore += [_moved(mask, left, top, shape) for mask in part.ignore]
            source = dataset.records[rng.choice(len(dataset), p=dataset.shares)]
        return results | {"img": image, "record": whole}


def _moved(mask: Mask, x: int, y: int, shape: tuple[int, int]) -> Mask:
    return Mask(mask.crop, mask.x + x, mask.y + y, shape)
