import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from sam_peft.engine.configs import DEFAULT_CONFIG, Options
from sam_peft.engine.testing import run_test
from sam_peft.errors import UserError
from tests.engine.format_1 import ADAPTER, write_weights
from tests.two_ranks import run_ranks

# Each rank takes the names that srun would give it, trains both models and tests the kept adapter.
RANK = """
import json, os, sys, torch
from pathlib import Path
rank = os.environ.pop("RANK")
os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NTASKS=os.environ.pop("WORLD_SIZE"))
from sam_peft.engine.configs import Options, load_config
from sam_peft.engine.runner import build_runner
from sam_peft.engine.testing import run_test

folder, data, weights, adapter, base, runs = Path(sys.argv[1]), *sys.argv[2:]
for name, settings in json.loads(runs).items():
    settings |= {"train_cfg.max_iters": 3, "quiet": True}
    options = Options(folder / name, data, weights=weights, launcher="slurm", cfg_options=settings)
    model = build_runner(load_config(name, options)).train().module
    trained = {name: one for name, one in model.named_parameters() if one.requires_grad}
    torch.save(trained, folder / f"{name}{rank}.pth")
options = Options(folder / "two", data, weights=base, launcher="slurm")
print(json.dumps(run_test("dsga_lora", adapter, options)))
"""


@pytest.fixture(scope="module")
def two(tmp_path_factory, discs, tiny_sam, cdtap):
    """The folder in which two ranks worked, and the metrics of each."""
    folder = tmp_path_factory.mktemp("ranks")
    base = write_weights(folder / "sam.safetensors")
    runs = json.dumps({DEFAULT_CONFIG: {"model.threshold_range": None}, "cdtap": cdtap["settings"]})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        lines = run_ranks(RANK, folder, discs, tiny_sam, ADAPTER, base, runs)
    return folder, [json.loads(line) for line in lines]


@pytest.mark.parametrize("name", [DEFAULT_CONFIG, "cdtap"])
def test_the_ranks_end_with_equal_weights_which_are_saved(two, name):
    folder, _ = two
    first, second = (torch.load(folder / f"{name}{rank}.pth") for rank in "01")
    assert_close(first, second, atol=0, rtol=0)
    saved = load_file(folder / name / "adapter.safetensors")
    assert_close(first, {key: saved[key] for key in first}, atol=0, rtol=0)


def test_two_ranks_score_three_images_as_one_process_does(two, discs, monkeypatch):
    monkeypatch.setattr("mmengine.device.utils.DEVICE", "cpu")
    folder, metrics = two
    options = Options(folder / "one", discs, weights=str(folder / "sam.safetensors"))
    alone = run_test(DEFAULT_CONFIG, ADAPTER, options)
    assert alone["objects/AP50"] > 0.5
    assert metrics == [pytest.approx(alone, nan_ok=True, abs=1e-4)] * 2


def test_a_launcher_that_did_not_launch_is_named(fit, tmp_path):
    with pytest.raises(UserError, match="started by torchrun"):
        fit(tmp_path, launcher="pytorch")


@pytest.mark.parametrize(
    ("script", "before"), [("train", ["my config.py"]), ("test", ["my config.py", "a model"])]
)
def test_the_scripts_pass_their_arguments_on_whole(tmp_path, script, before):
    spy = tmp_path / "python"
    spy.write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    spy.chmod(0o755)
    tools = Path(__file__).parents[2] / "tools"
    command = [tools / f"dist_{script}.sh", *before, "2", "--data", "my data"]
    given = subprocess.check_output(command, env=os.environ | {"PYTHON": str(spy)}, text=True)
    expected = [str(tools / f"{script}.py"), *before, "--data", "my data", "--launcher", "pytorch"]
    assert given.splitlines()[-len(expected) :] == expected
    assert "--nproc-per-node=2" in given
