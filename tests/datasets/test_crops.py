from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import sam_peft.plugin  # noqa: F401
from sam_peft.datasets.few_shot import DrawSampler, FewShotDataset, choose_shots
from sam_peft.datasets.scale import WorkingScale, measure_scale
from sam_peft.datasets.warping import warp_record
from sam_peft.errors import UserError
from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Instance, Legend, Record

OBJECTS, REGIONS = Legend("objects", ("a", "b")), Legend("regions", ("a",), (255,))


def record(*sides, shape=(1000, 1000), label=0):
    squares = [Instance(Mask(np.ones((s, s), bool), 0, 0, shape), label) for s in sides]
    return Record(Path(), f"{sides}", shape, squares)


@pytest.mark.parametrize(
    "steps, scale",
    [
        (["RandomCrop", "PasteObjects"], {}),
        (["RandomCrop"], {"object_size": 12}),
        (["RandomCrop"], {"side": 224}),
        (["Mosaic"], {}),
        (["ResizeWhole"], {"side": 512}),
    ],
)
def test_labels_stay_on_their_pixels(discs, steps, scale):
    pipeline = [{"type": step} for step in [*steps, "PackTargets"]]
    if steps == ["Mosaic"]:
        inner = [{"type": "RandomCrop", "sliver": 0.25}, {"type": "PasteObjects"}]
        pipeline[0] |= {"pipeline": inner, "probability": 1}
    dataset = FewShotDataset(str(discs), pipeline, scale=scale)
    shared = either = 0
    for key in islice(DrawSampler(dataset, seed=0), 20):
        packed = dataset[key]
        sample = packed["data_samples"]
        bright, labelled = (packed["inputs"][2] > 140) & sample.valid, sample.maps[0] > 0
        shared, either = shared + (bright & labelled).sum(), either + (bright | labelled).sum()
        for instance, (x, y) in zip(sample.record.instances, sample.points, strict=True):
            assert np.asarray(instance.mask)[int(y), int(x)]
        assert np.array_equal(dataset[key]["inputs"], packed["inputs"])
    assert shared / either > 0.92


@pytest.mark.parametrize("side, left, areas", [(20, 4, []), (20, 6, [120]), (100, 4, [400])])
def test_a_sliver_at_the_edge_of_a_crop_is_dropped(side, left, areas):
    shift = np.array([[1, 0, left - side], [0, 1, 0], [0, 0, 1]])
    crop = warp_record(record(side), shift, (224, 224), sliver=0.25)
    assert [one.mask.area for one in crop.instances] == areas


def test_the_working_scale():
    scale = measure_scale([record(50, 56, 300), record(56, 70)], OBJECTS, object_size=28)
    assert (scale.factor, scale.size, scale.side) == (0.5, 56, 0)
    assert measure_scale([record(4)], OBJECTS).factor == 2
    assert measure_scale([record(400)], REGIONS).side == 224
    assert measure_scale([record(400)], replace(REGIONS, background=None)).side == 0
    assert measure_scale([record(160)], REGIONS).zoom((10, 10)).tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    "height, width, frame, factor",
    [
        (56, 56, 2000, 0.5),  # compact and small in its frame: 28 px
        (80, 80, 1024, 0.5),  # the frame keeps 512 px
        (120, 120, 1024, 0.4),  # but the object has no more than 48
        (32, 32, 256, 1),  # and no pixels are made up for a frame's sake
        (20, 125, 2000, 0.9),  # 18 px wide
        (4, 900, 2000, 0.8),
    ],
)
def test_thin_and_large_objects_keep_more_detail(height, width, frame, factor):
    shape = frame, frame
    one = Instance(Mask(np.ones((height, width), bool), 0, 0, shape))
    records = [replace(record(), shape=shape, instances=[one])]
    assert measure_scale(records, OBJECTS, fine_size=48).factor == pytest.approx(factor)


@pytest.mark.parametrize("nearer", [1, 4])
def test_images_differ_in_size_only_beyond_chance(nearer):
    rng = np.random.default_rng(0)
    sides = np.exp(rng.normal(np.log(40), 0.4, (12, 9)))
    sides[0] *= nearer
    records = [record(*image.round().astype(int)) for image in sides]
    plain, wary = (measure_scale(records, OBJECTS, standard_errors=n) for n in (0, 3))
    assert wary.spread == pytest.approx(3 * 1.25 * 0.4, rel=0.15)
    assert max(plain.to_typical(one) for one in records) > 1.1
    assert wary.varies == (nearer > 1)
    assert wary.to_typical(records[0]) == pytest.approx(1 / nearer, rel=0.15)
    assert [wary.to_typical(one) for one in records[1:]] == [1] * 11
    assert wary.size_of([75**2] * 9, scale=0.5) == 2 * wary.size


@pytest.mark.parametrize("side, size", [(20, 20), (30, 40), (90, 40), (120, 120)])
def test_chance_explains_only_so_much_however_sizes_vary(side, size):
    assert WorkingScale(size=40, spread=9).size_of([side**2]) == size


def test_single_objects_show_no_spread():
    assert measure_scale([record(20), record(90)], OBJECTS, standard_errors=3).spread == 0


def test_shots_are_seeded_nested_and_cover_the_classes():
    records = [record(side) for side in range(1, 9)] + [record(), record(9, label=1)]

    def names(shots, seed):
        return {chosen.name for chosen in choose_shots(records, shots, seed)}

    assert len({frozenset(names(3, seed)) for seed in range(5)}) > 1
    for seed in range(5):
        assert "(9,)" in names(2, seed)
        assert names(2, seed) < names(4, seed) == names(4, seed)
    with pytest.raises(UserError, match="10 labelled"):
        names(11, 0)


@pytest.mark.parametrize(
    "side, objects, count", [(500, 3, 10), (1600, 60, 3), (1600, 20, 5), (1600, 3, 9), (6000, 3, 1)]
)
def test_more_large_images_are_examples_where_they_hold_few_objects(discs, side, objects, count):
    dataset = FewShotDataset(str(discs), [])
    dataset.records = [record(*[28] * objects, shape=(side, side)) for _ in range(12)]
    assert len(dataset.examples()) == count


def mixed(small, large):
    both = record(*[small[0]] * small[1])
    both.instances += record(*[large[0]] * large[1], label=1).instances
    return both


def test_the_mix_of_classes_says_nothing_of_an_images_scale():
    scale = measure_scale([mixed((20, 9), (60, 2)), mixed((20, 2), (60, 4))], OBJECTS)
    assert (
        scale.to_typical(mixed((20, 0), (60, 5))) == scale.to_typical(mixed((20, 5), (60, 0))) == 1
    )
    assert scale.to_typical(mixed((40, 1), (120, 5))) == pytest.approx(0.5)
    assert not scale.varies


def test_a_class_that_is_only_seen_alone_is_at_most_twice_as_large():
    near = record(120, 120, label=1)
    scale = measure_scale([record(*[20] * 5), near], OBJECTS)
    assert scale.classes == (1, 2) and scale.to_typical(near) == pytest.approx(1 / 3)


def test_a_class_that_is_shrunk_away_is_named():
    scales = [measure_scale([mixed((20, 6), (side, 12))], OBJECTS, crop=48) for side in (60, 400)]
    assert [scale.too_small() for scale in scales] == [[], [0]]


def test_a_far_smaller_class_gets_a_closer_scale_unless_it_is_a_stray():
    def scale(small, large):
        return measure_scale([mixed(small, (large, 12))], OBJECTS, crop=48, small_size=20)

    far = scale((20, 6), 400)
    assert (far.close_classes, far.too_small()) == ([0], [])
    assert far.factor * far.closer == pytest.approx(1)
    assert scale((20, 6), 60).closer == scale((20, 2), 400).closer == 1
    assert scale((2, 6), 400).too_small() == [0]


def test_a_far_smaller_class_with_photos_of_its_own_gets_a_closer_scale():
    def scale(*small, **options):
        records = [record(*small), record(*[400] * 12, label=1)]
        return measure_scale(records, OBJECTS, crop=48, **options)

    far = scale(*[20] * 6, small_size=20)
    assert far.close_classes == [0] and far.factor * far.closer == pytest.approx(1)
    assert not far.varies
    # Without that scale, enlarging its photos is the best that can be done.
    for plain in scale(*[20] * 6), scale(20, 20, small_size=20):
        assert plain.closer == 1 and plain.to_typical(record(20, 20)) == 2


def test_each_crop_shows_the_classes_of_one_scale(discs, tmp_path):
    pipeline = [{"type": "RandomCrop", "near_object": 1, "zoom": (1, 1)}]
    dataset = FewShotDataset(str(discs), pipeline, scale={"small_size": 20})
    both = replace(mixed((10, 3), (100, 4)), path=tmp_path / "a.png")
    both.instances = [replace(i, mask=replace(i.mask, x=450, y=450)) for i in both.instances]
    Image.new("L", (1000, 1000)).save(both.path)
    dataset.legend, dataset.records = OBJECTS, [both]
    for seed in range(8):
        shown = dataset[0, seed]["record"].instances
        label, side = [(1, 28), (0, 20)][seed % 2]
        assert {one.label for one in shown} == {label}
        assert shown[0].mask.area ** 0.5 == pytest.approx(side, rel=0.2)

    pipeline = [{"type": "LoadImage"}, {"type": "PackImage"}]
    scored = FewShotDataset(str(discs), pipeline, scale={"small_size": 20})
    scored.legend, scored.records = OBJECTS, [both]
    assert scored[0]["data_samples"].record.instances == both.instances


def test_scales_that_a_zoom_can_confuse_show_all_classes(discs, tmp_path):
    pipeline = [{"type": "RandomCrop", "near_object": 1}]
    dataset = FewShotDataset(str(discs), pipeline, scale={"small_size": 20})
    both = replace(mixed((6, 3), (28, 9)), path=tmp_path / "a.png")
    both.instances = [replace(i, mask=replace(i.mask, x=450, y=450)) for i in both.instances]
    Image.new("L", (1000, 1000)).save(both.path)
    dataset.legend, dataset.records = OBJECTS, [both]
    assert dataset.scale.closer == pytest.approx(2)
    for seed in range(4):
        assert {one.label for one in dataset[0, seed]["record"].instances} == {0, 1}


@pytest.mark.parametrize("second, mirrored", [((20, 120), False), ((120, 20), True)])
def test_a_left_and_a_right_class_are_not_mirrored(discs, tmp_path, second, mirrored):
    def pair(*lefts):
        masks = [Mask(np.ones((120, 60), bool), x, 40, (200, 200)) for x in lefts]
        return Record(tmp_path / "a.png", "a", (200, 200), list(map(Instance, masks, (0, 1))))

    Image.new("L", (200, 200)).save(tmp_path / "a.png")
    dataset = FewShotDataset(str(discs), [{"type": "RandomCrop"}])
    dataset.legend = Legend("regions", ("right lung", "left lung"), (1, 2))
    dataset.records = [pair(20, 120), pair(*second)]
    crops = [dataset[0, seed]["record"].instances for seed in range(12)]
    assert dataset.scale.side and any(a.mask.x > b.mask.x for a, b in crops) == mirrored


def test_a_fixed_side_already_undoes_another_resolution():
    framed = WorkingScale(side=224, frame=512)
    assert framed.shape((1024, 1024), 0.5) == framed.shape((256, 128), 3) == (224, 224)
    assert framed.shape((512, 512), 1.25) == (280, 280)


def test_thin_regions_keep_their_width_where_they_cross():
    lines = (np.indices((1000, 1000)) % 100 < 10).any(0)
    net = Record(Path(), "net", lines.shape, [Instance(Mask.from_array(lines))])
    scale = measure_scale([net], REGIONS)
    assert not scale.side and 10 * scale.factor == pytest.approx(5, abs=0.7)
    dotted = mixed((3, 1), (600, 1))
    assert measure_scale([dotted], Legend("regions", ("a", "b"), (1, 2), None)).factor < 0.3


def test_an_object_is_not_pasted_without_the_labels_inside_it(discs):
    dataset = FewShotDataset(str(discs), [{"type": "RandomCrop"}, {"type": "PasteObjects"}])
    for own in dataset.records:
        own.instances += [replace(one, label=1) for one in own.instances]
    dataset.legend = OBJECTS
    for seed in range(20):
        labels = [one.label for one in dataset[0, seed]["record"].instances]
        assert labels.count(0) == labels.count(1)
