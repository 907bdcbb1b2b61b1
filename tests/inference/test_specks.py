from pathlib import Path

import numpy as np
import pytest

from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Instance, Record
from sam_peft.inference.specks import doubt_specks, least_share

SHAPE = 500, 500


def square(side, label=0, score=0.8, x=5):
    return Instance(Mask(np.ones((side, side), bool), x, 5, SHAPE), label, score)


def labelled(*instances):
    return Record(Path("a.png"), "a.png", SHAPE, list(instances))


def test_the_least_share_is_relative_to_the_class_in_its_own_image():
    near = labelled(*[square(40)] * 15, square(30), square(4, label=1))
    far = labelled(*[square(10)] * 15, square(1, x=0))  # the border has cut the last
    assert least_share([near, far, labelled()]) == pytest.approx(9 / 16)


def test_a_few_labels_set_no_limit():
    assert least_share([labelled(*[square(40)] * 29)]) == 0


def test_only_a_whole_find_below_the_limit_loses_score():
    usual = [square(20)] * 5
    others = [square(10), square(2, x=0), square(2, label=1)]
    found = doubt_specks([square(5, score=0.9), *usual, *others], usual, 0.25)
    assert [one.score for one in found] == pytest.approx([0.8] * 8 + [0.45])
    assert found[-1].mask.area == 25


def test_an_empty_image_and_no_limit_change_nothing():
    assert doubt_specks([], [], 0.25) == []
    assert doubt_specks([square(1)], [square(99)] * 9, 0)[0].score == 0.8


def test_one_huge_find_does_not_make_a_speck_of_its_neighbour():
    found = [square(200), square(20)]
    assert [one.score for one in doubt_specks(found, found, 0.25)] == [0.8, 0.8]
