"""Building MMEngine's `Runner` for a config."""

from mmengine.config import Config
from mmengine.runner import Runner

from sam_peft.registry import RUNNERS


def build_runner(config: Config) -> Runner:
    return RUNNERS.build(config) if "runner_type" in config else Runner.from_cfg(config)
