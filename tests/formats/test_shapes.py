import numpy as np
import pytest
from pycocotools import mask as coco_mask
from scipy import ndimage

from sam_peft.errors import UserError
from sam_peft.formats import shapes
from sam_peft.formats.decoding import turn_upright
from sam_peft.formats.mask import Mask
from sam_peft.formats.outlines import outlines


def test_polygons_equal_pycocotools_also_past_the_border():
    rng = np.random.default_rng(0)
    for _ in range(200):
        points = rng.uniform(-15, 60, (rng.integers(3, 9), 2))
        expected = coco_mask.decode(coco_mask.frPyObjects([points.ravel().tolist()], 37, 45)[0])
        mask = shapes.polygon(points, (37, 45))
        assert np.array_equal(mask, expected)
        assert mask.box == Mask.from_array(expected).box


@pytest.mark.parametrize("density", [0, 0.02, 0.5, 0.98, 1])
def test_run_lengths_equal_pycocotools_both_ways(density):
    pixels = np.random.default_rng(1).random((33, 21)) < density
    counts = coco_mask.encode(np.asfortranarray(pixels, np.uint8))["counts"].decode()
    assert np.array_equal(shapes.from_rle(counts, pixels.shape), pixels)
    assert Mask.from_array(pixels).to_rle()["counts"] == counts


def test_an_object_in_a_huge_image_costs_its_box():
    mask = shapes.rectangle(19_990, 19_000, 20_000, 19_005, (20_000, 20_000))
    again = shapes.from_rle(mask.to_rle()["counts"], mask.shape)
    assert (again.box, again.crop.shape) == ((19_990, 19_000, 20_000, 19_005), (5, 10))


@pytest.mark.parametrize("counts", ["", "0~", "5P", [5, 5], [50, -10, 60], [2**62] * 4 + [100]])
def test_damaged_run_lengths_are_refused(counts):
    with pytest.raises(UserError):
        shapes.from_rle(counts, (10, 10))


@pytest.mark.parametrize("x", [1e9, -1e300, np.nan, np.inf])
def test_points_that_would_crash_pycocotools_are_refused(x):
    with pytest.raises(UserError, match="point"):
        shapes.polygon([0, 0, x, 5, 5, 9], (10, 10))


def test_ellipse_turns_clockwise():
    mask = np.asarray(shapes.ellipse((50, 50), (30, 8), np.pi / 4, (100, 100)))
    assert mask.sum() == pytest.approx(np.pi * 30 * 8, rel=0.02)
    assert mask[68, 68] and not mask[32, 68]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_masks_turn_as_images_do(orientation):
    pixels = np.zeros((9, 14), bool)
    pixels[1:4, 2:7] = np.tri(3, 5)
    turned = shapes.turned(Mask.from_array(pixels), orientation)
    assert np.array_equal(turned, turn_upright(pixels, orientation))


@pytest.mark.parametrize("blur", [0, 1, 3])
def test_outlines_fill_exactly_their_mask_with_holes_and_islands(blur):
    rng = np.random.default_rng(blur)
    for _ in range(10):
        field = ndimage.gaussian_filter(rng.random((50, 70)), blur)
        pixels = field > np.quantile(field, rng.uniform(0.1, 0.7))
        polygons = outlines(Mask.from_array(pixels))
        rles = coco_mask.frPyObjects([polygon.ravel().tolist() for polygon in polygons], 50, 70)
        assert np.array_equal(coco_mask.decode(rles).sum(axis=2), pixels)
        assert len(polygons) == ndimage.label(pixels, np.ones((3, 3)))[1]


def test_outlines_have_few_corners():
    (polygon,) = outlines(shapes.ellipse((40, 40), (25, 15), 0.3, (80, 80)))
    assert len(polygon) < 50


def test_a_polygon_inside_another_is_a_hole_and_an_overlapping_one_is_not():
    def square(start, side):
        return np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * side + start

    rim, hole, island, overlapping = square(0, 20), square(4, 10), square(6, 2), square(18, 4)
    mask = shapes.nested([island, rim, hole, overlapping, rim], (30, 30))
    assert mask.area == 400 - 100 + 4 + 12
