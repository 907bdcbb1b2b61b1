"""Precision, recall and average precision of the objects' masks."""

import numpy as np

from sam_peft.evaluation.base import ImageMetric, name_by_class
from sam_peft.evaluation.matching import Matches, match_objects
from sam_peft.formats.records import Record
from sam_peft.inference.result import Result
from sam_peft.registry import METRICS


@METRICS.register_module()
class ObjectMetric(ImageMetric[Matches]):
    """COCO's mask AP with no cap on detections, and precision, recall and F1 at IoU 0.5.

    AP is a mean over the classes that have true objects; the other figures pool all objects.
    """

    default_prefix = "objects"

    def summarize(self, record: Record, result: Result) -> Matches | None:
        return match_objects(record, result) if result.legend.task == "objects" else None

    def combine(self, summaries: list[Matches]) -> dict[str, float]:
        scores = np.concatenate([summary.scores for summary in summaries])
        order = np.argsort(-scores, kind="stable")
        labels, hit, ignored, iou = (
            np.concatenate([getattr(summary, field) for summary in summaries])[order]
            for field in ("labels", "hit", "ignored", "iou")
        )
        true, found = np.sum([summary.counts() for summary in summaries], axis=0)
        classes: dict[str, dict[str, float]] = {}
        for label, name in enumerate(summaries[0].classes):
            own = labels == label
            classes[name] = {}
            if true[label]:
                columns = zip(hit[own].T, ignored[own].T, strict=True)
                ap = [_average_precision(hits[~skip], true[label]) for hits, skip in columns]
                classes[name] = {"AP50": ap[0], "AP75": ap[5], "AP": sum(ap) / len(ap)}
            classes[name] |= _at_half_overlap(iou[own], true[label], found[label])
        ranked = [own for own in classes.values() if "AP" in own]
        figures = {
            key: sum(own[key] for own in ranked) / len(ranked)
            for key in ("AP50", "AP75", "AP")
            if ranked
        }
        figures |= _at_half_overlap(iou, true.sum(), found.sum())
        return figures | name_by_class(classes) if len(classes) > 1 else figures


def _average_precision(hits: np.ndarray, objects: int) -> float:
    """The best precision at or beyond each of 101 recalls; `hits` is in order of falling score."""
    right = np.cumsum(hits)
    precision = np.append(right / np.arange(1, len(hits) + 1), 0)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return envelope[np.searchsorted(right / objects, np.linspace(0, 1, 101))].mean()


def _at_half_overlap(iou: np.ndarray, true: int, found: int) -> dict[str, float]:
    if not true and not found:
        return {}
    right = int(np.count_nonzero(iou))
    figures = {"precision": right / max(found, 1)}
    if true:
        figures["recall"] = right / true
    figures["F1"] = 2 * right / (true + found)
    if right:
        figures["matched_IoU"] = iou.sum(dtype=float) / right
    return figures
