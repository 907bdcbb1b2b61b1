import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import sam_peft
from sam_peft.cli import main
from sam_peft.engine import comparison
from sam_peft.engine.comparison import compare
from sam_peft.engine.configs import Options
from sam_peft.errors import UserError
from sam_peft.visualization.comparison import Run, write_comparison

# An untrained model's prompts are noise; these settings keep it from decoding many.
QUICK = {"train_cfg.max_iters": 2, "model.tiling.size": 128, "model.second_look": None}
QUICK |= {"train_dataloader.dataset.scale.object_size": 9, "model.threshold_range": None}
QUICK |= {"model.instance_head.sampler": {"_delete_": True, "type": "GridPrompts", "cell": 64}}


def rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_stops_goes_on_and_tabulates(tiny_sam, discs, tmp_path, monkeypatch):
    options, trained, train = (
        Options(tmp_path, discs, weights=tiny_sam, cfg_options=QUICK),
        [],
        comparison.train,
    )
    plan = ["original_sam", "lora"], [2], [0, 1]

    def stop_at_the_third(path, own, resume):
        trained.append((path.stem, own.seed))
        if len(trained) == 3:
            raise KeyboardInterrupt
        return train(path, own, resume)

    monkeypatch.setattr(comparison, "train", stop_at_the_third)
    with pytest.raises(KeyboardInterrupt):
        compare(options, *plan)
    assert "2 of 4 runs" in (tmp_path / "comparison.md").read_text(encoding="utf-8")
    compare(options, *plan)
    assert trained[3:] == [("original_sam", 1), ("lora", 1)]

    original, lora = rows(tmp_path / "comparison.csv")
    files = tmp_path.glob("runs/lora/*/metrics.json")
    scores = [json.loads(path.read_text())["foreground/S"] for path in files]
    assert float(lora["foreground/S"]) == pytest.approx(np.mean(scores))
    assert float(lora["foreground/S_std"]) == pytest.approx(np.std(scores, ddof=1), rel=1e-5)
    blocks, dim, tokens = 4, 32, 8 * 8
    rank = sam_peft.load(
        tmp_path / "runs/lora/2shot_seed0"
    ).module.backbone.adapters.lora.qkv0.up_query.shape[1]
    assert int(lora["cost/encoder_parameters"]) == blocks * 4 * dim * rank
    extra = blocks * 2 * tokens * 2 * rank * (dim + 3 * dim)
    assert int(lora["cost/adapter_FLOPs"]) == extra
    assert float(lora["cost/encoder_FLOPs"]) - float(original["cost/encoder_FLOPs"]) == extra
    assert (original["cost/parameters"], original["cost/adapter_FLOPs"]) == ("0", "0")
    assert float(lora["cost/training_seconds"]) > 0 == float(original["cost/training_seconds"])
    assert sam_peft.load(tmp_path / "runs/original_sam/2shot_seed0").legend.classes == ("disc",)

    assert not list(tmp_path.rglob("*.pth"))

    for key, value in ("train_cfg.max_iters", 3), ("load_from", "source.safetensors"):
        with pytest.raises(UserError, match=f"other {key.partition('.')[0]}"):
            compare(replace(options, cfg_options=QUICK | {key: value}), *plan)


def test_copies_of_the_training_images_compare_nothing(discs, tmp_path):
    for split in "train", "val":
        shutil.copytree(discs / "train", tmp_path / "data" / split)
    with pytest.raises(UserError, match="copies of training"):
        compare(Options(tmp_path / "out", tmp_path / "data"), ["lora"], [2], [0])


@pytest.mark.parametrize(
    ("split", "arguments", "message"),
    [
        ("", ["--shots", "2", "9"], "there are 3"),
        ("", ["--shots", "2", "--methods", "lorra"], "no such config"),
        ("", ["--shots", "2", "--methods", "lora", "paper/lora"], "same file name"),
        ("", ["--shots", "2", "--methods", "mixed/upernet"], "needs a model of sam_peft"),
        ("train", ["--shots", "2"], "needs train/ and test/"),
    ],
)
def test_refuses_before_training(discs, tmp_path, capsys, split, arguments, message):
    data = shutil.copytree(discs / split, tmp_path / "data")
    assert main(["compare", str(data), "--work-dir", str(tmp_path / "out"), *arguments]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_name_stays_text_in_the_tables(tmp_path):
    costs = dict.fromkeys(("encoder_parameters", "parameters", "adapter_FLOPs", "encoder_FLOPs"), 0)
    figures = {f"cost/{name}": value for name, value in costs.items()}
    runs = [Run("=a|<b>$", 2, s, figures | {"regions/mIoU": v}) for s, v in enumerate((0.2, 0.4))]
    write_comparison(tmp_path, runs)
    text = (tmp_path / "comparison.md").read_text(encoding="utf-8")
    assert r"| =a\|\<b\>$ | 2 | 2 |" in text and "0.300 ± 0.141" in text
    assert rows(tmp_path / "comparison.csv")[0]["method"] == "'=a|<b>$"
