"""The cross-domain benchmark's scores of one-way episodes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from mmengine.evaluator import BaseMetric

from sam_peft.evaluation.regions import class_maps
from sam_peft.registry import METRICS


@METRICS.register_module()
class EpisodeMetric(BaseMetric):
    """mIoU and FB-IoU, with truth and prediction resized to `size` x `size`.

    mIoU is the mean over classes of the foreground IoU, from pixels summed over a class's
    episodes. FB-IoU is the mean of foreground and background IoU, summed over all episodes.
    """

    default_prefix = "episodes"

    def __init__(self, size: int = 400, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.size = size

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        self.results += map(self.summarize, data_samples)

    def summarize(self, sample: dict) -> tuple[str, np.ndarray]:
        truth, found = (
            cv2.resize(pixels, (self.size, self.size), interpolation=cv2.INTER_NEAREST_EXACT)
            for pixels in class_maps(sample["record"], sample["result"])
        )
        confusion = np.bincount((2 * truth + found)[truth >= 0], minlength=4).reshape(2, 2)
        return sample["episode_class"], confusion

    def compute_metrics(self, results: list[tuple[str, np.ndarray]]) -> dict[str, float]:
        totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((2, 2), np.int64))
        for name, confusion in results:
            totals[name] += confusion
        classes = {f"IoU/{name}": float(_iou(own)[1]) for name, own in totals.items()}
        return {
            "mIoU": float(np.mean(list(classes.values()))),
            "FB-IoU": float(_iou(np.sum(list(totals.values()), axis=0)).mean()),
            **classes,
        }


def _iou(confusion: np.ndarray) -> np.ndarray:
    """The background's and the foreground's."""
    right = confusion.diagonal()
    return right / np.maximum(1, confusion.sum(0) + confusion.sum(1) - right)
