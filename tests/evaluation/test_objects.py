import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from sam_peft.errors import UserError
from sam_peft.evaluation import ObjectMetric
from sam_peft.formats.records import Legend
from tests.drawn_results import FRUIT, box, record_of, result_of, score


def crowded_pair(rng):
    truths, found = [], []
    for _ in range(rng.integers(0, 40)):
        place = np.array([*rng.integers(3, 95, 2), *rng.integers(8, 18, 2)])
        label = int(rng.integers(2))
        truths.append(box(*place.tolist(), label))
        for _ in range(rng.integers(3)):
            guess = label if rng.random() < 0.85 else 1 - label
            moved = (place + rng.integers(-2, 3, 4)).tolist()
            found.append(box(*moved, guess, round(rng.random(), 2)))
    return record_of(truths, [box(0, 0, 45, 60)]), result_of(found, FRUIT)


def as_coco(annotations, images):
    coco = COCO()
    coco.dataset = {
        "images": [{"id": index, "height": 120, "width": 160} for index in range(images)],
        "categories": [{"id": 0}, {"id": 1}],
        "annotations": [
            {
                "id": number,
                "image_id": image,
                "category_id": each.label,
                "score": each.score,
                "iscrowd": crowd,
                "area": each.mask.area,
                "segmentation": coco_mask.encode(np.asfortranarray(each.mask, np.uint8)),
            }
            for number, (image, each, crowd) in enumerate(annotations, 1)
        ],
    }
    coco.createIndex()
    return coco


@pytest.mark.parametrize("seed", range(4))
def test_agrees_with_pycocotools(seed):
    rng = np.random.default_rng(seed)
    pairs = [crowded_pair(rng) for _ in range(6)]
    truths = [(i, each, 0) for i, (record, _) in enumerate(pairs) for each in record.instances]
    crowds = [(i, box(0, 0, 45, 60, label), 1) for i in range(6) for label in (0, 1)]
    found = [(i, each, 0) for i, (_, result) in enumerate(pairs) for each in result.instances]
    oracle = COCOeval(as_coco(truths + crowds, 6), as_coco(found, 6), "segm")
    oracle.params.maxDets = [1000]
    oracle.evaluate()
    oracle.accumulate()
    precision, recall = oracle.eval["precision"][..., 0, 0], oracle.eval["recall"][..., 0, 0]
    expected = {
        "AP": precision.mean(),
        "AP50": precision[0].mean(),
        "AP75": precision[5].mean(),
        "AP/ripe": precision[..., 0].mean(),
        "AP50/unripe": precision[0, :, 1].mean(),
        "recall/ripe": recall[0, 0],
    }
    ours = score(ObjectMetric(), pairs)
    assert {key: ours[f"objects/{key}"] for key in expected} == pytest.approx(expected)


def test_500_perfect_detections_score_one():
    boxes = [box(6 * x, 6 * y, 5, 5) for x in range(25) for y in range(20)]
    figures = score(ObjectMetric(), [(record_of(boxes), result_of(boxes))])
    assert len(figures) == 7 and set(figures.values()) == {1}


def test_figures_worked_out_by_hand():
    truths = [box(0, 0, 10, 10), box(20, 0, 10, 10), box(40, 0, 10, 10), box(60, 0, 10, 10)]
    found = [box(0, 0, 10, 8), box(20, 0, 10, 6), box(40, 0, 10, 4)]
    figures = score(ObjectMetric(), [(record_of(truths), result_of(found))])
    ours = [figures[f"objects/{key}"] for key in ("precision", "recall", "F1", "matched_IoU")]
    assert ours == pytest.approx([2 / 3, 2 / 4, 4 / 7, 0.7])


def test_finding_nothing_scores_zero():
    figures = score(ObjectMetric(), [(record_of([box(0, 0, 5, 5)]), result_of([]))])
    assert len(figures) == 6 and set(figures.values()) == {0}
    assert "objects/matched_IoU" not in figures


def test_regions_and_empty_images_give_no_figures():
    lungs, lung = Legend("regions", ("lung",)), [box(0, 0, 5, 5)]
    assert score(ObjectMetric(), [(record_of(lung), result_of(lung, lungs))]) == {}
    assert score(ObjectMetric(), [(record_of([]), result_of([]))]) == {}


def test_labels_that_do_not_fit_the_result_are_refused():
    for record in (record_of([], shape=(60, 80)), record_of([box(0, 0, 5, 5, label=1)])):
        with pytest.raises(UserError, match=r"photo\.png"):
            score(ObjectMetric(), [(record, result_of([]))])
