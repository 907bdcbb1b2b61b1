"""The adapter file: a whole model less its frozen base, as safetensors."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_args

from mmengine.runner import CheckpointLoader
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

import sam_peft
from sam_peft.datasets.annotations import class_meta
from sam_peft.engine.vetting import Allowance, config_fault, state_fault
from sam_peft.errors import UserError
from sam_peft.formats.atomic import atomic_path
from sam_peft.formats.records import Task, legend_from
from sam_peft.models.segmentors.base import Segmentor
from sam_peft.registry import build_part

FORMAT_VERSION = 1
FILE_NAME = "adapter.safetensors"
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError)


@dataclass
class AdapterFile:
    path: Path
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    notes: list[str]
    run: dict[str, Any] | None = None

    def identity(self) -> str:
        """A hash that differs between models that may predict differently."""
        return hashlib.sha256(json.dumps(self.config).encode() + save(self.tensors)).hexdigest()


def write_adapter(
    path: Path,
    model: Segmentor,
    config: Mapping[str, Any],
    notes: Sequence[str] = (),
    run: Mapping[str, Any] | None = None,
) -> None:
    """Save `model`, which `config` builds. `run` identifies the training run."""
    metadata = {
        "format": "sam_peft",
        "format_version": str(FORMAT_VERSION),
        "written_by": f"sam_peft {sam_peft.__version__}",
        "model": json.dumps({**config, "legend": asdict(model.legend)}),
        "classes": json.dumps(model.legend.classes),
        "base_weights": model.backbone.weights.identity,
        "notes": json.dumps(list(notes)),
        "run": json.dumps(run),
    }
    tensors = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    with atomic_path(path) as partial:
        partial.write_bytes(save(tensors, metadata))


def _texts(values: Any) -> list[str]:
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise ValueError("a list of texts holds something else")
    return values


def _parse(path: Path) -> AdapterFile:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        if metadata.get("format") != "sam_peft":
            raise UserError(f"{path}: not an adapter file of sam_peft.")
        if (version := int(metadata["format_version"])) > FORMAT_VERSION:
            raise UserError(
                f"{path}: format {version} is newer than this sam_peft reads ({FORMAT_VERSION}). "
                "Upgrade sam_peft."
            )
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    config, notes = json.loads(metadata["model"]), _texts(json.loads(metadata["notes"]))
    legend = legend_from(config["legend"])
    if legend.task not in get_args(Task) or not _texts(config["legend"]["classes"]):
        raise ValueError("its legend has no task or no classes")
    if fault := config_fault(config) or state_fault(tensors):
        raise UserError(f"{path}: refused, because {fault}.")
    return AdapterFile(path, config, tensors, notes, json.loads(metadata.get("run", "null")))


def read_adapter(path: str | Path) -> AdapterFile:
    """The vetted contents of an adapter file, or of the one in a work folder."""
    path = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
    if not path.is_file():
        raise UserError(f"{path}: no such model file.")
    if path.suffix == ".pth":
        raise UserError(f"{path}: not an adapter file. Give the work folder's {FILE_NAME}.")
    try:
        return _parse(path)
    except (SafetensorError, *_MALFORMED) as error:
        raise UserError(f"{path}: damaged, cut short or not an adapter file ({error}).") from error


def build_model(adapter: AdapterFile, **backbone: Any) -> Segmentor:
    """The saved model, ready to predict. `backbone` overrides fields such as `weights`."""
    try:
        config = {**adapter.config, "backbone": {**adapter.config["backbone"], **backbone}}
        with Allowance(adapter.path):
            model = build_part(config)
        model.load_state_dict(adapter.tensors)
    except _MALFORMED as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{adapter.path}: its model cannot be built: {cause}") from error
    return model.eval()


@CheckpointLoader.register_scheme(r".*\.safetensors$", force=True)
def load_from_adapter(filename: str, map_location: Any = None) -> dict[str, Any]:
    """Lets every loader of MMEngine, mmseg and mmdet take an adapter file."""
    adapter = read_adapter(filename)
    legend = legend_from(adapter.config["legend"])
    # mmseg reads the keys as they are; mmdet lowers their case, so that the later ones win.
    for_mmdet = {key.upper(): value for key, value in class_meta(legend, False).items()}
    meta = {"dataset_meta": class_meta(legend, True) | for_mmdet}
    return {"state_dict": adapter.tensors, "meta": meta}
