"""Reading a config, and applying the options that the commands share."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmengine.config import Config

import sam_peft.plugin
from sam_peft.errors import UserError
from sam_peft.registry import DATASETS, MODELS, SCOPE

DEFAULT_CONFIG = "dsga_lora"


def config_folder() -> Path:
    """The shipped configs: inside an installed package, or beside it in a checkout."""
    package = Path(sam_peft.__file__).parent
    installed = package / ".mim" / "configs"
    return installed if installed.is_dir() else package.parent / "configs"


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
    labels: str | None = None
    weights: str | None = None
    launcher: str = "none"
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


def load_config(name: str | Path, options: Options) -> Config:
    path = find_config(name)
    try:
        config = Config.fromfile(path)
        config.merge_from_dict(options.cfg_options)
    except (OSError, SyntaxError, KeyError, TypeError, NameError) as error:
        raise UserError(f"{path}: {error}") from error
    config.work_dir = str(options.work_dir or config.get("work_dir", f"work_dirs/{path.stem}"))
    config.launcher = options.launcher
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
    shared = {"data_root": options.data, "task": options.task, "labels": options.labels}
    for dataset in datasets.values():
        dataset.update({key: str(value) for key, value in shared.items() if value is not None})
    if "train" in datasets:
        datasets["train"].setdefault("seed", config.get("randomness", {}).get("seed") or 0)
        if options.shots is not None:
            datasets["train"]["shots"] = options.shots
    return config
