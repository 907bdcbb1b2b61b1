import errno
import json
import shutil
import signal
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from mmengine.runner import Runner
from safetensors.torch import load_file
from torch.testing import assert_close

from sam_peft.engine.training import train
from sam_peft.errors import UserError


def assert_same(first, second):
    assert_close(first, second, atol=1e-6, rtol=0)


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("*.pth"))


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


@pytest.mark.parametrize("runner", [{}, {"build": Runner.from_cfg}], ids=["ours", "stock"])
def test_a_crashed_run_resumes_to_the_same_weights_in_a_moved_folder(
    fit, unbroken, tmp_path, runner
):
    fit(tmp_path / "here", accident={"at": 3}, **runner)
    assert (tmp_path / "here/last_checkpoint").read_text() == str(tmp_path / "here/iter_2.pth")
    moved = (tmp_path / "here").rename(tmp_path / "there")
    fit(moved, resume=True, accident={"at": 2, "kind": "SIGINT"}, **runner)
    assert_same(fit(moved, resume=True, **runner), unbroken)
    assert checkpoints(moved) == ["iter_5.pth"]
    log = "".join(path.read_text() for path in moved.glob("*/*.log"))
    assert "Resuming at step 2 of 5" in log and "Resuming at step 3 of 5" in log


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("devices", [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_resumes_on_a_gpu_and_between_devices(fit, unbroken, tmp_path, devices):
    fit(tmp_path, accident={"at": 3}, device=devices[0])
    assert_close(fit(tmp_path, resume=True, device=devices[1]), unbroken, atol=0.05, rtol=0)
    assert "Resuming at step 2 of 5" in "".join(p.read_text() for p in tmp_path.glob("*/*.log"))


@pytest.mark.parametrize("kind", ["SIGINT", "SIGTERM"])
def test_a_signal_saves_the_step_in_hand(fit, tmp_path, kind):
    before = signal.getsignal(getattr(signal, kind))
    fit(tmp_path, accident={"at": 0, "kind": kind})
    assert checkpoints(tmp_path) == ["iter_1.pth"]
    assert signal.getsignal(getattr(signal, kind)) is before


def test_a_run_of_epochs_stops_and_resumes_between_them(fit, tmp_path):
    loop = {"_delete_": True, "type": "EpochBasedTrainLoop", "max_epochs": 2}
    sampler = {"type": "DefaultSampler", "shuffle": True}
    given = {"steps": None, "settings": {"train_cfg": loop, "train_dataloader.sampler": sampler}}
    whole = fit(tmp_path / "whole", **deepcopy(given))
    fit(tmp_path / "broken", accident={"at": 1, "kind": "SIGINT"}, **deepcopy(given))
    assert checkpoints(tmp_path / "broken") == ["iter_3.pth"]
    assert_same(fit(tmp_path / "broken", resume=True, **given), whole)


def test_cdtap_resumes_to_the_same_weights(fit, cdtap, tmp_path):
    whole = fit(tmp_path / "whole", steps=3, **cdtap)
    fit(tmp_path / "broken", steps=3, accident={"at": 2}, **cdtap)
    assert_same(fit(tmp_path / "broken", steps=3, resume=True, **cdtap), whole)


def test_a_checkpoint_is_plain_and_has_no_frozen_weights(finished, unbroken):
    state = torch.load(finished / "iter_5.pth", weights_only=True)["state_dict"]
    assert state.keys() == unbroken.keys()
    assert not [name for name in state if name.startswith("backbone.encoder")]


def test_nothing_in_a_checkpoint_is_run(fit, copied, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    checkpoint = torch.load(copied / "iter_5.pth", weights_only=True)
    checkpoint["meta"]["config"] = f"open({str(tmp_path / 'ran')!r}, 'w').close()"
    torch.save(checkpoint, copied / "iter_5.pth")
    fit(copied, resume=True, build=Runner.from_cfg)
    torch.save(checkpoint | {"extra": Touch()}, copied / "iter_5.pth")
    with pytest.raises(UserError, match="damaged"):
        fit(copied, resume=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seed": 1}, "seed"),
        ({"shots": 2}, "shots"),
        ({"steps": 4}, "5 steps and this run only 4"),
        ({"settings": {"model.backbone.adapters.dsga.dropout": 0.3}}, "model config"),
        ({"settings": {"optim_wrapper.optimizer.lr": 0.1}}, "optimiser"),
    ],
)
def test_another_run_is_not_resumed(fit, copied, change, cause):
    before = {path: path.read_bytes() for path in copied.iterdir() if path.is_file()}
    with pytest.raises(UserError, match=cause):
        fit(copied, resume=True, **change)
    assert before == {path: path.read_bytes() for path in copied.iterdir() if path.is_file()}


def test_moved_data_is_resumed_and_edited_data_is_not(fit, copied, discs, unbroken, tmp_path):
    data = shutil.copytree(discs, tmp_path / "data")
    assert_same(fit(copied, resume=True, data=data), unbroken)
    labels = json.loads((data / "train/annotations.json").read_text())
    labels["annotations"].pop()
    (data / "train/annotations.json").write_text(json.dumps(labels))
    with pytest.raises(UserError, match="images or labels"):
        fit(copied, resume=True, data=data)


def test_a_longer_run_takes_up_the_longer_schedule(fit, copied):
    fit(copied, resume=True, steps=100, accident={"at": 6})
    optimizer = torch.load(copied / "iter_6.pth", weights_only=True)["optimizer"]
    for group in optimizer["param_groups"]:
        assert group["lr"] == pytest.approx(group["initial_lr"], rel=0.1)


def test_a_run_of_an_earlier_recipe_resumes_with_its_folders_config(fit, tmp_path):
    steps = [{"type": name} for name in ("RandomCrop", "PasteObjects", "RandomColour")]
    earlier = {"train_dataloader.dataset.pipeline": [*steps, {"type": "PackTargets"}]}
    whole, folder = fit(tmp_path / "whole", settings=earlier), tmp_path / "stopped"
    fit(folder, settings=earlier, accident={"at": 3})
    with pytest.raises(UserError, match="own config file"):
        fit(folder, resume=True)
    no_accident = {"custom_hooks": [{"type": "AdapterHook"}]}
    resumed = fit(folder, resume=True, name=folder / "dsga_lora.py", settings=no_accident)
    assert_same(resumed, whole)


def test_a_finished_run_without_checkpoints_is_not_trained_again(fit, copied, unbroken):
    (copied / "iter_5.pth").unlink()
    assert_same(fit(copied, resume=True), unbroken)
    assert checkpoints(copied) == []
    with pytest.raises(UserError, match="cannot be made longer"):
        fit(copied, resume=True, steps=6)


def test_a_finished_model_goes_only_when_asked_and_replaced(fit, copied, unbroken):
    with pytest.raises(UserError, match="--overwrite"):
        fit(copied, seed=1)
    fit(copied, seed=1, overwrite=True, accident={"at": 1})
    assert_same(load_file(copied / "adapter.safetensors"), unbroken)
    with pytest.raises(UserError, match="seed"):
        fit(copied, resume=True)
    with pytest.raises(AssertionError):
        assert_same(fit(copied, seed=1, resume=True), unbroken)


def test_a_fresh_run_leaves_no_older_checkpoint(fit, copied):
    (copied / "adapter.safetensors").unlink()
    fit(copied, seed=1, accident={"at": 0})
    assert checkpoints(copied) == []
    assert not (copied / "last_checkpoint").exists()


def test_a_full_disk_leaves_the_last_checkpoint(fit, copied, monkeypatch):
    def fill(self, contents, path):
        Path(path).write_bytes(contents[:1000])
        raise OSError(errno.ENOSPC, "No space left on device")

    before = (copied / "iter_5.pth").read_bytes()
    monkeypatch.setattr("mmengine.fileio.LocalBackend.put", fill)
    with pytest.raises(UserError, match="No space"):
        fit(copied, resume=True, steps=6)
    assert checkpoints(copied) == ["iter_5.pth"]
    assert Path((copied / "last_checkpoint").read_text()).name == "iter_5.pth"
    assert (copied / "iter_5.pth").read_bytes() == before


def test_two_runs_do_not_share_a_folder(fit, tmp_path):
    with FileLock(tmp_path / ".training.lock"), pytest.raises(UserError, match="another training"):
        fit(tmp_path)


def test_a_model_of_mmseg_gets_the_same_care_from_the_stock_hooks_config(options, tmp_path):
    def run(steps, resume=False, **given):
        settings = {"default_hooks.checkpoint.type": "CheckpointHook"}
        settings["model.backbone.base_channels"] = settings["model.decode_head.in_channels"] = 8
        own = options(tmp_path, steps, settings, objects=False, **given)
        train("mixed/unet_combined_loss", own, resume)

    run(1)
    with pytest.raises(UserError, match="finished model"):
        run(1)
    run(2, resume=True)
    assert checkpoints(tmp_path) == ["iter_2.pth"]
    earlier = (tmp_path / "iter_2.pth").read_bytes()
    run(1, overwrite=True)
    assert checkpoints(tmp_path) == ["iter_1.pth", "replaced.pth"]
    assert (tmp_path / "replaced.pth").read_bytes() == earlier
