import cv2
import numpy as np
import py_sod_metrics as sod
import pytest

from sam_peft.evaluation import ForegroundMetric
from sam_peft.formats.records import Legend
from sam_peft.inference.result import Result
from tests.drawn_results import PODS, SHAPE, box, record_of, result_of, score

BOXES = [box(10, 20, 50, 30), box(90, 60, 25, 45), box(40, 40, 30, 30)]
TRUTHS = {"objects": BOXES, "empty": [], "full": [box(0, 0, 160, 120)]}


def probability(kind, truth, rng):
    noisy = cv2.GaussianBlur(truth * 200.0, (0, 0), 3) + rng.normal(20, 30, SHAPE)
    return {
        "noisy": noisy.clip(0, 255),
        "faint": noisy.clip(30, 90),
        "small": cv2.resize(noisy, (40, 30)).clip(0, 255),
        "exact": truth * 255,
        "inverted": 255 - truth * 255,
        "blank": truth * 0,
    }[kind].astype(np.uint8)


@pytest.mark.filterwarnings("ignore:This class will be removed")
@pytest.mark.parametrize("kind", ["noisy", "faint", "small", "exact", "inverted", "blank"])
@pytest.mark.parametrize("second", TRUTHS)
def test_agrees_with_pysodmetrics(kind, second):
    rng = np.random.default_rng(0)
    oracles, pairs = [sod.Smeasure(), sod.Fmeasure(), sod.Emeasure(), sod.MAE()], []
    for instances in (BOXES[:2], TRUTHS[second]):
        truth = result_of(instances).foreground
        predicted = probability(kind, truth // 255, rng)
        pairs.append((record_of(instances), Result(PODS, SHAPE, [], predicted)))
        for oracle in oracles:
            oracle.step(cv2.resize(predicted, SHAPE[::-1]), truth)
    theirs = {key: value for oracle in oracles for key, value in oracle.get_results().items()}
    expected = {"S": theirs["sm"], "MAE": theirs["mae"]}
    for name, values in (("F", theirs["fm"]), ("E", theirs["em"])):
        expected[f"mean_{name}"] = values["curve"].mean()
        expected[f"max_{name}"] = values["curve"].max()
        expected[f"adaptive_{name}"] = values["adp"]
    ours = score(ForegroundMetric(), pairs)
    assert {key: ours[f"foreground/{key}"] for key in expected} == pytest.approx(expected, abs=1e-7)


def test_ignored_pixels_count_for_nothing():
    truth, extra = box(0, 0, 20, 10), box(100, 100, 20, 10)
    result = result_of([truth, extra])
    assert score(ForegroundMetric(), [(record_of([truth]), result)])["foreground/IoU"] == 0.5
    figures = score(ForegroundMetric(), [(record_of([truth], [extra]), result)])
    assert [figures[f"foreground/{key}"] for key in ("IoU", "S", "MAE")] == pytest.approx([1, 1, 0])


def test_counts_stay_exact_past_sixteen_megapixels():
    shape = (4501, 4501)
    truth, found = box(0, 0, 3, 3, shape=shape), box(0, 0, 3, 4, shape=shape)
    pair = record_of([truth], shape=shape), result_of([found], shape=shape)
    mae = score(ForegroundMetric(), [pair])["foreground/MAE"]
    assert mae == pytest.approx(3 / 4501**2, rel=1e-12, abs=0)


def test_land_cover_has_no_foreground():
    legend = Legend("regions", ("land",), (0,), None)
    assert score(ForegroundMetric(), [(record_of(BOXES), result_of(BOXES, legend))]) == {}
