import numpy as np
import pytest

from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Instance
from sam_peft.models.heads.consensus import Sighting, join_sightings


def sighting(box, window=(0, 0, 100, 100), score=0.6, label=0, cut=False):
    left, top, right, bottom = box
    mask = Mask(np.ones((bottom - top, right - left), bool), left, top, (500, 500))
    return Sighting(Instance(mask, label, score), window, cut)


def boxes(objects):
    assert all(one.mask.crop.all() for one in objects)
    return [one.mask.box for one in objects]


@pytest.mark.parametrize(
    "label, joined", [(0, [(10, 40, 200, 50)]), (1, [(10, 40, 150, 50), (120, 40, 200, 50)])]
)
def test_pieces_join_only_where_their_pixels_and_classes_agree(label, joined):
    pieces = [
        sighting((10, 40, 100, 50), cut=True),
        sighting((50, 40, 150, 50), (50, 0, 150, 100), cut=True),
        sighting((120, 40, 200, 50), (120, 0, 220, 100), label=label, cut=True),
    ]
    crossing = sighting((70, 0, 80, 100), (30, 0, 130, 100), 0.5, cut=True)
    assert boxes(join_sightings([crossing, *pieces], 0)) == [*joined, (70, 0, 80, 100)]


def test_a_leak_is_outvoted_but_not_by_windows_that_did_not_see_it():
    agreeing = [sighting((10, 40, 100, 50), cut=True) for _ in range(2)]
    leaking = sighting((50, 40, 140, 53), (50, 0, 150, 100), 0.9, cut=True)
    (found,) = join_sightings([*agreeing, leaking], 0)
    expected = np.zeros((500, 500), bool)
    expected[40:50, 10:100] = expected[40:53, 100:140] = True
    assert np.array_equal(found.mask, expected)
    assert found.score == pytest.approx(0.9)


def test_prompts_that_agree_outrank_a_part_that_scores_more_than_any_of_them():
    whole = [sighting((10, 10, 50, 50 + extra), score=0.6) for extra in range(4)]
    part = sighting((10, 10, 30, 50), score=0.7)
    found = join_sightings([part, *whole], 0.5)
    assert boxes(found) == [(10, 10, 50, 52), (10, 10, 30, 50)]
    assert [one.score for one in found] == pytest.approx([1 - 0.4 / 2, 0.7])
    assert join_sightings([*whole, part], 0) == [one.found for one in (part, *whole)]


def test_a_doubtful_mask_neither_joins_two_whole_objects_nor_trims_a_sure_one():
    left = sighting((20, 40, 84, 56), (0, 0, 96, 96), 0.9)
    right = sighting((100, 40, 164, 56), (90, 0, 186, 96), 0.9)
    both = sighting((20, 40, 164, 56), (0, 0, 224, 224), 0.3)
    assert join_sightings([left, right, both], 0.15) == [left.found, right.found, both.found]
    short = sighting((20, 40, 72, 56), (0, 0, 96, 96), 0.3)
    assert boxes(join_sightings([short, short, left], 0.15)) == [(20, 40, 84, 56)]


@pytest.mark.parametrize("cut, count", [(False, 2), (True, 1)])
def test_whole_masks_must_agree_more_closely_than_cut_ones(cut, count):
    pair = [sighting((10, 10, 50, 50), cut=cut), sighting((10, 10, 50, 38))]
    assert len(join_sightings(pair, 0.15)) == count


def test_a_chain_of_pieces_gains_only_as_much_as_they_overlap():
    chain = [
        sighting((x, 40, x + 60, 50), (x, 0, x + 60, 60), 0.3, cut=True) for x in range(0, 400, 40)
    ]
    (found,) = join_sightings(chain, 1)
    assert (found.mask.box, found.score) == ((0, 40, 420, 50), pytest.approx(1 - 0.7 / 2))


def test_no_sightings_give_no_objects():
    assert join_sightings([], 0.15) == []
