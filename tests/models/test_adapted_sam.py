"""The whole model, with the tiny SAM."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import sam_peft
from sam_peft.datasets.few_shot import FewShotDataset
from sam_peft.datasets.scale import measure_scale
from sam_peft.engine.configs import DEFAULT_CONFIG, Options, load_config
from sam_peft.engine.runner import build_runner
from sam_peft.engine.testing import run_test
from sam_peft.engine.training import train
from sam_peft.formats.folders import read_data
from sam_peft.formats.images import read_image
from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Instance, Legend, Record
from sam_peft.inference import specks
from sam_peft.inference.result import Result
from sam_peft.models.heads.windows import Features
from sam_peft.models.segmentors.adapted_sam import AdaptedSAM, unbiased_threshold
from sam_peft.prediction.batch import predict_images


@pytest.fixture(scope="module")
def model(trained):
    return sam_peft.load(trained / "adapter.safetensors")


def test_training_moves_only_trainable_weights_and_the_file_holds_them(tiny_sam, discs, tmp_path):
    quick = {"train_cfg.max_iters": 4, "model.score_threshold": 0, "model.threshold_range": None}
    quick |= {"model.instance_head.sampler.threshold": 0, "model.second_look": None}
    options = Options(tmp_path, discs, weights=tiny_sam, cfg_options=quick)
    runner = build_runner(load_config("dsga_lora_chickpea_10shot", options))
    before = {name: parameter.clone() for name, parameter in runner.model.named_parameters()}
    runner.train()
    for name, parameter in runner.model.named_parameters():
        assert torch.equal(parameter, before[name]) != parameter.requires_grad, name

    image = read_image(discs / "test" / "test0.png")
    ours, theirs = runner.model.eval().segment(image), sam_peft.load(tmp_path)(image)
    assert ours.count > 0
    assert [mask.to_rle() for mask in ours.masks] == [mask.to_rle() for mask in theirs.masks]
    assert np.array_equal(ours.scores, theirs.scores)


def test_a_path_an_array_and_a_pil_image_agree(model, discs):
    path = discs / "test" / "test1.png"
    with Image.open(path) as opened:
        results = [model(source) for source in (str(path), np.array(opened), opened)]
    assert results[0].count == len(results[0].to_table()) == 6
    assert all(np.array_equal(result.scores, results[0].scores) for result in results)


@pytest.mark.parametrize("threads", [2], indirect=True)
def test_tiles_side_by_side_give_the_result_of_tiles_in_turn(model, discs, threads):
    finder, image = model.module.finder(), np.tile(read_image(discs / "test/test1.png"), (3, 3, 1))
    with torch.no_grad():
        results = [
            replace(finder, tiling=replace(finder.tiling, batch=1, workers=most)).segment(image)
            for most in (1, 8)
        ]
    assert results[0].count > 9
    assert results[1].scores == pytest.approx(results[0].scores, abs=1e-3)


def test_the_file_holds_the_size_of_a_speck(tiny_sam, discs, tmp_path, monkeypatch):
    monkeypatch.setattr(specks, "_ENOUGH", 10)
    options = Options(tmp_path, discs, weights=tiny_sam, cfg_options={"train_cfg.max_iters": 1})
    build_runner(load_config("dsga_lora", options)).train()
    areas = [[one.mask.area for one in r.instances] for r in read_data(discs).splits["train"]]
    least = min(min(own) / np.median(own) for own in areas)
    assert sam_peft.load(tmp_path).module.finder().objects.speck_share == pytest.approx(least / 2)


def test_the_file_holds_the_spread_of_sizes(model, discs):
    data = read_data(discs)
    spread = measure_scale(data.splits["train"], data.legend, standard_errors=2.5).spread
    assert model.module.scale.spread == pytest.approx(spread)
    assert spread > 0.1


@pytest.mark.parametrize("zoom", [0.5, 2, 6])
def test_counts_hold_at_another_resolution_and_the_scale_is_named(model, discs, zoom):
    image = cv2.resize(read_image(discs / "test" / "test2.png"), None, fx=zoom, fy=zoom)
    result = model(image)
    assert result.count == 7
    splits = read_data(discs).splits
    usual, own = (
        np.median([one.mask.area for record in records for one in record.instances]) ** 0.5
        for records in (splits["train"], splits["test"][2:])
    )
    # The tiny model's outlines are rough, most of all far from its scale.
    assert result.suggested_scale == pytest.approx(usual / (own * zoom), rel=0.35)
    mended = model(image, scale=result.suggested_scale)
    assert (mended.count, mended.suggested_scale) == (7, None)


@pytest.mark.parametrize("shape", [(1, 1), (8, 3000), (300, 300)])
def test_an_empty_image_of_any_shape_has_no_objects(model, shape):
    assert model(np.full((*shape, 3), 50, np.uint8)).count == 0


def test_the_threshold_falls_between_false_and_true_scores():
    true = np.linspace(0.84, 0.9, 100).tolist()
    assert 0.62 < unbiased_threshold([0.4, 0.55, 0.62, *true], 100, 0.3, 0.75) < 0.75
    assert unbiased_threshold([0.88, *true], 100, 0.3, 0.75) < 0.72  # one was left unlabelled
    spread = np.linspace(0.25, 0.95, 141).tolist()  # the best 100 start at 0.455
    assert unbiased_threshold(spread, 100, 0.3, 0.75) == pytest.approx(0.95 * 0.455, abs=0.015)


def test_the_prior_decides_the_threshold_only_where_the_counts_leave_it_open():
    apart, mixed = np.linspace(0.84, 0.9, 100).tolist(), np.linspace(0.25, 0.95, 141).tolist()
    for prior in 0.4, 0.6:
        assert unbiased_threshold(apart, 100, 0.3, 0.75, prior) == pytest.approx(prior, abs=0.01)
        assert unbiased_threshold(mixed, 100, 0.3, 0.75, prior) == pytest.approx(0.43, abs=0.015)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("precision", "least"), [("float32", 0.98), ("auto", 0.95)])
def test_a_gpu_finds_the_masks_that_a_cpu_finds(trained, discs, precision, least):
    image = np.tile(read_image(discs / "test/test1.png"), (5, 5, 1))
    exact = sam_peft.load(trained, device="cpu", precision="float32")(image, scale=1).masks
    model = sam_peft.load(trained, device="cuda", precision=precision)
    for model.module.cuda_graphs in False, True, True:  # plain, recording and replaying
        found = model(image, scale=1).masks
        assert len(found) == len(exact) > 100
        shared = [max(map(mask.overlap, found)) / mask.area for mask in exact]
        assert np.mean(shared) > least
        assert sum(m.area for m in found) == pytest.approx(sum(m.area for m in exact), 1 - least)


def test_ignored_pixels_teach_no_rejection(model):
    head, shape = model.module.instance_head, (224, 224)
    features = Features(
        *(torch.randn(size).to(head.spotlight) for size in ((14, 14, 64), (56, 56, 8)))
    )
    losses = []
    for known in False, True:
        sample = SimpleNamespace(record=Record(Path(), "", shape), points=np.zeros((0, 2), "f4"))
        sample.valid = torch.full(shape, known)
        own = np.array([[50, 60], [150, 90]], "f4")
        losses.append(head.loss([features], [sample], [own], 28)["loss_quality"].item())
    assert losses[0] == 0 < losses[1]


def test_deep_images_are_read_alike_in_training_and_every_way_of_predicting(
    tiny_sam, discs, tmp_path
):
    data = shutil.copytree(discs, tmp_path / "data")
    for path in data.rglob("*.png"):
        pixels = cv2.imread(str(path)).astype(np.uint16) * 16
        pixels[:4, :4] = 60000 if path.stem in ("train0", "test0") else 0
        cv2.imwrite(str(path), pixels)
    quick = {"train_cfg.max_iters": 1, "model.instance_head.sampler.threshold": 0.9}
    options, folder = (
        Options(tmp_path / "run", data, weights=tiny_sam, cfg_options=quick),
        tmp_path / "run",
    )
    brightest, segment = [], AdaptedSAM.segment

    def watched(self, image, scale=None):
        brightest.append(np.quantile(image, 0.999))
        return segment(self, image, scale)

    with patch.object(AdaptedSAM, "segment", watched):
        train(DEFAULT_CONFIG, options)
        run_test(DEFAULT_CONFIG, folder / "adapter.safetensors", options)
        predict_images(sam_peft.load(folder), [data / "test"], tmp_path / "out")
        sam_peft.load(folder)(data / "test/test0.png")
    assert brightest == [229] * 10
    crop = FewShotDataset(str(data), [{"type": "RandomCrop"}])[0, 0]["img"]
    assert crop.max() >= 229


def test_a_far_smaller_class_is_sought_at_its_own_scale(model):
    finder, sides = model.module.finder(), []
    close = replace(finder.scale, classes=(1, 0.1), closer=3)

    def encode(bias, tiles):
        logits, *features = finder.encode(tiles)
        return [torch.cat([logits[:, :1] + bias, logits], 1), *features]

    image = np.full((240, 320, 3), 50, np.uint8)
    for x, radius in (60, 16), (160, 16), (260, 5):
        cv2.circle(image, (x, 120), radius, (230, 200, 60), -1)
    two = replace(finder, legend=Legend("objects", ("big", "small")), scale=close)
    two.objects = replace(finder.objects, second_look=None)
    for bias in 1, -1:  # which class the foreground head prefers
        two.encode = partial(encode, bias)
        with torch.no_grad():
            result = two.segment(image)
        sides.append({(one.label, round(one.mask.area**0.5 / 10)) for one in result.instances})
    assert (0, 3) in sides[0] and all(label == 0 for label, _ in sides[0])
    assert (1, 1) in sides[1] and all(label == 1 for label, _ in sides[1])

    two.encode = partial(encode, -100)  # the ordinary pass has no foreground of its own
    with torch.no_grad():
        foreground = cv2.resize(two.segment(image).foreground, (320, 240))
    assert foreground[120, 260] > 127 > foreground[20, 20]


def small_and_large(model, encode, closer):
    """A finder of two classes, of which the second is `closer` times smaller."""
    finder = model.module.finder()
    scale = replace(finder.scale, classes=(1, 1 / closer), closer=closer)
    legend = Legend("objects", ("big", "small"))
    return replace(finder, legend=legend, scale=scale, encode=partial(encode, finder.encode))


def test_a_far_smaller_class_gets_its_own_second_look(model):
    def all_small(encode, tiles):
        logits, *features = encode(tiles)
        return [torch.cat([logits[:, :1] - 100, logits], 1), *features]

    image = np.full((120, 160, 3), 50, np.uint8)
    for x in range(20, 160, 30):
        cv2.circle(image, (x, 60), 8, (230, 200, 60), -1)  # twice the size that it expects
    with torch.no_grad():
        result = small_and_large(model, all_small, 4).segment(image)
    assert [one.label for one in result.instances] == [1] * 5
    assert result.foreground.shape[1] < 0.7 * 160


def test_an_object_found_at_both_scales_is_counted_once(model):
    def look(finder, image, scale):
        label = 1 - finder.left_out[0]
        found = Instance(Mask.from_array(np.ones((9, 9), bool)), label, 0.8 + 0.1 * label)
        return Result(finder.legend, (9, 9), [found], np.zeros((2, 2), np.uint8))

    finder = small_and_large(model, lambda *_: None, 4)
    with patch.object(type(finder), "_at_suitable_scale", look):
        assert [one.label for one in finder.segment(np.zeros((9, 9, 3))).instances] == [1]
