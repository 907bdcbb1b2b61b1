import signal
from unittest.mock import patch
from uuid import uuid4

import pytest
from mmengine.hooks import Hook
from safetensors.torch import load_file

from sam_peft.engine.configs import DEFAULT_CONFIG, Options, load_config
from sam_peft.engine.hooks import close_hooks
from sam_peft.engine.runner import build_runner
from sam_peft.registry import HOOKS


class Crash(Exception):
    pass


@HOOKS.register_module(force=True)
class Accident(Hook):
    """Strikes before step `at`, counted from 0: a crash, or a signal by its name."""

    def __init__(self, at, kind="crash"):
        self.at, self.kind = at, kind

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == self.at:
            if self.kind == "crash":
                raise Crash
            for _ in range(2):  # as `timeout` does: to the process, and to its group
                signal.raise_signal(getattr(signal, self.kind))


@pytest.fixture(scope="session")
def options(tiny_sam, discs):
    """The options of a run of `steps` with a checkpoint every second step."""

    def make(folder, steps=5, settings=(), objects=True, **given):
        settings = {"default_hooks.checkpoint.interval": 2, "quiet": True} | dict(settings)
        settings |= {"train_cfg.max_iters": steps} if steps else {}
        if objects:  # an untrained model proposes hundreds of prompts, which is slow
            settings["model.instance_head.sampler.threshold"] = 0.9
        given = {"data": discs, "weights": tiny_sam} | given
        return Options(folder, cfg_options=settings, **given)

    return make


@pytest.fixture(scope="session")
def fit(options):
    """Trains without scoring, and gives the adapter's tensors, or None after the `accident`.

    It trains on the CPU unless told otherwise, since a GPU's sums differ from run to run.
    """

    def on(folder, device="cpu", **given):
        with patch("mmengine.device.utils.DEVICE", device):
            return run(folder, **given)

    def run(folder, resume=False, accident=None, name=DEFAULT_CONFIG, build=build_runner, **given):
        config = load_config(name, options(folder, **given))
        config.resume = resume
        config.experiment_name = config.visualizer.name = uuid4().hex  # each run its own log
        if accident is None:
            build(config).train()
            return load_file(folder / "adapter.safetensors")
        config.custom_hooks.append({"type": "Accident", **accident})
        runner = build(config)
        with pytest.raises(KeyboardInterrupt if "kind" in accident else Crash):
            runner.train()
        if build is not build_runner:  # the stock runner leaves this to the end of the process
            close_hooks(runner)

    return on


@pytest.fixture(scope="session")
def finished(fit, tmp_path_factory):
    """The work folder of an unbroken run. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("finished")
    fit(folder)
    return folder


@pytest.fixture(scope="session")
def unbroken(finished):
    return {k: v.clone() for k, v in load_file(finished / "adapter.safetensors").items()}


@pytest.fixture(scope="session")
def cdtap(tiny_resnet):
    """The arguments of `fit` for the second paper's model."""
    settings = {"model.cnn.weights": tiny_resnet, "train_dataloader.dataset.views": 6}
    return {"name": "cdtap", "settings": settings, "objects": False}
