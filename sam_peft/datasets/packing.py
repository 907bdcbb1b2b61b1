"""The ends of a pipeline: reading an image, and packing it with its targets for a model."""

from typing import Any

import cv2
import numpy as np
import torch
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample

from sam_peft.formats.images import read_image, read_samples
from sam_peft.formats.mask import paint
from sam_peft.formats.records import Legend, Record
from sam_peft.registry import TRANSFORMS

IGNORE = 255


def _as_input(image: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(image)).movedim(2, 0)


def class_map(record: Record, legend: Legend) -> np.ndarray:
    """Class indices as mmseg counts them: the background, if there is one, is class 0."""
    first = legend.background is not None
    masks = [instance.mask for instance in record.instances] + record.ignore
    values = [instance.label + first for instance in record.instances]
    return paint(masks, values + [IGNORE] * len(record.ignore), record.shape, np.uint8)


def coco_instances(record: Record, first: int = 0) -> list[dict[str, Any]]:
    """The truth as mmdet's `CocoMetric` reads it. Classes count from `first`."""
    return [
        {"bbox": list(one.mask.box), "bbox_label": one.label + first, "mask": one.mask.to_rle()}
        for one in record.instances
    ]


# The other names are those that `DetInferencer` looks for and `inference_model` puts in a pipeline.
@TRANSFORMS.register_module(["LoadImage", "LoadImageFromFile", "LoadImageFromNDArray"])
class LoadImage:
    """Sets `img` (BGR) from `img_path`, upright and in 8 bits, unless it is already an array."""

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(results.get("img"), np.ndarray):
            samples = read_samples(results["img_path"])
            results["img"] = cv2.cvtColor(read_image(samples), cv2.COLOR_RGB2BGR)
            if samples.dtype != np.uint8:
                results["deep"] = results["img"], samples
        results["ori_shape"] = results["img_shape"] = results["img"].shape[:2]
        return results


@TRANSFORMS.register_module()
class PackImage:
    """An image to predict, with its `record` and `gt_sem_seg` where it has labels."""

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        shape = results["img"].shape[:2]
        known: dict[str, Any] = {
            key: results[key] for key in ("img_id", "img_path") if key in results
        }
        sample = SegDataSample(metainfo={"ori_shape": shape, "img_shape": shape, **known})
        loaded, samples = results.get("deep", (None, None))
        if loaded is results["img"]:  # unchanged, so the model can apply its own levels
            sample.deep = samples
        if "record" in results:
            sample.record = record = results["record"]
            legend = results["dataset"].legend
            truth = coco_instances(record, legend.background is not None)
            # A number could pass for another image's id in a metric's `ann_file`; a name cannot.
            sample.set_metainfo({"img_id": record.name, "instances": truth})
            classes = class_map(record, legend)
            sample.gt_sem_seg = PixelData(data=torch.from_numpy(classes)[None])
        return {"inputs": _as_input(results["img"]), "data_samples": sample}


@TRANSFORMS.register_module()
class PackTargets:
    """A training crop with its `record` and the heads' targets.

    `maps` (classes + 1, H, W) has each class's mask, then the centre map: within each object, the
    distance to its outline over the largest such distance. `valid` (H, W) is false where ignored.
    `points` (objects, 2) has a prompt for each object, drawn in proportion to the centre map to the
    power `focus`; None takes the very centre.
    """

    def __init__(self, focus: float | None = 3.0) -> None:
        self.focus = focus

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        record, legend = results["record"], results["dataset"].legend
        maps = np.zeros((len(legend.classes) + 1, *record.shape), np.float32)
        points = np.zeros((len(record.instances), 2), np.float32)
        pairs = zip(record.instances, points, strict=True)
        for instance, point in sorted(pairs, key=lambda pair: -pair[0].mask.area):
            mask = instance.mask
            maps[(slice(-1), *mask.slices)] *= ~mask.crop  # the smaller object's class wins
            maps[instance.label][mask.slices][mask.crop] = 1
            if legend.task == "regions":
                continue
            depth = mask.depths()
            depth = depth / depth.max()
            np.maximum(maps[-1][mask.slices], depth, out=maps[-1][mask.slices])
            row, column = divmod(self._draw(depth.ravel(), results["rng"]), depth.shape[1])
            point[:] = mask.x + column, mask.y + row
        ignored = paint(record.ignore, [1] * len(record.ignore), record.shape, bool)
        if legend.task == "objects":
            ignored &= maps[-1] == 0  # a labelled object counts even inside an ignored region
        sample = SegDataSample(metainfo={"img_shape": record.shape})
        sample.record, sample.points = record, points
        sample.maps, sample.valid = torch.from_numpy(maps), torch.from_numpy(~ignored)
        return {"inputs": _as_input(results["img"]), "data_samples": sample}

    def _draw(self, depth: np.ndarray, rng: np.random.Generator) -> int:
        if self.focus is None:
            return int(depth.argmax())
        chances = depth.astype(np.float64) ** self.focus
        return int(rng.choice(len(depth), p=chances / chances.sum()))
