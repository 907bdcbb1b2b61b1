import numpy as np
import pytest
from skimage.draw import ellipse
from skimage.measure import regionprops

from sam_peft.errors import UserError
from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Instance, Legend
from tests.drawn_results import FRUIT, SHAPE, box, result_of


def test_traits_worked_out_by_hand():
    result = result_of([box(10, 10, 10, 4, 1, 0.5), box(44, 50, 2, 4), box(159, 9, 1, 1)], FRUIT)
    first, _, speck = result.to_table()
    assert first == pytest.approx(
        {
            "id": 1,
            "class": "unripe",
            "score": 0.5,
            "area": 40,
            "length": 10,
            "width": 4,
            "centroid_x": 15,
            "centroid_y": 12,
            "nearest_neighbour": 50,
            "touches_border": False,
            "unit": "px",
        }
    )
    assert (speck["length"], speck["width"], speck["touches_border"]) == (1, 1, True)
    real = result.to_table(0.5, "cm")[0]
    keys = "area", "length", "centroid_x", "nearest_neighbour", "score", "unit"
    assert [real[key] for key in keys] == [10, 5, 7.5, 25, 0.5, "cm"]


@pytest.mark.parametrize("angle", [0, 0.4, 0.8, 2])
def test_a_turned_ellipse_keeps_its_axes(angle):
    pixels = np.zeros(SHAPE, np.uint8)
    pixels[ellipse(60.3, 70.6, 15, 40, rotation=angle)] = 1
    [row] = result_of([Instance(Mask.from_array(pixels))]).to_table(1.0)
    assert (row["length"], row["width"]) == pytest.approx((80, 30), abs=1.2)
    centre = np.add(regionprops(pixels)[0].centroid, 0.5)
    assert [row["centroid_y"], row["centroid_x"]] == pytest.approx(centre)
    assert row["nearest_neighbour"] is None


@pytest.mark.parametrize("angle", np.linspace(0, 3, 7))
def test_a_pointed_leaf_is_measured_from_tip_to_tip(angle):
    y, x = np.indices(SHAPE) - np.array([60, 80])[:, None, None]
    along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    leaf = abs(along) / 40 + abs(across) / 25 < 1
    [row] = result_of([Instance(Mask.from_array(leaf))]).to_table()
    assert (row["length"], row["width"]) == pytest.approx((80, 50), abs=2.5)


@pytest.mark.parametrize("angle", np.linspace(0, 1.5, 6))
def test_a_square_is_not_measured_along_its_diagonal(angle):
    y, x = np.indices(SHAPE) - np.array([60.2, 80.3])[:, None, None]
    along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    square = np.maximum(abs(along), abs(across)) < 20
    [row] = result_of([Instance(Mask.from_array(square))]).to_table()
    assert (row["length"], row["width"]) == pytest.approx((40, 40), abs=1.5)


def test_regions_give_areas_and_shares():
    result = result_of([box(0, 0, 40, 120, 1)], Legend("regions", ("land", "water")))
    assert result.to_table(2, "m") == [
        {"class": "land", "area": 0, "share": 0, "unit": "m"},
        {"class": "water", "area": 19200, "share": 0.25, "unit": "m"},
    ]


@pytest.mark.parametrize("size", [0, -1, float("nan"), float("inf")])
def test_an_impossible_pixel_size_is_refused(size):
    with pytest.raises(UserError, match="pixel size"):
        result_of([]).to_table(size)
