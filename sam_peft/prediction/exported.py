"""Predicting with an exported model, in ONNX Runtime."""

import json
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from sam_peft.datasets.scale import WorkingScale
from sam_peft.errors import UserError
from sam_peft.formats.images import read_image
from sam_peft.formats.levels import Levels
from sam_peft.formats.records import legend_from
from sam_peft.inference.finder import Finder, ObjectStage
from sam_peft.inference.result import Result
from sam_peft.inference.tiling import Tiling
from sam_peft.models.heads.prompts import GridPrompts, PeakPrompts
from sam_peft.models.heads.suppression import MaskSuppression

SAMPLERS = {kind.__name__: kind for kind in (PeakPrompts, GridPrompts)}


def need_packages(*packages: str) -> None:
    if missing := [name for name in packages if find_spec(name) is None]:
        raise UserError(f"ONNX models need more packages: pip install {' '.join(missing)}")


def instances_file(path: Path) -> Path:
    """Where the instance head is kept, beside the file of the encoder and foreground head."""
    return path.with_suffix(".instances.onnx")


def _open(path: Path) -> tuple[Callable[..., list[Tensor]], dict[str, Any]]:
    """A function that runs the graph on named tensors, and the settings stored with it."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # torch needs the cores
    if not path.is_file():
        raise UserError(f"{path}: no such model file.")
    try:
        session = onnxruntime.InferenceSession(path, options)
        settings = json.loads(session.get_modelmeta().custom_metadata_map["sam_peft"])
    except Exception as error:
        raise UserError(f"{path}: damaged, or not written by `sam-peft export`.") from error

    def run(**inputs: Tensor | None) -> list[Tensor]:
        given = {name: x.contiguous().numpy() for name, x in inputs.items() if x is not None}
        return [torch.from_numpy(output) for output in session.run(None, given)]

    return run, settings


class ExportedPredictor:
    """What `sam_peft.load` returns for an `.onnx` file. It is called as `Predictor` is."""

    def __init__(self, path: str | Path) -> None:
        need_packages("onnxruntime")
        encode, settings = _open(Path(path))
        if "legend" not in settings:
            raise UserError(f"{path} is the second file of an export. Give the one beside it.")
        self.legend, self.notes = legend_from(settings["legend"]), settings["notes"]
        self.levels = Levels(*settings["levels"]) if settings.get("levels") else None
        self.identity, stage = settings["identity"], None
        if fields := settings.get("objects"):
            decode, own = _open(instances_file(Path(path)))
            if own["identity"] != self.identity:
                raise UserError(f"{instances_file(Path(path))} is of another model than {path}.")
            kind, arguments = fields.pop("sampler")
            stage = ObjectStage(
                lambda embedding, detail, points: decode(
                    embedding=embedding, detail=detail, points=points
                ),
                SAMPLERS[kind](**arguments),
                MaskSuppression(**fields.pop("suppression")),
                **fields,
            )
        scale, tiling = (
            WorkingScale(**settings["scale"]),
            Tiling(**settings["tiling"] | {"batch": 1, "workers": 1}),
        )
        self._finder = Finder(self.legend, scale, tiling, lambda tile: encode(tile=tile), stage)

    def __call__(
        self, image: str | Path | np.ndarray | Image, scale: float | None = None
    ) -> Result:
        return self._finder.segment(read_image(image, self.levels), scale)
