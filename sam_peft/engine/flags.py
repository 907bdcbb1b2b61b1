"""What the usual flags of OpenMMLab's `train.py` and `test.py` do to a config."""

import logging
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.device import get_device

from sam_peft.errors import UserError
from sam_peft.registry import DATASETS

log = logging.getLogger(__name__)


@dataclass
class Outputs:
    """The `--out`, `--show-dir`, `--show` and `--wait-time` of a test."""

    out: str | None = None
    show_dir: str | None = None
    show: bool = False
    wait_time: float = 2.0


def use_amp(config: Config, ours: bool) -> None:
    if ours:
        config.model.precision = "auto"
    elif get_device() in ("cpu", "mps"):
        log.warning("--amp is left out: MMEngine's mixed precision needs a GPU.")
    elif config.optim_wrapper.get("type", "OptimWrapper") == "OptimWrapper":
        config.optim_wrapper.update(type="AmpOptimWrapper", loss_scale="dynamic")


def _parts(config: Any) -> Iterator[dict[str, Any]]:
    if isinstance(config, dict):
        yield config
        config = list(config.values())
    for part in config if isinstance(config, list | tuple) else ():
        yield from _parts(part)


def count_classes(model: dict[str, Any], dataset: dict[str, Any]) -> None:
    """Set every `num_classes` in a model of mmseg or mmdet to that of a data set of ours."""
    count = len(DATASETS.build({**dataset, "pipeline": ()}).metainfo["classes"])
    for part in _parts(model):
        if "num_classes" in part:
            part["num_classes"] = count


def use_tta(config: Config) -> None:
    if "tta_model" not in config or "tta_pipeline" not in config:
        raise UserError(f"{config.filename}: --tta needs a tta_model and a tta_pipeline.")
    config.test_dataloader.dataset.pipeline = config.tta_pipeline
    config.model = {**config.tta_model, "module": deepcopy(config.model)}


def draw_predictions(config: Config, outputs: Outputs) -> None:
    """Switch on the config's visualisation hook."""
    hook = config.get("default_hooks", {}).get("visualization")
    if hook is None:
        raise UserError(f"{config.filename}: showing needs default_hooks.visualization.")
    hook.update(draw=True, show=outputs.show, wait_time=outputs.wait_time)
    if hook["type"].endswith("SegVisualizationHook"):
        hook["interval"] = 1  # by default it would draw one image in fifty
    if outputs.show_dir and hook["type"].endswith("DetVisualizationHook"):
        # It keeps the images' own names, so a folder of its own keeps it from replacing them.
        hook["test_out_dir"] = str(Path(outputs.show_dir, "vis_data").resolve())
    elif outputs.show_dir:
        config.merge_from_dict({"visualizer.save_dir": outputs.show_dir})


def listed_metrics(config: Config) -> list[dict[str, Any]]:
    metrics = config.test_evaluator
    return list(metrics) if isinstance(metrics, list | tuple) else [metrics]


def save_predictions(config: Config, out: str) -> None:
    """`--out` as the model's own library means it: mmdet's pickle file, or mmseg's folder."""
    metrics = listed_metrics(config)
    if config.get("default_scope") == "mmdet":
        metrics.append({"type": "DumpDetResults", "out_file_path": out})
    elif any(Path(out).glob("*.png")):
        raise UserError(f"{out} holds PNG files, which predictions could replace. Give another.")
    else:
        metrics[0]["output_dir"] = out
    config.test_evaluator = metrics
