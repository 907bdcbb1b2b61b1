import json
import sys

import numpy as np
import pytest
import torch
from mmengine.config import Config
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import sam_peft
from sam_peft.engine.vetting import config_fault
from sam_peft.errors import UserError
from sam_peft.patches import config_folder
from sam_peft.registry import MODELS
from tests.engine.format_1 import ADAPTER, SCORES, scene, write_weights


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_weights(tmp_path_factory.mktemp("base") / "sam.safetensors")


@pytest.fixture
def edited(tmp_path):
    """The kept file with other `settings` in its config, other `tensors` or other metadata."""

    def edit(settings=(), tensors=(), **changes):
        with safe_open(ADAPTER, "pt") as file:
            metadata = file.metadata()
        config = json.loads(metadata["model"])
        for path, value in dict(settings).items():
            *parents, key = path.split(".")
            place = config
            for parent in parents:
                place = place[parent]
            place[key] = value
        metadata |= {"model": json.dumps(config)} | changes
        save_file(load_file(ADAPTER) | dict(tensors), tmp_path / "edited.safetensors", metadata)
        return tmp_path / "edited.safetensors"

    return edit


def test_a_file_of_format_1_predicts_what_it_did_when_it_was_written(base):
    image, ids = scene(0)
    result = sam_peft.load(ADAPTER, base, "cpu")(image)
    assert result.scores == pytest.approx(json.loads(SCORES.read_text()), abs=0.01)
    assert result.count == 6
    for disc in (ids == number for number in range(1, 7)):
        masks = map(np.asarray, result.masks)
        assert max((mask & disc).sum() / (mask | disc).sum() for mask in masks) > 0.7


@pytest.mark.parametrize("share", [0, 0.00001, 0.01, 0.5, 0.9999])
def test_a_truncated_file_is_refused(base, tmp_path, share):
    contents = ADAPTER.read_bytes()
    (tmp_path / "cut.safetensors").write_bytes(contents[: int(share * len(contents))])
    with pytest.raises(UserError, match=r"cut\.safetensors: damaged, cut short"):
        sam_peft.load(tmp_path / "cut.safetensors", base)


def test_foreign_and_missing_files_are_refused(base, tiny_sam, tmp_path):
    for path, cause in (
        (base, "not an adapter"),
        (tiny_sam, "not an adapter"),
        (tmp_path, "no such"),
    ):
        with pytest.raises(UserError, match=cause):
            sam_peft.load(path, base)


def test_other_base_weights_are_refused(base, tiny_sam, tmp_path):
    save_file({k: 1.01 * v for k, v in load_file(base).items()}, tmp_path / "tuned.safetensors")
    for weights in tmp_path / "tuned.safetensors", tiny_sam:
        with pytest.raises(UserError, match="not the base weights"):
            sam_peft.load(ADAPTER, weights)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": "2"}, "newer"),
        ({"model": "[]"}, "damaged"),
        ({"model": "[" * 100_000}, "damaged"),
        ({"notes": "7"}, "damaged"),
        ({"settings": {"legend.classes": [1]}}, "damaged"),
        ({"settings": {"type": "LoRA"}}, "not a whole model"),
        ({"settings": {"backbone": 3}}, "cannot be built"),
        ({"settings": {"backbone.adapters.lora.rank": 3}}, "another model"),
        ({"settings": {"backbone.adapters.lora.rank": 10**9}}, "limit"),
        ({"settings": {"backbone.adapters.dsga.ratio": 8000}}, "far larger"),
        ({"settings": {"backbone.out_indices": [1] * 10_000}}, "settings"),
        ({"settings": {"tiling.size": 8192}}, "tiles"),
        ({"settings": {"tiling.batch": 8000}}, "tiles"),
        ({"settings": {"backbone.weights": r"\\localhost\share\sam.pth"}}, "network path"),
        ({"tensors": {"working_scale": torch.tensor([1e3, 0, 30, 30, 30])}}, "out of range"),
        ({"tensors": {"score_threshold": torch.tensor(float("nan"))}}, "not finite"),
    ],
)
def test_a_damaged_or_greedy_file_is_refused(base, edited, change, cause):
    with pytest.raises(UserError, match=cause):
        sam_peft.load(edited(**change), base)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("type", "planted.Part"),
        ("backbone.adapters.lora.type", "planted.Part"),
        ("backbone.adapters.lora.type", "sam_peft.planted.Part"),
        ("instance_head.windows", [[{"type": "planted.Part"}]]),
        ("fusion._scope_", "planted"),
    ],
)
def test_a_file_imports_nothing(base, edited, tmp_path, monkeypatch, key, value):
    (tmp_path / "planted.py").write_text("Part = dict")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match="not a registered part"):
        sam_peft.load(edited({key: value}), base)
    assert "planted" not in sys.modules


@pytest.fixture
def offline(monkeypatch, tmp_path):
    """An empty cache of weights, and the list of repositories that a download was tried from."""
    tried = []

    def download(repository, *arguments, **named):
        tried.append(repository)
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return tried


@pytest.mark.parametrize("weights", ["someone/model", "http://127.0.0.1:9/sam.pth"])
def test_a_file_fetches_only_the_known_weights(edited, offline, weights):
    with pytest.raises(UserError, match="no such weights file"):
        sam_peft.load(edited({"backbone.weights": weights}))
    assert not offline


def test_without_network_and_cache_the_error_says_how_to_give_a_file(edited, offline):
    with pytest.raises(UserError, match=r"(?s)sam-vit-base.*--weights FILE"):
        sam_peft.load(edited({"backbone.weights": "vit_b"}))
    assert offline == ["facebook/sam-vit-base"]


def test_cached_weights_need_no_network(edited, offline, tmp_path):
    cache = tmp_path / "hub/models--facebook--sam-vit-base"
    for folder in "refs", "snapshots/0abc":
        (cache / folder).mkdir(parents=True)
    (cache / "refs/main").write_text("0abc")
    write_weights(cache / "snapshots/0abc/model.safetensors")
    assert sam_peft.load(edited({"backbone.weights": "vit_b"}))(scene(0)[0]).count == 6
    assert not offline


def test_every_shipped_model_is_within_the_limits():
    paths = [path for path in config_folder().rglob("*.py") if path.parent.name != "mixed"]
    models = [Config.fromfile(path).to_dict().get("model", {}) for path in paths]
    ours = [model for model in models if model.get("type") in MODELS.module_dict]
    assert len(ours) > 10
    assert [config_fault(model) for model in ours] == [None] * len(ours)
