"""S-measure, F-measure, E-measure and MAE of the foreground probability.

Each depends only on how many pixels have each probability and truth, in each quadrant round the
truth's centroid. So an image is read once, into histograms, and the rest is exact and costs
nothing.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from sam_peft.evaluation.base import ImageMetric
from sam_peft.formats.mask import paint
from sam_peft.formats.records import Record
from sam_peft.inference.result import Result
from sam_peft.registry import METRICS

ALPHA, BETA_SQUARED = 0.5, 0.3
EPS = np.finfo(float).eps
BACKGROUND, FOREGROUND, IGNORED = range(3)
# OpenCV counts in float32, which is exact up to here.
EXACT_COUNT = 2**24


@dataclass
class ForegroundSummary:
    """`f` and `e` hold the value at each of the 256 thresholds, then at the adaptive one."""

    s: float
    mae: float
    f: np.ndarray
    e: np.ndarray
    intersection: float
    union: float


@METRICS.register_module()
class ForegroundMetric(ImageMetric[ForegroundSummary]):
    """The salient-object measures, averaged over images, and IoU at probability 0.5.

    Where the classes cover every pixel there is no foreground, and so no figure.
    """

    default_prefix = "foreground"

    def summarize(self, record: Record, result: Result) -> ForegroundSummary | None:
        if result.legend.background is None:
            return None
        quadrants = _histograms(record, result)
        counts = quadrants.sum(0)
        present = np.flatnonzero(counts.sum(0))
        if not len(present):
            return None
        # As is customary for these measures, each image's map is stretched to span 0 to 1.
        levels = np.arange(256) / 255
        low, high = levels[present[[0, -1]]]
        if high > low:
            levels = np.clip((levels - low) / (high - low), 0, 1)
        adaptive = min(2 * np.average(levels, weights=counts.sum(0)), 1)
        passes = np.vstack(
            [(levels * 255).astype(int) >= np.arange(256)[:, None], levels >= adaptive]
        )
        false, true = counts @ passes.T
        negatives, positives = counts.sum(1)
        return ForegroundSummary(
            s=_s_measure(quadrants, levels),
            mae=(counts[BACKGROUND] @ levels + counts[FOREGROUND] @ (1 - levels)) / counts.sum(),
            f=(1 + BETA_SQUARED) * true / np.maximum(BETA_SQUARED * positives + true + false, EPS),
            e=_e_measure(true, false, positives, negatives),
            intersection=counts[FOREGROUND, 128:].sum(),
            union=positives + counts[BACKGROUND, 128:].sum(),
        )

    def combine(self, summaries: list[ForegroundSummary]) -> dict[str, float]:
        figures = {"S": sum(summary.s for summary in summaries) / len(summaries)}
        for name, curve in (
            ("F", np.mean([summary.f for summary in summaries], axis=0)),
            ("E", np.mean([summary.e for summary in summaries], axis=0)),
        ):
            figures[f"mean_{name}"] = curve[:-1].mean()
            figures[f"max_{name}"] = curve[:-1].max()
            figures[f"adaptive_{name}"] = curve[-1]
        figures["MAE"] = sum(summary.mae for summary in summaries) / len(summaries)
        if union := sum(summary.union for summary in summaries):
            figures["IoU"] = sum(summary.intersection for summary in summaries) / union
        return figures


def _histograms(record: Record, result: Result) -> np.ndarray:
    """Pixel counts by quadrant, truth and probability: (4, 2, 256)."""
    masks = [instance.mask for instance in record.instances]
    states = [FOREGROUND] * len(masks) + [IGNORED] * len(record.ignore)
    truth = paint([*masks, *record.ignore], states, record.shape, np.uint8)
    probability = cv2.resize(result.foreground, record.shape[::-1], interpolation=cv2.INTER_LINEAR)
    inside = truth == FOREGROUND
    y, x = (
        round(np.arange(len(profile)) @ profile / max(profile.sum(), 1)) + 1
        for profile in (inside.sum(1, dtype=np.int32), inside.sum(0, dtype=np.int32))
    )
    counts = np.zeros((4, 2, 256))
    windows = np.s_[:y, :x], np.s_[:y, x:], np.s_[y:, :x], np.s_[y:, x:]
    step = max(EXACT_COUNT // record.shape[1], 1)
    for quadrant, window in zip(counts, windows, strict=True):
        if truth[window].size:
            for top in range(0, len(truth[window]), step):
                bands = [pixels[window][top : top + step] for pixels in (truth, probability)]
                quadrant += cv2.calcHist(bands, [0, 1], None, [2, 256], [0, 2, 0, 256])
    return counts


def _moments(values: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """Mean and sample variance. The variance of a constant is exactly zero."""
    mean = (counts / counts.sum()) @ values
    return mean, counts @ (values - mean) ** 2 / max(counts.sum() - 1, 1)


def _s_measure(quadrants: np.ndarray, levels: np.ndarray) -> float:
    """Fan et al. 2017, "Structure-measure: a new way to evaluate foreground maps"."""
    counts = quadrants.sum(0)
    agreement = np.stack([1 - levels, levels])
    if not counts.sum(1).all():
        return (counts * agreement).sum() / counts.sum()
    objects = regions = 0.0
    for values, own in zip(agreement, counts, strict=True):
        mean, variance = _moments(values, own)
        objects += own.sum() * 2 * mean / (mean**2 + 1 + np.sqrt(variance))
    truths = np.array([0.0, 1.0])
    for quadrant in quadrants:
        if pixels := quadrant.sum():
            x, x_variance = _moments(levels, quadrant.sum(0))
            y, y_variance = _moments(truths, quadrant.sum(1))
            covariance = (truths - y) @ quadrant @ (levels - x) / max(pixels - 1, 1)
            spread = (x**2 + y**2) * (x_variance + y_variance)
            regions += pixels * (4 * x * y * covariance / spread if spread else 1)
    return max(0, (ALPHA * objects + (1 - ALPHA) * regions) / counts.sum())


def _e_measure(
    true: np.ndarray, false: np.ndarray, positives: float, negatives: float
) -> np.ndarray:
    """Fan et al. 2018, "Enhanced-alignment measure for binary foreground map evaluation"."""
    pixels = positives + negatives
    if not positives or not negatives:
        return (true + negatives - false) / max(pixels - 1, 1)
    total = np.zeros(len(true))
    cases = (1, 1, true), (1, 0, false), (0, 1, positives - true), (0, 0, negatives - false)
    for predicted, truth, count in cases:
        a, b = predicted - (true + false) / pixels, truth - positives / pixels
        total += count * (2 * a * b / (a**2 + b**2 + EPS) + 1) ** 2 / 4
    return total / (pixels - 1)
