"""Tiles, windows, stitching and scales, with exact stand-ins for the two networks."""

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage

from sam_peft.datasets.scale import WorkingScale
from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Legend
from sam_peft.inference.finder import Finder, ObjectStage
from sam_peft.inference.tiling import Tiling
from sam_peft.models.heads.prompts import PeakPrompts
from sam_peft.models.heads.suppression import MaskSuppression


def encode(tiles):
    """Red and blue objects; like a network, it is blind to those under two cells wide."""
    classes = (F.avg_pool2d(tiles[:, [0, 2]].float(), 4) - 140) / 10
    bright = classes.amax(1, keepdim=True)
    depth = np.stack([ndimage.distance_transform_edt(np.pad(one[0] > 0, 1)) for one in bright])
    centres = 4 * torch.from_numpy(depth[:, None, 1:-1, 1:-1]).float().sqrt().sub(1.4).tanh()
    return torch.cat([classes, centres], 1), F.avg_pool2d(bright, 4), bright


def decode(embedding, detail, points):
    """The connected part under each point."""
    logits = detail[:, 0].clone()
    for own, (x, y) in zip(logits, (points // 4).long(), strict=True):
        parts = torch.from_numpy(ndimage.label(own > 0)[0])
        own[(parts > 0) & (parts != parts[y, x])] = -9
    return logits, torch.full((len(points),), 3.0)


def finder_of(stage, trained, encode=encode):
    return Finder(Legend("objects", ("red", "blue")), trained, Tiling(), encode, stage)


def model(image, seen=None, largest=30, speck_share=0, spread=0, scale=None, consensus=0.15):
    """`seen` collects the tiles that are encoded."""

    def watched(tiles):
        if seen is not None:
            seen.extend(tiles)
        return encode(tiles)

    stage = ObjectStage(decode, PeakPrompts(), MaskSuppression(), (6, 14), 0.5, (0.6, 1.35), 0.8)
    stage.speck_share, stage.consensus = speck_share, consensus
    trained = WorkingScale(size=28, smallest=25, largest=largest, frame=500, spread=spread)
    return finder_of(stage, trained, watched).segment(image, scale)


def scene(shape, discs):
    """An RGB image of red discs, and each disc's mask."""
    image = np.random.default_rng(0).integers(30, 70, (*shape, 3), dtype=np.uint8)
    masks = [Mask.from_array(cv2.circle(np.zeros(shape), (x, y), r, 1, -1)) for x, y, r in discs]
    for mask in masks:
        image[mask.slices][mask.crop] = 230, 200, 60
    return image, masks


def assert_found_whole_and_once(result, masks):
    assert result.count == len(masks)
    for mask in masks:
        assert max(mask.overlap(m) / max(mask.area, m.area) for m in result.masks) > 0.75


def test_many_objects_across_tiles_come_out_once():
    discs = [(30 + 53 * x, 30 + 53 * y, 15) for x in range(24) for y in range(22)]
    image, masks = scene((1190, 1290), discs)
    assert_found_whole_and_once(model(image), masks)


@pytest.mark.parametrize("radius", [45, 90, 170])
def test_a_large_object_among_typical_ones_comes_out_whole(radius):
    small = [(40 + 70 * x, y, 15) for x in range(8) for y in (35, 475)]
    image, masks = scene((510, 600), [(290, 255, radius), *small])
    assert_found_whole_and_once(model(image), masks)


def test_a_thin_object_far_longer_than_a_tile_comes_out_whole():
    image, masks = scene((400, 900), [(40 + 70 * x, 360, 15) for x in range(5)])
    wave = np.array([(x, 160 + 110 * np.sin(x / 90)) for x in range(20, 880)], np.int32)
    masks.append(Mask.from_array(cv2.polylines(np.zeros((400, 900)), [wave], False, 1, 18)))
    image[np.asarray(masks[-1])] = 230, 200, 60
    assert_found_whole_and_once(model(image), masks)


def test_small_objects_survive_a_second_look_at_large_ones():
    image, masks = scene((600, 700), [(170, 170, 150), (520, 400, 150), (100, 500, 15)])
    assert_found_whole_and_once(model(image), masks)


def test_a_much_shrunken_image_is_recognised_by_its_frame():
    image, _ = scene((500, 500), [(60 + 90 * x, 250, 16) for x in range(5)])
    result = model(cv2.resize(image, (100, 100), interpolation=cv2.INTER_AREA))
    assert result.count == 5
    assert result.suggested_scale == pytest.approx(5, rel=0.15)


def test_objects_that_the_first_look_misses_at_half_the_resolution_are_found():
    image, _ = scene((250, 250), [(30 + 44 * x, 126, 4) for x in range(5)])
    stage = ObjectStage(decode, PeakPrompts(), MaskSuppression(), (6, 14), 0.5, (0.6, 1.35))
    finder = finder_of(stage, WorkingScale(size=14, smallest=13, largest=15, frame=500))
    assert [finder.segment(image, scale).count for scale in (1, None)] == [0, 5]


def test_a_speck_counts_only_where_such_small_objects_were_labelled():
    image, masks = scene((400, 500), [(250, 330, 9)] + [(60 + 90 * x, 99, 20) for x in range(5)])
    assert_found_whole_and_once(model(image, speck_share=0.1), masks)
    assert_found_whole_and_once(model(image, speck_share=0.9), masks[1:])


def test_each_object_gets_the_class_under_its_mask():
    image, _ = scene((300, 500), [(60, 60, 15), (200, 250, 15), (420, 100, 15)])
    image[:, 150:300] = image[:, 150:300, ::-1]
    found = sorted(model(image).instances, key=lambda instance: instance.mask.x)
    assert [instance.label for instance in found] == [0, 1, 0]


def test_a_small_cut_full_of_typical_objects_gets_one_look():
    image, masks = scene(
        (220, 220), [(30 + 53 * (i % 4), 30 + 53 * (i // 4), 15) for i in range(16)]
    )
    seen = []
    assert_found_whole_and_once(model(image, seen), masks)
    assert len(seen) == 1


@pytest.mark.parametrize("largest, tiles", [(30, 9), (90, 4)])
def test_the_first_look_is_coarser_where_the_training_images_vary(largest, tiles):
    image, masks = scene((540, 540), [(60 + 100 * x, 250, 20) for x in range(5)])
    seen = []
    assert_found_whole_and_once(model(image, seen, largest), masks)
    assert len(seen) == tiles


@pytest.mark.parametrize("spread, count, again", [(0, 2, True), (1, 2, False), (1, 9, True)])
def test_a_few_large_objects_get_no_second_look_where_sizes_vary_anyway(spread, count, again):
    discs = [(80 + 130 * (i % 3), 80 + 130 * (i // 3), 28) for i in range(count)]
    (image, masks), seen = scene((432, 432), discs), []
    result = model(image, seen, spread=spread)
    assert_found_whole_and_once(result, masks)
    assert (len(seen) > 4) == (result.suggested_scale is not None) == again


@pytest.mark.parametrize("side, scale, tiles", [(250, None, 13), (250, 2, 9), (100, None, 10)])
def test_a_shrunken_image_keeps_its_small_objects_where_sizes_vary(side, scale, tiles):
    discs = [(80 + 110 * i, y, radius) for i in range(4) for y, radius in ((120, 10), (350, 20))]
    small = cv2.resize(scene((500, 500), discs)[0], (side, side), interpolation=cv2.INTER_AREA)
    seen = []
    assert model(small, seen, spread=3, scale=scale).count == len(discs)
    assert len(seen) <= tiles


def test_a_glance_that_shows_typical_objects_is_not_repeated():
    (image, masks), seen = scene((540, 540), [(60 + 100 * x, 250, 19) for x in range(5)]), []
    assert_found_whole_and_once(model(image, seen, largest=200, spread=1), masks)
    assert len(seen) == 4


def test_an_object_gains_score_from_each_peak_that_finds_it():
    image, _ = scene((224, 224), [(40, 40, 14), (120, 150, 14), (144, 150, 14)])
    plain, voted = (
        sorted(model(image, spread=3, scale=1, consensus=power).instances, key=lambda x: x.mask.x)
        for power in (0, 1)
    )
    assert voted[0].score == plain[0].score
    assert 1 - voted[1].score == pytest.approx((1 - plain[1].score) / 2, rel=0.05)


def test_a_faint_second_sight_of_a_small_object_does_not_oust_the_first():
    large = [(110 + 200 * x, 110 + 200 * y, 64) for x in range(4) for y in range(3)]
    image, masks = scene((864, 864), large + [(100 + 151 * n, 720 + 3 * n, 24) for n in range(5)])
    stage = ObjectStage(decode, PeakPrompts(), MaskSuppression(), (6, 14), 0.6, (0.85, 1.3))
    finder = finder_of(stage, WorkingScale(size=28, smallest=25, largest=30, frame=500))
    assert finder.segment(image).count == len(masks)


def test_an_image_with_no_find_is_more_doubtful_than_one_with_sure_finds():
    empty, full = (model(scene((300, 300), discs)[0]) for discs in ([], [(99, 99, 15)]))
    assert (empty.count, full.count) == (0, 1)
    assert empty.doubt > full.doubt
