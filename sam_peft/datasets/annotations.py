"""A record's labels in the fields of mmseg's and mmdet's pipelines, and its classes for both."""

from typing import Any

import numpy as np

from sam_peft.datasets.packing import class_map, coco_instances
from sam_peft.formats.palette import distinct_colour
from sam_peft.formats.records import Legend
from sam_peft.registry import TRANSFORMS


def class_meta(legend: Legend, background: bool) -> dict[str, Any]:
    """OpenMMLab's `dataset_meta`. mmseg counts the `background` as class 0; mmdet does not."""
    classes, palette = legend.classes, [distinct_colour(i) for i in range(len(legend.classes))]
    if background and legend.background is not None:
        classes, palette = ("background", *classes), [(0, 0, 0), *palette]
    return {"classes": classes, "palette": palette}


def _set_shapes(results: dict[str, Any]) -> None:
    results.setdefault("ori_shape", results["img"].shape[:2])
    results["img_shape"] = results["img"].shape[:2]


@TRANSFORMS.register_module()
class LoadClassMap:
    """Takes the place of mmseg's `LoadAnnotations` on a `FewShotDataset`."""

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        _set_shapes(results)
        if "record" in results:
            results["gt_seg_map"] = class_map(results["record"], results["dataset"].legend)
            results["seg_fields"] = ["gt_seg_map"]
        return results


@TRANSFORMS.register_module()
class LoadObjects:
    """Takes the place of mmdet's `LoadAnnotations` on a `FewShotDataset`.

    With `dense`, each object gets an image-sized mask to train on, so crop first. Without, only
    `instances` is set, which is the truth for a `CocoMetric` that has no `ann_file`.
    """

    def __init__(self, dense: bool = True) -> None:
        self.dense = dense

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        from mmdet.structures.mask import BitmapMasks

        _set_shapes(results)
        if "record" not in results:
            return results
        record = results["record"]
        if not self.dense:
            return results | {"img_id": record.name, "instances": coco_instances(record)}
        masks = [instance.mask for instance in record.instances]
        return results | {
            "gt_bboxes": np.array([mask.box for mask in masks], np.float32).reshape(-1, 4),
            "gt_bboxes_labels": np.array([one.label for one in record.instances], np.int64),
            "gt_masks": BitmapMasks([np.asarray(mask, np.uint8) for mask in masks], *record.shape),
        }
