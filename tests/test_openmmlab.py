"""Our models and configs under mmseg's and mmdet's own tools, and theirs under ours."""

import json
import runpy
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from mmengine.registry import DefaultScope
from pycocotools import mask as coco_mask

import sam_peft
from sam_peft.engine.configs import Options, find_config, load_config
from sam_peft.engine.flags import Outputs
from sam_peft.engine.testing import run_test
from sam_peft.errors import UserError
from sam_peft.formats.folders import read_data
from sam_peft.patches import config_folder

CONFIG = str(find_config("dsga_lora"))


@pytest.fixture(autouse=True)
def own_scope(monkeypatch):
    """These tools change the process's default scope, and set LOCAL_RANK."""
    monkeypatch.setattr(DefaultScope, "_instance_dict", DefaultScope._instance_dict.copy())
    monkeypatch.setenv("LOCAL_RANK", "0")


@pytest.fixture(scope="module")
def adapter(trained):
    return str(trained / "adapter.safetensors")


@pytest.fixture(scope="module")
def photo(discs):
    return str(discs / "test" / "test0.png")


@pytest.fixture(scope="module")
def expected(adapter, photo):
    result = sam_peft.load(adapter, device="cpu")(photo)
    assert result.count
    return result


@pytest.fixture
def config(tiny_sam):
    """The shipped config, whose class is not the adapter's."""
    return load_config(
        CONFIG, Options(weights=tiny_sam, cfg_options={"model.precision": "float32"})
    )


@pytest.fixture
def run_tool(monkeypatch):
    def run(package, script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(config_folder(package).parent / "tools" / script))["main"]()

    return run


def logged_metrics(folder):
    return json.loads(max(Path(folder).glob("*/[0-9]*.json")).read_text())


def test_inference_model_predicts_as_load_does(config, adapter, photo, expected):
    from mmseg.apis import inference_model, init_model

    model = init_model(config, adapter, "cpu")
    assert model.dataset_meta["classes"] == ("background", "disc")
    for image in photo, cv2.imread(photo):
        sample = inference_model(model, image)
        assert np.array_equal(sample.pred_sem_seg.data[0], np.any(expected.masks, 0))
        assert np.array_equal(sample.seg_logits.data.argmax(0), sample.pred_sem_seg.data[0])
        assert np.array_equal(sample.pred_instances.scores, expected.scores)


@pytest.mark.parametrize("pack", ["sam_peft.PackImage", "PackDetInputs"])
def test_det_inferencer_predicts_as_load_does(config, adapter, photo, expected, tmp_path, pack):
    from mmdet.apis import DetInferencer

    config.test_dataloader.dataset.pipeline[-1] = {"type": pack}
    if pack == "PackDetInputs":
        config.visualizer = {"type": "DetLocalVisualizer"}
    inferencer = DetInferencer(config, adapter, "cpu", show_progress=False)
    assert inferencer.model.dataset_meta["classes"] == ("disc",)
    blank = np.full((64, 64, 3), 50, np.uint8)
    found, nothing = inferencer([photo, blank], out_dir=str(tmp_path))["predictions"]
    assert np.array_equal(np.moveaxis(coco_mask.decode(found["masks"]), 2, 0), expected.masks)
    assert (found["labels"], found["scores"]) == ([0] * expected.count, expected.scores.tolist())
    assert nothing["masks"] == []
    assert (cv2.imread(str(tmp_path / "vis" / "test0.png")) != cv2.imread(photo)).any()


def test_their_metrics_agree_with_ours(adapter, discs, tmp_path):
    theirs = [
        {"type": "mmseg.IoUMetric", "prefix": "seg"},
        {"type": "mmdet.CocoMetric", "metric": "segm", "classwise": True},
    ]
    options = Options(tmp_path, discs, cfg_options={"test_evaluator": theirs, "quiet": True})
    got = run_test(CONFIG, adapter, options)
    assert got["objects/AP"] > 0.1
    assert got["coco/segm_mAP"] == pytest.approx(got["objects/AP"], abs=1e-3)
    assert got["coco/disc_precision"] == got["coco/segm_mAP"]

    model, right, either = sam_peft.load(adapter), 0, 0
    for record in read_data(discs).splits["test"]:
        truth = np.any([one.mask for one in record.instances], 0)
        found = np.any(model(record.path).masks, 0)
        right += np.array([(truth & found).sum(), (~truth & ~found).sum()])
        either += np.array([(truth | found).sum(), (~truth | ~found).sum()])
    assert got["seg/mIoU"] == pytest.approx(100 * np.mean(right / either), abs=0.01)


def test_our_test_keeps_a_given_threshold_and_leaves_out_copies(adapter, discs, tmp_path):
    data = shutil.copytree(discs, tmp_path / "data")
    shutil.copy(data / "train/train0.png", data / "test/test0.png")
    strict = Options(tmp_path, data, cfg_options={"model.score_threshold": 1.0, "quiet": True})
    got = run_test(CONFIG, adapter, strict)
    assert (got["count/true"], got["count/found"]) == (6 + 7, 0)


@pytest.mark.parametrize(
    ("classes", "fits"),
    [
        (("Grass", "earth", "water"), True),
        (("water", "soil", "grass"), False),
        (("grass", "soil"), False),
    ],
)
def test_a_mixed_model_is_scored_only_on_its_own_classes(fields, tmp_path, classes, fits):
    meta = {"dataset_meta": {"classes": classes}}
    torch.save({"state_dict": {}, "meta": meta}, tmp_path / "unet.pth")
    small = {"model.test_cfg.mode": "whole", "test_dataloader.dataset.pipeline.1.scale": (32, 32)}
    options = Options(tmp_path, fields, cfg_options=small | {"quiet": True})
    with nullcontext() if fits else pytest.raises(UserError, match="in the same order"):
        assert "mIoU" in run_test("mixed/unet_combined_loss", tmp_path / "unet.pth", options)


def short_run(tiny_sam, discs):
    return [
        "--cfg-options",
        f"model.backbone.weights={tiny_sam}",
        *(f"{split}_dataloader.dataset.data_root={discs}" for split in ("train", "test")),
        "train_cfg.max_iters=2",
    ]


def test_mmsegs_train_runs_a_config_that_inherits_ours(tiny_sam, discs, tmp_path):
    """In a new process, where only the config can have imported the plugin."""
    (tmp_path / "own.py").write_text(
        '_base_ = __import__("sam_peft.patches") and ["sam_peft::methods/lora.py"]\n'
        'visualizer = dict(vis_backends=[dict(type="TensorboardVisBackend")])\n'
        "default_hooks = dict(logger=dict(interval=1))\n"
    )
    script = config_folder("mmseg").parent / "tools" / "train.py"
    command = [sys.executable, script, "own.py", "--work-dir", "run", *short_run(tiny_sam, discs)]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert sam_peft.load(tmp_path / "run").legend.classes == ("disc",)
    (events,) = tmp_path.glob("run/*/vis_data/events.*")
    assert b"loss_foreground" in events.read_bytes()


@pytest.mark.parametrize("package", ["mmseg", "mmdet"])
def test_their_test_scores_an_adapter(package, run_tool, trained, adapter, tmp_path):
    where = "--work-dir", tmp_path, "--show-dir", tmp_path / "shown"
    fresh = "--cfg-options", f"visualizer.name={package}"  # MMEngine keeps one for each name
    run_tool(package, "test.py", trained / "dsga_lora.py", adapter, *where, *fresh)
    ours = json.loads((trained / "metrics.json").read_text())
    assert logged_metrics(tmp_path)["objects/AP"] == pytest.approx(ours["objects/AP"])
    assert len([p for p in (tmp_path / "shown").rglob("*") if p.suffix in (".png", ".jpg")]) == 3


def test_mmdets_train_and_our_test_run_solov2(run_tool, tiny_sam, discs, tmp_path):
    path = find_config("mixed/solov2")
    run_tool("mmdet", "train.py", path, "--work-dir", tmp_path, *short_run(tiny_sam, discs))
    anything = {"model.test_cfg.score_thr": 0, "model.test_cfg.filter_thr": 0}
    anything |= {"model.test_cfg.nms_pre": 20, "model.test_cfg.mask_thr": 0.1}
    options = Options(tmp_path, discs, weights=tiny_sam, cfg_options=anything)
    outputs = Outputs(str(tmp_path / "found.pkl"))
    assert "coco/segm_mAP" in run_test(path, tmp_path / "iter_2.pth", options, outputs)
    assert (tmp_path / "found.pkl").exists()


PLAIN = """
_base_ = ["mmseg::_base_/models/fcn_unet_s5-d16.py", "mmseg::_base_/default_runtime.py"]
norm = dict(type="BN")
model = dict(
    data_preprocessor=dict(size_divisor=16),
    backbone=dict(base_channels=4, norm_cfg=norm),
    decode_head=dict(in_channels=4, channels=4, norm_cfg=norm),
    auxiliary_head=None,
    test_cfg=dict(mode="whole"),
)
load, labels = dict(type="LoadImageFromFile"), dict(type="LoadAnnotations")
pack = dict(type="PackSegInputs")
data = dict(
    type="BaseSegDataset",
    data_root="ROOT",
    data_prefix=dict(img_path="images", seg_map_path="masks"),
    metainfo=dict(classes=("ground", "spot"), palette=[(0, 0, 0), (255, 0, 0)]),
    pipeline=[load, labels, pack],
)
train_dataloader = dict(batch_size=2, sampler=dict(type="InfiniteSampler"), dataset=data)
test_dataloader = dict(batch_size=1, sampler=dict(type="DefaultSampler"), dataset=data)
flips = [dict(type="RandomFlip", prob=0.0), dict(type="RandomFlip", prob=1.0)]
tta_pipeline = [load, dict(type="TestTimeAug", transforms=[flips, [labels], [pack]])]
train_cfg = dict(by_epoch=False, max_iters=2)
test_cfg, test_evaluator = dict(), dict(type="IoUMetric")
optim_wrapper = dict(type="OptimWrapper", optimizer=dict(type="SGD", lr=0.1))
default_hooks = dict(
    checkpoint=dict(type="CheckpointHook", by_epoch=False, interval=2),
    visualization=dict(type="SegVisualizationHook"),
)
"""


def test_our_tools_run_a_plain_mmseg_config(run_tool, tmp_path):
    rng, path, work = np.random.default_rng(0), tmp_path / "plain.py", tmp_path / "run"
    for folder, suffix, top in ("images", "jpg", 256), ("masks", "png", 2):
        (tmp_path / folder).mkdir()
        for name in "ab":
            pixels = rng.integers(top, size=(32, 32), dtype=np.uint8)
            cv2.imwrite(str(tmp_path / folder / f"{name}.{suffix}"), pixels)
    path.write_text(PLAIN.replace("ROOT", tmp_path.as_posix()))
    run_tool("sam_peft", "train.py", path, "--work-dir", work, "--amp")
    test = "sam_peft", "test.py", path, work / "iter_2.pth", "--work-dir", work
    run_tool(*test, "--tta", "--out", tmp_path / "out", "--show-dir", tmp_path / "shown")
    assert 0 < logged_metrics(work)["mIoU"] < 100
    assert [len(list((tmp_path / name).rglob("*.png"))) for name in ("out", "shown")] == [2, 2]
    with pytest.raises(UserError, match="could replace"):
        run_tool(*test, "--out", tmp_path / "masks")


def test_data_gives_a_mixed_model_its_number_of_classes(discs):
    wrong = {"model.decode_head.num_classes": 19}
    config = load_config("mixed/upernet", Options(data=discs, cfg_options=wrong))
    assert config.model.decode_head.num_classes == 2


def test_loading_a_model_imports_neither_librarys_models(adapter, photo):
    script = (
        "import sys, sam_peft; sam_peft.load(sys.argv[1])(sys.argv[2]);"
        "assert not {'mmseg.models', 'mmseg.datasets', 'mmdet'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, adapter, photo], check=True)
