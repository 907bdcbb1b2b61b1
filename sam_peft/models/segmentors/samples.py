"""A result in the fields that the metrics, tools and visualisers of mmseg and mmdet read."""

from typing import Any

import cv2
import numpy as np
import torch
from mmengine.structures import InstanceData, PixelData
from mmseg.structures import SegDataSample

from sam_peft.formats.mask import Mask, paint
from sam_peft.inference.result import Result


class EncodedMask(dict):
    """COCO's RLE, which `CocoMetric` takes, and on demand the array, which `DetInferencer` does."""

    def __init__(self, mask: Mask) -> None:
        super().__init__(mask.to_rle())
        self.mask = mask

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.mask, dtype)

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else np.asarray(self)[key]


def fill_sample(sample: Any, result: Result) -> None:
    """Give `sample` its `result` and `pred_instances` and, if it is mmseg's, the pixel maps.

    Only mmdet's own samples get an image-sized array for each object, as its visualiser needs.
    """
    sample.result = result
    if not isinstance(sample, SegDataSample):
        sample.pred_instances = _instances(result, result.labels, dense=True)
        return
    first = result.legend.background is not None
    labels = result.labels + first
    classes = paint(result.masks[::-1], labels[::-1].tolist(), result.shape, np.int64)
    sample.pred_sem_seg = PixelData(data=torch.from_numpy(classes)[None])
    if "record" in sample:
        # Labels index the data set's classes, which start with the background for `IoUMetric`.
        sample.pred_instances = _instances(result, labels, dense=False)
    else:
        sample.pred_instances = _instances(result, result.labels, dense=False)
        sample.seg_logits = _logits(result, sample.pred_sem_seg.data)


def _instances(result: Result, labels: np.ndarray, dense: bool) -> InstanceData:
    masks: Any = [EncodedMask(mask) for mask in result.masks]
    if dense or not masks:
        masks = torch.from_numpy(np.array(result.masks, bool).reshape(-1, *result.shape))
    boxes = torch.tensor([mask.box for mask in result.masks], dtype=torch.float32).view(-1, 4)
    scores = torch.from_numpy(result.scores)
    return InstanceData(bboxes=boxes, scores=scores, labels=torch.from_numpy(labels), masks=masks)


def _logits(result: Result, classes: torch.Tensor) -> PixelData:
    """The size of the foreground's logit in the predicted class's channel, and 0 in the others."""
    chances = cv2.resize((result.foreground + np.float32(0.5)) / 256, result.shape[::-1])
    margin = torch.from_numpy(chances).logit_().abs_().clamp_(min=1e-3)[None]
    count = len(result.legend.classes) + (result.legend.background is not None)
    return PixelData(data=torch.zeros(count, *result.shape).scatter_(0, classes, margin))
