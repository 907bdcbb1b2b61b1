"""Reading a config, and applying the options that the commands share."""

import difflib
import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.runner import Runner

import sam_peft.plugin  # noqa: F401
from sam_peft.engine.flags import count_classes, use_amp
from sam_peft.errors import UserError
from sam_peft.patches import config_folder
from sam_peft.registry import DATASETS, MODELS, SCOPE

DEFAULT_CONFIG = "dsga_lora"
# What building a part from wrong settings raises.
CONFIG_ERRORS = (TypeError, KeyError, ValueError, AssertionError, AttributeError, IndexError)
_TOP_LEVEL = {"quiet", "must_learn", "overwrite", "custom_imports", "runner_type", "compile"}
_TOP_LEVEL |= {"model_wrapper_cfg", "find_unused_parameters", "activation_checkpointing"}
_TOP_LEVEL |= {"sync_bn", "efficient_conv_bn_eval", *inspect.signature(Runner).parameters}


def find_config(name: str | Path) -> Path:
    """A config file, or a shipped one by name, such as `dsga_lora` or `paper/dsga_lora`."""
    folder, stem = config_folder(), str(name).removesuffix(".py")
    for path in Path(name), folder / f"{stem}.py", folder / stem / f"{stem}.py":
        if path.is_file():
            return path
    names = ", ".join(sorted(path.stem for path in folder.glob("*.py")))
    raise UserError(f"{name}: no such config. Give a file, or a name from {folder}: {names}.")


@dataclass
class Options:
    """What the command line can say of a run. None leaves the config's own value."""

    work_dir: str | Path | None = None
    data: str | Path | None = None
    shots: int | None = None
    seed: int | None = None
    task: str | None = None
    labels: str | list[str] | None = None
    weights: str | None = None
    launcher: str = "none"
    overwrite: bool = False
    amp: bool = False
    auto_scale_lr: bool = False
    cfg_options: dict[str, Any] = field(default_factory=dict)


def is_ours(config: dict[str, Any], registry: Any = MODELS) -> bool:
    """Whether `config` names a part of this plugin."""
    return str(config.get("type")).removeprefix(f"{SCOPE}.") in registry.module_dict


def own_datasets(config: Config) -> Iterator[tuple[str, dict[str, Any]]]:
    for split in "train", "val", "test":
        dataset = (config.get(f"{split}_dataloader") or {}).get("dataset", {})
        if is_ours(dataset, DATASETS):
            yield split, dataset


def resolve_weights(weights: str) -> str:
    """A file's absolute path, so that the saved model works from any folder; or a name."""
    return str(Path(weights).resolve()) if Path(weights).is_file() else weights


def wrong_config(config: Config, error: Exception) -> UserError:
    text = str(error.args[0]) if isinstance(error, KeyError) and error.args else str(error)
    cause = text.partition("\n")[0].partition(" Please check whether")[0]
    return UserError(
        f"{config.filename}: a setting here or in --cfg-options is wrong: "
        f"{cause[:300] or type(error).__name__}"
    )


@contextmanager
def building(config: Config) -> Iterator[None]:
    """Round the building of parts, where an error means a wrong setting."""
    try:
        yield
    except CONFIG_ERRORS as error:
        raise wrong_config(config, error) from error


def _settings(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield f"{prefix}{key}", value
        if isinstance(value, Mapping):
            yield from _settings(value, f"{prefix}{key}.")


def _check_overrides(config: Config, overrides: Mapping[str, Any]) -> None:
    """Refuse a key that MMEngine would take and never read, and a word in place of a number."""
    known = dict(_settings(config.to_dict()))
    for key, value in overrides.items():
        if key.partition(".")[0] not in known.keys() | _TOP_LEVEL:
            near = [name for name in known if name.endswith(f".{key}")]
            near += difflib.get_close_matches(key, known.keys() | _TOP_LEVEL)
            advice = f" Did you mean {near[0]}?" if near else ""
            raise UserError(f"--cfg-options: there is no setting {key}.{advice}")
        if type(known.get(key)) in (int, float) and isinstance(value, str):
            raise UserError(f"--cfg-options: {key} takes a number, not '{value}'.")
        if isinstance(known.get(key), Mapping) and isinstance(value, str | int | float):
            raise UserError(f"--cfg-options: {key} is a group of settings. Give {key}.NAME=VALUE.")
        table, _, name = key.rpartition(".")
        grouped = str(known.get("optim_wrapper.constructor")).endswith("RateGroups")
        if grouped and table == "optim_wrapper.paramwise_cfg" and key not in known:
            config.optim_wrapper.required = [*config.optim_wrapper.get("required", ()), name]
        if key in ("train_cfg.max_iters", "train_cfg.max_epochs") and not (value or 0) > 0:
            raise UserError(f"--cfg-options: {key} must be 1 or more, not {value}.")


def load_config(name: str | Path, options: Options) -> Config:
    path = find_config(name)
    try:
        config = Config.fromfile(path)
        _check_overrides(config, options.cfg_options)
        config.merge_from_dict(options.cfg_options)
    except (OSError, SyntaxError, NameError, ImportError, *CONFIG_ERRORS) as error:
        raise UserError(f"{path}: {error}") from error
    config.work_dir = str(options.work_dir or config.get("work_dir", f"work_dirs/{path.stem}"))
    under_torchrun = options.launcher == "none" and int(os.environ.get("WORLD_SIZE", 1)) > 1
    config.launcher = "pytorch" if under_torchrun else options.launcher
    config.overwrite = options.overwrite or options.cfg_options.get("overwrite", False)
    if options.seed is not None:
        if not 0 <= options.seed < 1 << 31:
            raise UserError(f"--seed must be from 0 to {(1 << 31) - 1}, not {options.seed}.")
        config.merge_from_dict({"randomness.seed": options.seed})
    backbone = config.model.get("backbone", {})
    if is_ours(backbone):
        backbone["weights"] = resolve_weights(options.weights or backbone.get("weights", "vit_b"))

    datasets = dict(own_datasets(config))
    if not datasets and (options.data or options.shots):
        raise UserError(f"{path}: --data and --shots need a config with a data set of sam_peft.")
    root = None if options.data is None else str(options.data)
    shared = {"data_root": root, "task": options.task, "labels": options.labels}
    for dataset in datasets.values():
        dataset.update({key: value for key, value in shared.items() if value is not None})
    if "train" in datasets:
        datasets["train"].setdefault("seed", config.get("randomness", {}).get("seed") or 0)
        seed = options.cfg_options.get("train_dataloader.dataset.seed", options.seed)
        given = {"seed": seed, "shots": options.shots}
        datasets["train"].update({key: value for key, value in given.items() if value is not None})
        if options.data and not is_ours(config.model):
            count_classes(config.model, datasets["train"])
    if options.amp:
        use_amp(config, is_ours(config.model))
    if options.auto_scale_lr:
        config.merge_from_dict({"auto_scale_lr.enable": True})
    return config
