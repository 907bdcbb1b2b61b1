import numpy as np
import pytest
from mmengine.evaluator import Evaluator
from mmengine.structures import BaseDataElement

from sam_peft.evaluation import RegionMetric
from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Instance, Legend
from sam_peft.registry import METRICS
from tests.drawn_results import SHAPE, box, record_of, result_of, score


def regions(pixels):
    return [Instance(Mask.from_array(pixels == label + 1), label) for label in range(2)]


@pytest.mark.parametrize("background", [0, None])
def test_iou_is_summed_over_images_and_skips_ignored_pixels(background):
    legend = Legend("regions", ("land", "water", "absent"), (1, 2, 3), background)
    truth, found = np.random.default_rng(0).integers(0, 3, (2, 2, *SHAPE))
    found[0, :, :100], truth[1, 60:] = truth[0, :, :100], 1
    pairs = [
        (record_of(regions(a), [box(0, 0, 160, 30)]), result_of(regions(b), legend))
        for a, b in zip(truth, found, strict=True)
    ]
    scored = (np.arange(120) >= 30)[:, None] & ((truth > 0) | (background is not None))
    a, b = truth[scored], found[scored]
    ious = [((a == k) & (b == k)).sum() / ((a == k) | (b == k)).sum() for k in (1, 2)]
    figures = score(RegionMetric(), pairs)
    assert [figures["regions/IoU/land"], figures["regions/IoU/water"]] == pytest.approx(ious)
    assert figures["regions/Dice/land"] == pytest.approx(2 * ious[0] / (1 + ious[0]))
    assert figures["regions/mIoU"] == pytest.approx(np.mean(ious))
    assert figures["regions/accuracy"] == pytest.approx((a == b).mean())
    assert "regions/IoU/absent" not in figures


@pytest.mark.parametrize(
    ("task", "groups"),
    [("objects", {"foreground", "objects", "count"}), ("regions", {"foreground", "regions"})],
)
def test_one_evaluator_serves_both_tasks(task, groups):
    names = "ForegroundMetric", "RegionMetric", "ObjectMetric", "CountMetric"
    evaluator = Evaluator([METRICS.get(name)() for name in names])
    found = [box(0, 0, 9, 9)]
    result = result_of(found, Legend(task, ("thing",)))
    evaluator.process([BaseDataElement(record=record_of(found), result=result)])
    assert {key.split("/")[0] for key in evaluator.evaluate(1)} == groups
