"""MMEngine's `Runner`, as the commands of this package use it."""

import itertools
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from copy import deepcopy
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import is_distributed, is_main_process
from mmengine.logging import MMLogger
from mmengine.runner import Runner
from torch import nn

from sam_peft.engine.configs import CONFIG_ERRORS, building, wrong_config
from sam_peft.engine.distributed import check_launched, join_on_cpu
from sam_peft.engine.hooks import close_hooks
from sam_peft.engine.vetting import Allowance
from sam_peft.errors import UserError
from sam_peft.formats.atomic import write_text
from sam_peft.registry import RUNNERS

_ONE_RUN_ONLY = "overwrite", "resume", "must_learn", "experiment_name"
_serial = itertools.count(1)


class SafeRunner(Runner):
    """Adds what no hook can: several processes on CPU, `quiet=True`, and clean failures."""

    _stepping = False

    def setup_env(self, env_cfg: dict) -> None:
        if self.distributed and not is_distributed():
            check_launched(self.launcher)
            warnings.filterwarnings("ignore", "Setting MKL_NUM|`broadcast_buffers` is deprecated")
            if get_device() == "cpu":
                join_on_cpu(self.launcher)
        super().setup_env(env_cfg)

    def build_model(self, model: nn.Module | dict) -> nn.Module:
        """A test may have taken the model's config from the adapter file that it loads."""
        source = Path(self._load_from or "")
        if source.suffix != ".safetensors" or not source.is_file():
            return super().build_model(model)
        with Allowance(source):
            return super().build_model(model)

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        if not any(parameter.requires_grad for parameter in model.parameters()):
            return model.to(get_device())  # torch refuses to distribute it
        if self.distributed and get_device() == "cpu":
            model_wrapper_cfg = {"device_ids": None} | dict(
                model_wrapper_cfg
                or {
                    "broadcast_buffers": False,
                    "find_unused_parameters": self.cfg.get("find_unused_parameters", False),
                }
            )
        return super().wrap_model(model_wrapper_cfg, model)

    def build_logger(self, *arguments: Any, **named: Any) -> MMLogger:
        logger = super().build_logger(*arguments, **named)
        for handler in logger.handlers:
            if self.cfg.get("quiet") and not isinstance(handler, logging.FileHandler):
                handler.setLevel(logging.ERROR)
        return logger

    def _log_env(self, env_cfg: dict) -> None:
        """MMEngine asks a shell for the compiler's version, which complains if there is none."""
        terminal = os.dup(2)
        try:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), 2)
            super()._log_env(env_cfg)
        finally:
            os.dup2(terminal, 2)
            os.close(terminal)

    def load_or_resume(self) -> None:
        with redirect_stdout(None if self.cfg.get("quiet") else sys.stdout):  # its loader prints
            try:
                super().load_or_resume()
            except (UnpicklingError, RuntimeError, EOFError) as error:
                raise UserError(
                    f"{self._load_from}: damaged, or not a checkpoint of tensors and plain values "
                    f"({type(error).__name__})."
                ) from error

    def dump_config(self) -> None:
        """Put off to `call_hook`, so that a refused run leaves the earlier run's copy alone."""

    def call_hook(self, fn_name: str, **kwargs: Any) -> None:
        self._stepping |= fn_name.endswith("_iter")
        super().call_hook(fn_name, **kwargs)
        if fn_name == "before_train" and is_main_process():
            source = Path(self.cfg.filename or "config.py")
            if (copy := Path(self.work_dir, source.name)).resolve() != source.resolve():
                lasting = {k: v for k, v in self.cfg.to_dict().items() if k not in _ONE_RUN_ONLY}
                write_text(copy, Config(lasting).pretty_text)

    def train(self) -> nn.Module:
        with self._running():
            return super().train()

    def test(self) -> dict:
        with self._running():
            return super().test()

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            yield
        except CONFIG_ERRORS as error:
            if self._stepping:
                raise
            raise wrong_config(self.cfg, error) from error
        finally:
            close_hooks(self)


def build_runner(config: Config) -> Runner:
    """The runner of `config`, with safe checkpoints also where it asks for MMEngine's own."""
    config = deepcopy(config)
    # MMEngine finds a run's log, messages and visualiser by name, which two runs could share.
    name = config.get("experiment_name") or Path(config.filename or "run").stem
    config.experiment_name = f"{name}_{next(_serial)}"
    if config.get("visualizer"):
        config.visualizer.name = config.experiment_name
    hook = (config.get("default_hooks") or {}).get("checkpoint") or {}
    if hook.get("type") == "CheckpointHook" and "://" not in str(hook.get("out_dir")):
        config.merge_from_dict({"default_hooks.checkpoint.type": "sam_peft.SafeCheckpointHook"})
    with building(config):
        return RUNNERS.build(config) if "runner_type" in config else SafeRunner.from_cfg(config)
