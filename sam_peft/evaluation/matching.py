"""Pairing found objects with true ones by COCO's rule, with no cap on their number."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from sam_peft.formats.mask import paint
from sam_peft.formats.records import Instance, Record
from sam_peft.formats.shapes import meeting_boxes
from sam_peft.inference.result import Result

THRESHOLDS = np.linspace(0.5, 0.95, 10)


@dataclass
class Matches:
    """One image's N found and M true objects, each in the order given.

    `hit` and `ignored` are (N, thresholds): a found object claims a true one, or claims none and
    lies in an ignore region. `iou` (N,) and `missed` (M,) are at the first threshold.
    """

    classes: tuple[str, ...]
    labels: np.ndarray
    scores: np.ndarray
    hit: np.ndarray
    ignored: np.ndarray
    iou: np.ndarray
    true_labels: np.ndarray
    missed: np.ndarray

    def counts(self) -> np.ndarray:
        """True and found objects of each class: (2, classes)."""
        kept = self.true_labels, self.labels[~self.ignored[:, 0]]
        return np.array([np.bincount(labels, minlength=len(self.classes)) for labels in kept])


def match_objects(record: Record, result: Result) -> Matches:
    """Best score first, each found object claims the free one of its class that it fits best."""
    found, truths, scores = result.instances, record.instances, result.scores
    candidates = _candidates(found, truths)
    hit = np.zeros((len(found), len(THRESHOLDS)), bool)
    claimed = np.zeros((len(truths), len(THRESHOLDS)), bool)
    ious = np.zeros(len(found), np.float32)
    for index in np.argsort(-scores, kind="stable"):
        for iou, truth in sorted(candidates[index], reverse=True):
            takes = (iou >= THRESHOLDS) & ~claimed[truth] & ~hit[index]
            hit[index] |= takes
            claimed[truth] |= takes
            if takes[0]:
                ious[index] = iou
    return Matches(
        classes=result.legend.classes,
        labels=result.labels,
        scores=scores,
        hit=hit,
        ignored=(_ignored_shares(record, found)[:, None] >= THRESHOLDS) & ~hit,
        iou=ious,
        true_labels=np.array([truth.label for truth in truths], np.int64),
        missed=~claimed[:, 0],
    )


def _candidates(
    found: list[Instance], truths: list[Instance]
) -> dict[int, list[tuple[float, int]]]:
    """For each found object, the IoU and index of the true ones that it could claim."""
    candidates = defaultdict(list)
    for index, truth in meeting_boxes([one.mask for one in found], [one.mask for one in truths]):
        if found[index].label == truths[truth].label:
            a, b = found[index].mask, truths[truth].mask
            overlap = a.overlap(b)
            iou = overlap / (a.area + b.area - overlap)
            if iou >= THRESHOLDS[0]:
                candidates[index].append((iou, truth))
    return candidates


def _ignored_shares(record: Record, found: list[Instance]) -> np.ndarray:
    if not record.ignore:
        return np.zeros(len(found))
    ignore = paint(record.ignore, [True] * len(record.ignore), record.shape, bool)
    return np.array([ignore[each.mask.slices][each.mask.crop].mean() for each in found])
