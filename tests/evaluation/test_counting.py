import pytest
from scipy.stats import linregress

from sam_peft.evaluation import CountMetric
from tests.drawn_results import FRUIT, box, record_of, result_of, score


def row(count, label=0):
    return [box(6 * x, 10 * label, 5, 5, label) for x in range(count)]


def test_error_and_fit():
    true, found = [2, 5, 9, 14, 0], [3, 5, 6, 15, 0]
    pairs = [(record_of(row(a)), result_of(row(b))) for a, b in zip(true, found, strict=True)]
    line = linregress(true, found)
    expected = {
        "error": 5 / 30,
        "bias": -1 / 30,
        "MAE": 1,
        "RMSE": (11 / 5) ** 0.5,
        "R2": line.rvalue**2,
        "adjusted_R2": 1 - (1 - line.rvalue**2) * 4 / 3,
        "identity_R2": 1 - 11 / 126,  # the true counts lie 4, 1, 3, 8 and 6 from their mean
        "slope": line.slope,
        "intercept": line.intercept,
        "true": 30,
        "found": 29,
    }
    assert score(CountMetric(), pairs) == pytest.approx(
        {f"count/{k}": v for k, v in expected.items()}
    )


def test_classes_are_counted_apart():
    pair = record_of(row(4) + row(2, 1)), result_of(row(3) + row(3, 1), FRUIT)
    figures = score(CountMetric(), [pair])
    assert [figures[f"count/error{name}"] for name in ("", "/ripe", "/unripe")] == [0, 0.25, 0.5]
    assert figures["count/class_error"] == pytest.approx(2 / 6) and "count/R2" not in figures


def test_only_unmatched_finds_in_an_ignore_region_are_dropped():
    pair = record_of(row(2), [box(0, 0, 24, 9)]), result_of(row(5))
    assert score(CountMetric(), [pair])["count/found"] == 3
