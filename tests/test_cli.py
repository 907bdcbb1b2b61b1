"""The main job through the commands, with the tiny SAM."""

import csv
import json
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch
from pycocotools.coco import COCO

import sam_peft
from sam_peft.cli import main
from sam_peft.formats.folders import read_data
from sam_peft.models.sam.products import ONEDNN


def run(*arguments):
    return main([str(argument) for argument in arguments])


def test_training_learns_and_reports(trained):
    assert json.loads((trained / "metrics.json").read_text())["objects/AP50"] > 0.9
    assert "Test score" in (trained / "report.html").read_text()


def test_predict_writes_the_counts_and_goes_past_a_broken_image(trained, discs, tmp_path, capsys):
    (tmp_path / "broken.jpg").write_bytes(b"no image")
    model, out = trained / "adapter.safetensors", tmp_path / "out"
    assert run("predict", model, discs / "test", tmp_path / "broken.jpg", "--out", out) == 1
    assert "broken.jpg" in capsys.readouterr().err
    with (out / "counts.csv").open(encoding="utf-8-sig") as file:
        rows = [(row["image"], row["class"], row["count"]) for row in csv.DictReader(file)]
    assert [(name[-9:], *rest) for name, *rest in rows] == [
        (f"test{i}.png", "disc", str(5 + i)) for i in range(3)
    ]
    assert len(COCO(out / "annotations.json").anns) == 18


def test_predictions_can_be_mended_and_trained_on(trained, discs, tiny_sam, tmp_path):
    model, out = trained / "adapter.safetensors", tmp_path / "out"
    assert run("predict", model, discs / "test", "--out", out, "--labelme") == 0
    for record in read_data(out / "labelme").splits["train"]:
        drawn = sorted(np.asarray(one.mask).tobytes() for one in record.instances)
        assert drawn == sorted(
            np.asarray(m).tobytes() for m in sam_peft.load(model)(record.path).masks
        )
    quick = "--weights", tiny_sam, "--cfg-options", "train_cfg.max_iters=2"
    assert run("train", out / "labelme", "--work-dir", tmp_path / "again", *quick) == 0
    assert "Training score" in (tmp_path / "again" / "report.html").read_text()


@pytest.mark.parametrize("values", [(0, 255), (0, 1, 2)])
def test_regions_keep_the_values_of_their_masks(tiny_sam, tmp_path, values):
    truth = np.repeat(np.array(values, np.uint8), 240 // len(values))[None].repeat(200, 0)
    colours = np.array([(20, 20, 20), (230, 60, 60), (60, 60, 230)], np.uint8)
    for folder, pixels in ("masks", truth), ("images", colours[np.searchsorted(values, truth)]):
        (tmp_path / "data" / folder).mkdir(parents=True)
        cv2.imwrite(str(tmp_path / "data" / folder / "a.png"), pixels)
    quick = "--cfg-options", "train_cfg.max_iters=160", "model.precision=float32"
    work, out = tmp_path / "work", tmp_path / "out"
    assert run("train", tmp_path / "data", "--work-dir", work, "--weights", tiny_sam, *quick) == 0
    assert run("predict", work, tmp_path / "data" / "images", "--out", out) == 0
    assert (cv2.imread(str(out / "masks" / "a.png"), 0) == truth).mean() > 0.93


def test_large_objects_keep_more_detail_and_get_a_wider_window(tiny_sam, tmp_path):
    data, work = tmp_path / "data", tmp_path / "work"
    ids = np.zeros((600, 600), np.uint8)
    ids[50:104, 50:104], ids[300:354, 400:454] = 1, 2
    for folder, pixels in ("masks", ids), ("images", 100 * ids):
        (data / folder).mkdir(parents=True)
        cv2.imwrite(str(data / folder / "a.png"), pixels)
    quick = "--task", "objects", "--weights", tiny_sam, "--cfg-options", "train_cfg.max_iters=2"
    assert run("train", data, "--work-dir", work, *quick) == 0
    finder = sam_peft.load(work).module.finder()
    assert finder.scale.factor == pytest.approx(512 / 600)
    assert finder.objects.windows == (10, 14)


def test_predict_takes_another_precision(trained, discs, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sam_peft.models.sam.precision._has_fast_bfloat16", lambda device: False)

    def scores(precision):
        out = tmp_path / precision
        assert run("predict", trained, discs / "test", "--out", out, "--precision", precision) == 0
        found = json.loads((out / "annotations.json").read_text())["annotations"]
        return sorted(one["score"] for one in found)

    exact, rounded = scores("float32"), scores("int8")
    assert rounded == pytest.approx(exact, abs=0.05)
    assert rounded != exact or not ONEDNN or torch.cuda.is_available()
    assert run("predict", trained, discs / "test", "--out", tmp_path, "--precision", "half") == 1
    assert "bfloat16, int8, not half" in capsys.readouterr().err


def test_a_mistake_gets_a_line_and_no_traceback(tmp_path, capsys):
    assert run("train", tmp_path / "nowhere", "--work-dir", tmp_path / "work") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "nowhere" in line


def test_inspect_imports_no_torch(discs):
    script = "import sys; from sam_peft.cli import main; main(); sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, "inspect", discs], capture_output=True)
    assert done.returncode == 0
    assert b"disc" in done.stdout


def test_evaluate_counts_false_finds_and_reports_unknown_classes(trained, discs, tmp_path):
    data = shutil.copytree(discs / "test", tmp_path / "data")
    labels = json.loads((data / "annotations.json").read_text())
    (data / "annotations.json").write_text(json.dumps(labels | {"annotations": []}))
    assert run("evaluate", trained, data, "--out", tmp_path / "out") == 0
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert (metrics["count/true"], metrics["count/found"]) == (0, 18)

    labels["categories"].append({"id": 2, "name": "discs"})
    labels["annotations"][0]["category_id"] = 2
    (data / "annotations.json").write_text(json.dumps(labels))
    assert run("evaluate", trained, data, "--out", tmp_path / "out") == 0
    assert "no such class: discs" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_no_command_overwrites_a_report_that_is_not_its_own(trained, discs, tmp_path, capsys):
    evaluate = "evaluate", trained, discs, "--out", tmp_path
    assert run(*evaluate, "--cpu") == run(*evaluate, "--scale", 1.1) == 0
    assert run("train", discs, "--work-dir", tmp_path) == 1
    (tmp_path / "report.html").write_text("mine")
    assert run(*evaluate) == 1
    assert capsys.readouterr().err.count("would be lost") == 2
    assert (tmp_path / "report.html").read_text() == "mine"
