"""Overlap of predicted and true regions, class by class."""

from dataclasses import dataclass

import numpy as np

from sam_peft.evaluation.base import ImageMetric, name_by_class
from sam_peft.formats.mask import paint
from sam_peft.formats.records import Instance, Record
from sam_peft.inference.result import Result
from sam_peft.registry import METRICS

BAND_PIXELS = 2**20


@dataclass
class RegionSummary:
    """`confusion[true, predicted]` counts pixels; index 0 is the background."""

    classes: tuple[str, ...]
    confusion: np.ndarray


def class_maps(record: Record, result: Result) -> tuple[np.ndarray, np.ndarray]:
    """True and predicted label + 1 of each pixel, 0 for none. Unscored truth is -1."""

    def class_map(instances: list[Instance]) -> np.ndarray:
        labels = [instance.label + 1 for instance in instances]
        return paint([instance.mask for instance in instances], labels, record.shape, np.int16)

    truth = class_map(record.instances)
    if result.legend.background is None:
        truth[truth == 0] = -1
    for mask in record.ignore:
        truth[mask.slices][mask.crop] = -1
    return truth, class_map(result.instances)


@METRICS.register_module()
class RegionMetric(ImageMetric[RegionSummary]):
    """IoU and Dice from pixels summed over images. Their means leave the background out."""

    default_prefix = "regions"

    def summarize(self, record: Record, result: Result) -> RegionSummary | None:
        if result.legend.task != "regions":
            return None
        truth, predicted = (pixels.ravel() for pixels in class_maps(record, result))
        side = len(result.legend.classes) + 1
        counts = np.zeros((side + 1) * side, np.int64)
        for start in range(0, len(truth), BAND_PIXELS):
            band = slice(start, start + BAND_PIXELS)
            cells = (truth[band].astype(np.intp) + 1) * side + predicted[band]
            counts += np.bincount(cells, minlength=len(counts))
        return RegionSummary(result.legend.classes, counts.reshape(-1, side)[1:])

    def combine(self, summaries: list[RegionSummary]) -> dict[str, float]:
        confusion = np.sum([summary.confusion for summary in summaries], axis=0)
        right, both = confusion.diagonal(), confusion.sum(0) + confusion.sum(1)
        classes = {
            name: {"IoU": right[k] / (both[k] - right[k]), "Dice": 2 * right[k] / both[k]}
            for k, name in enumerate(summaries[0].classes, 1)
            if both[k]
        }
        figures = {}
        if classes:
            for key in ("IoU", "Dice"):
                figures[f"m{key}"] = sum(own[key] for own in classes.values()) / len(classes)
        if confusion.any():
            figures["accuracy"] = right.sum() / confusion.sum()
        return figures | name_by_class(classes)
