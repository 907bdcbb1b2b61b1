"""How far the number of objects found in each image is from the true number."""

from dataclasses import dataclass

import numpy as np

from sam_peft.evaluation.base import ImageMetric, name_by_class
from sam_peft.evaluation.matching import match_objects
from sam_peft.formats.records import Record
from sam_peft.inference.result import Result
from sam_peft.registry import METRICS


@dataclass
class CountSummary:
    """`counts` is (2, classes): the true objects, then the found ones."""

    classes: tuple[str, ...]
    counts: np.ndarray


@METRICS.register_module()
class CountMetric(ImageMetric[CountSummary]):
    """Count error, and the least-squares line of the found count on the true count."""

    default_prefix = "count"

    def summarize(self, record: Record, result: Result) -> CountSummary | None:
        if result.legend.task != "objects":
            return None
        return CountSummary(result.legend.classes, match_objects(record, result).counts())

    def combine(self, summaries: list[CountSummary]) -> dict[str, float]:
        counts = np.stack([summary.counts for summary in summaries], axis=-1)
        figures = _compare(*counts.sum(1))
        if counts.shape[1] > 1 and counts[0].any():
            figures["class_error"] = _compare(*counts.reshape(2, -1))["error"]
        classes = {name: _compare(*counts[:, k]) for k, name in enumerate(summaries[0].classes)}
        return figures | name_by_class(classes) if len(classes) > 1 else figures


def _compare(true: np.ndarray, found: np.ndarray) -> dict[str, float]:
    miss, images = found - true, len(true)
    figures = {}
    if true.any():
        figures = {"error": np.abs(miss).sum() / true.sum(), "bias": miss.sum() / true.sum()}
    figures |= {"MAE": np.abs(miss).mean(), "RMSE": np.sqrt((miss**2).mean())}
    # A line through two points fits them whatever they are.
    if images > 2 and np.ptp(true):
        r2 = np.corrcoef(true, found)[0, 1] ** 2 if np.ptp(found) else 0.0
        figures |= {"R2": r2, "adjusted_R2": 1 - (1 - r2) * (images - 1) / (images - 2)}
        figures["identity_R2"] = 1 - (miss**2).mean() / true.var()
        figures["slope"], figures["intercept"] = np.polyfit(true, found, 1)
    return figures | {"true": true.sum(), "found": found.sum()}
