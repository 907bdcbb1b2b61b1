import pytest

from sam_peft.engine.training import headline
from sam_peft.formats.labelme import write_labelme
from sam_peft.prediction.evaluation import evaluate
from tests.drawn_results import FRUIT, Threshold, photograph, record_of, row


def labelled(path, shown, true):
    write_labelme(path.with_suffix(".json"), FRUIT, record_of(true, path=photograph(path, shown)))


def test_copies_of_training_images_are_not_scored(tmp_path, caplog):
    data = tmp_path / "data"
    for name in "train/a.png", "test/b.png":
        labelled(data / name, row(5), row(5))
    assert evaluate(Threshold(), data, tmp_path / "out")["count/error"] == 0
    assert "too high" in caplog.text
    labelled(data / "test/c.png", row(1), row(5))
    assert evaluate(Threshold(), data, tmp_path / "out")["count/error"] == pytest.approx(0.8)
    assert "b.png" in caplog.text


def test_the_headline_shows_a_right_total_of_the_wrong_class(tmp_path):
    labelled(tmp_path / "data/a.png", row(4, label=1), row(4))
    metrics = evaluate(Threshold(), tmp_path / "data", tmp_path / "out")
    assert "count/error 0.000, count/class_error 2.000" in headline(metrics)
    assert "200.0%" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
