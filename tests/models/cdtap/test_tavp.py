"""The whole model, from the command line and from Python."""

import json
import shutil
from dataclasses import asdict, replace

import cv2
import numpy as np
import pytest
import torch
from mmengine.dataset import pseudo_collate
from mmengine.device import get_device
from mmengine.registry import DefaultScope
from safetensors.torch import load_file

import sam_peft
from sam_peft.cli import main
from sam_peft.engine.configs import Options, load_config
from sam_peft.engine.testing import run_test
from sam_peft.engine.training import train
from sam_peft.errors import UserError
from sam_peft.patches import config_folder
from sam_peft.registry import DATASETS, build_part

CONFIGS = sorted((config_folder() / "cdtap").rglob("*.py"))
DATA = "train_dataloader.dataset"
SMALL = {"model.tiling.size": 64, f"{DATA}.scale.crop": 64, f"{DATA}.scale.region_size": 32}
SMALL |= {f"{DATA}.views": 16, "model.precision": "float32"}
SMALL |= {f"{DATA}.pipeline": [{"type": "RandomCrop", "size": 64, "zoom": (0.9, 1.2)}]}


@pytest.fixture(scope="module")
def options(tiny_sam, tiny_resnet, fields):
    def make(folder, steps, data=fields, small=True, **more):
        own = {"model.cnn.weights": tiny_resnet, "train_cfg.max_iters": steps, "quiet": True}
        own |= (SMALL if small else {}) | more
        return Options(folder, data, weights=tiny_sam, cfg_options=own)

    return make


@pytest.fixture(scope="module")
def folder(options, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cdtap")
    train("cdtap", options(folder, 30))
    return folder


@pytest.fixture
def support(fields, tmp_path):
    """Makes a support set of one training image, with the mask that `rule` makes of its classes."""

    def make(name, rule):
        for kind in "images", "masks":
            (tmp_path / name / kind).mkdir(parents=True)
        shutil.copy(fields / "train/images/train0.png", tmp_path / name / "images")
        mask = rule(cv2.imread(str(fields / "train/masks/train0.png"), 0))
        cv2.imwrite(str(tmp_path / name / "masks/train0.png"), mask.astype(np.uint8) * 255)
        return tmp_path / name

    return make


def iou(found, fields, value):
    truth = cv2.imread(str(fields / "test/masks/test0.png"), 0) == value
    return (truth & found).sum() / (truth | found).sum()


def found_in_test0(model, fields):
    result = model(fields / "test/images/test0.png")
    return np.any([np.zeros(result.shape), *result.masks], 0)


def test_the_adapter_file_predicts_its_own_classes(folder, fields):
    assert json.loads((folder / "metrics.json").read_text())["regions/mIoU"] > 0.8
    result = sam_peft.load(folder)(fields / "test/images/test0.png")
    assert result.labels.tolist() == [0, 1, 2]
    assert all(iou(np.asarray(one.mask), fields, one.label) > 0.8 for one in result.instances)


def test_no_base_weights_are_saved(folder):
    names = load_file(folder / "adapter.safetensors")
    assert not [name for name in names if "cnn." in name or "coder." in name]


def test_other_cnn_weights_are_refused(folder, tiny_resnet, tmp_path):
    tensors = torch.load(tiny_resnet)
    torch.save(tensors, tmp_path / "same.pth")
    same = sam_peft.load(folder, cnn_weights=tmp_path / "same.pth")
    assert same.identity == sam_peft.load(folder).identity
    tensors["layer2.0.conv1.weight"] += 0.01
    torch.save(tensors, tmp_path / "other.pth")
    with pytest.raises(UserError, match="not the CNN weights"):
        sam_peft.load(folder, cnn_weights=tmp_path / "other.pth")


def test_the_support_steers_the_result_and_is_encoded_once(folder, fields, support):
    model, passes = sam_peft.load(folder), []
    identities = {model.identity}
    model.module.cnn.register_forward_hook(lambda *_: passes.append(1))
    for value in 0, 2:
        model.use_support(support(f"class{value}", lambda classes, v=value: classes == v))
        identities.add(model.identity)
        passes.clear()
        found = found_in_test0(model, fields)
        assert iou(found, fields, value) > 0.7 and iou(found, fields, 2 - value) < 0.1
        assert len(passes) == len(model.module.tiling.region_zooms)  # the query alone
    assert len(identities) == 3


def test_predicting_again_with_another_support_gives_new_masks(folder, fields, support, tmp_path):
    image, out = str(fields / "test/images/test0.png"), tmp_path / "out"
    for value in 1, 2:
        shown = str(support(f"class{value}", lambda classes, v=value: classes == v))
        assert main(["predict", str(folder), image, "--out", str(out), "--support", shown]) == 0
        assert iou(cv2.imread(str(out / "masks/test0.png"), 0) == 255, fields, value) > 0.7


@pytest.mark.parametrize("times", [3, 6])
def test_a_scale_resizes_the_support_too(folder, support, times):
    shown = support("water", lambda classes: classes == 2)
    plain = sam_peft.load(folder, support=shown).module
    for path in shown.rglob("*.png"):
        cv2.imwrite(str(path), cv2.imread(str(path)).repeat(times, 0).repeat(times, 1))
    large = sam_peft.load(folder, support=shown, support_scale=1 / times).module
    assert large.scale == plain.scale
    assert (
        torch.cosine_similarity(large.support.prototypes, plain.support.prototypes, -1).min() > 0.99
    )


@pytest.mark.parametrize(("side", "frame"), [(16, 0), (768, 64)])
def test_a_support_far_from_the_trained_scale_fixes_a_frame_unless_small(
    folder, support, side, frame
):
    shown = support("land", lambda classes: classes != 2)
    for path in shown.rglob("*.png"):
        cv2.imwrite(
            str(path),
            cv2.resize(cv2.imread(str(path)), (side, side), None, 0, 0, cv2.INTER_NEAREST),
        )
    scale, trained = (sam_peft.load(folder, support=one).module.scale for one in (shown, None))
    assert scale.side == frame and scale.factor != trained.factor


def test_a_support_says_how_it_was_read(folder, fields, tmp_path, caplog):
    shown = shutil.copytree(fields, tmp_path / "shown")
    (shown / "train/masks/train1.png").unlink()
    for path in shown.glob("train/masks/*"):
        cv2.imwrite(str(path), cv2.imread(str(path), 0).clip(0, 1))
    with caplog.at_level("INFO", "sam_peft"):
        model = sam_peft.load(folder, support=shown)
    assert "train1.png" in caplog.text and "shows water" in model.notes[-1]


def test_the_support_is_not_scored(folder, fields, tmp_path):
    shown = shutil.copytree(fields / "test", tmp_path / "shown")
    shutil.copy(fields / "classes.txt", shown)
    for path in shown.rglob("test[12].png"):
        path.unlink()
    arguments = "evaluate", folder, fields, "--support", shown, "--out", tmp_path / "out"
    assert main(list(map(str, arguments))) == 0
    report = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "copies of support images" in report
    assert report.count("test0.png") == 1 and "test1.png" in report


def test_an_empty_or_a_full_support_mask_is_refused(folder, fields, support):
    model = sam_peft.load(folder)
    before = model.identity, model.legend, model.module.logits(np.zeros((9, 9, 3), np.uint8))
    with pytest.raises(UserError, match="no objects"):
        model.use_support(support("empty", np.zeros_like))
    with pytest.raises(UserError, match=r"train0\.png: foreground fills all"):
        model.use_support(support("full", np.ones_like))
    assert (model.identity, model.legend) == before[:2]
    assert np.array_equal(model.module.logits(np.zeros((9, 9, 3), np.uint8)), before[2])


def test_a_support_mask_of_one_pixel_points_to_its_class(folder, fields, support):
    def speck(classes):
        mask = np.zeros_like(classes)
        mask[24::48, 24::48].flat[np.argmax(classes[24::48, 24::48] == 2)] = 1
        return mask

    model = sam_peft.load(folder, support=support("speck", speck)).module
    logits = model.logits(cv2.imread(str(fields / "test/images/test0.png"))[..., ::-1].copy())
    assert np.isfinite(logits).all()
    truth = cv2.imread(str(fields / "test/masks/test0.png"), 0)
    means = [cv2.resize(logits, (96, 96))[truth == value].mean() for value in range(3)]
    assert np.argmax(means) == 2


def test_target_training_starts_from_a_source_model(folder, options, support, tmp_path):
    source, target = folder / "adapter.safetensors", support("target", lambda classes: classes == 1)
    train("cdtap", options(tmp_path / "run", 1, target, load_from=str(source)))
    before, after = load_file(source), load_file(tmp_path / "run/adapter.safetensors")
    assert len(before["support_prototypes"]) == 3 and len(after["support_prototypes"]) == 1
    assert torch.equal(before["whitening.axes"], after["whitening.axes"])
    torch.testing.assert_close(before["head.token"], after["head.token"], atol=0.01, rtol=0)


def test_the_benchmark_protocol(folder, options, tmp_path):
    few = {"test_dataloader.dataset.episodes": 6}
    adapter = folder / "adapter.safetensors"
    metrics = run_test("cdtap/deepglobe_5shot", adapter, options(tmp_path, 1, **few))
    assert metrics["episodes/mIoU"] > 0.8 and metrics["episodes/FB-IoU"] > 0.8
    assert json.loads((tmp_path / "test" / "metrics.json").read_text()) == metrics
    report = (tmp_path / "test" / "report.html").read_text(encoding="utf-8")
    assert "FB-IoU" in report and "Mean IoU" not in report


def test_a_config_may_name_its_own_report(folder, options, tmp_path):
    report = {"type": "sam_peft.ReportMetric", "out_dir": str(tmp_path / "mine")}
    own = {"test_evaluator": [report, {"type": "sam_peft.RegionMetric"}]}
    metrics = run_test("cdtap", folder / "adapter.safetensors", options(tmp_path, 1, **own))
    assert metrics["regions/mIoU"] > 0.8 and (tmp_path / "mine" / "report.html").exists()


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_each_config_takes_a_step_and_predicts(path, options, tmp_path):
    config = load_config(path, options(tmp_path, 1, small=False))
    own = config.train_dataloader.dataset
    own.scale.update(crop=64, side=own.scale.get("side") and 64)
    own.shots = own.get("shots") and min(own.shots, 4)
    own.pipeline = [{**step, "size": 64} if "size" in step else step for step in own.pipeline]
    with DefaultScope.overwrite_default_scope("sam_peft"):
        dataset = DATASETS.build(own)
        model = build_part(
            {**config.model, "legend": asdict(dataset.legend), "tiling": {"size": 64}}
        )
    model.to(get_device()).prepare(dataset)
    batch = model.data_preprocessor(pseudo_collate([dataset[0, 0]]), training=True)
    sum(model(**batch, mode="loss").values()).backward()
    trainable = {name: one.grad for name, one in model.named_parameters() if one.requires_grad}
    assert not [name for name, grad in trainable.items() if grad is None or grad.isnan().any()]
    assert model.eval().segment(np.full((50, 120, 3), 90, np.uint8)).shape == (50, 120)
    assert model.segment(np.zeros((20, 20, 3), np.uint8)).count


def test_a_left_and_a_right_class_are_not_mirrored_with_a_support_of_one(
    options, support, tmp_path
):
    data = support("sides", lambda classes: classes)
    sides = np.pad(np.tile(np.repeat([1, 0, 2], [30, 20, 30]), (80, 1)), 8)
    cv2.imwrite(str(data / "masks/train0.png"), sides.astype(np.uint8))
    (data / "classes.txt").write_text("background\nleft\nright\n")
    train("cdtap", options(tmp_path / "run", 1, data, **{f"{DATA}.scale.side": 64}))
    model = sam_peft.load(tmp_path / "run", support=support("left", lambda _: sides == 1)).module
    assert passes_of_a_tile(model) == 1
    model.has_sides.zero_()
    assert passes_of_a_tile(model) == 2


def passes_of_a_tile(model):
    batches = []
    hook = model.backbone.register_forward_pre_hook(lambda _, given: batches.append(len(given[0])))
    with hook, torch.no_grad():
        model.encode_tiles(torch.zeros(1, 3, 64, 64, dtype=torch.uint8, device=get_device()))
    return sum(batches)


def test_several_classes_in_a_fixed_frame_are_not_mirrored(folder):
    model = sam_peft.load(folder).module
    assert passes_of_a_tile(model) == 2
    model.keep_scale(replace(model.scale, side=64))
    assert passes_of_a_tile(model) == 1


def test_a_class_unlike_the_trained_ones_is_found_by_matching_alone(folder, fields, support):
    model, image = sam_peft.load(folder), cv2.imread(str(fields / "test/images/test0.png"))

    def needs_learnt_features():
        before = model.module.logits(image)
        model.module.auto_prompt.weighting.weight.data.neg_()
        return not np.array_equal(model.module.logits(image), before)

    model.use_support(support("water", lambda classes: classes == 2))
    assert needs_learnt_features()
    model.module.trained_axes = model.module.trained_axes[:2]
    assert not needs_learnt_features()
