from pathlib import Path

import numpy as np
import pytest

from sam_peft.datasets.episodes import ONE_WAY
from sam_peft.evaluation import EpisodeMetric
from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Instance, Record
from sam_peft.inference.result import Result


def episode(name, truth, found, ignored=(0, 0, 0, 0), zoom=1):
    truth, found, ignored = (
        Mask.from_array(np.reshape(cells, (2, 2)).repeat(zoom, 0).repeat(zoom, 1))
        for cells in (truth, found, ignored)
    )
    record = Record(Path(name), name, truth.shape, [Instance(truth)], [ignored])
    result = Result(ONE_WAY, truth.shape, [Instance(found)], np.zeros(truth.shape, np.uint8))
    return {"episode_class": name, "record": record, "result": result}


def test_pixels_are_summed_within_a_class_at_one_size():
    metric = EpisodeMetric(size=8)
    samples = [
        episode("a", [1, 1, 1, 0], [1, 1, 1, 0]),
        episode("a", [1, 0, 0, 0], [0, 1, 0, 0], zoom=50),
        episode("b", [1, 1, 0, 0], [1, 0, 0, 1], ignored=[0, 0, 0, 1]),
    ]
    metric.process(None, samples)
    figures = metric.evaluate(3)
    assert figures["episodes/mIoU"] == pytest.approx((3 / 5 + 1 / 2) / 2)
    assert figures["episodes/FB-IoU"] == pytest.approx((4 / 7 + 4 / 7) / 2)
