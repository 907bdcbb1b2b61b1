"""A model as ONNX files, and predicting with those in ONNX Runtime."""

import hashlib
import json
import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.export import Dim

from sam_peft.datasets.scale import WorkingScale
from sam_peft.engine.adapter_file import build_model, read_adapter
from sam_peft.errors import UserError
from sam_peft.formats.atomic import atomic_path
from sam_peft.formats.images import read_image
from sam_peft.formats.records import legend_from
from sam_peft.inference.finder import Finder, ObjectStage
from sam_peft.inference.result import Result
from sam_peft.inference.tiling import Tiling
from sam_peft.models.heads.prompts import GridPrompts, PeakPrompts
from sam_peft.models.heads.suppression import MaskSuppression
from sam_peft.models.segmentors.adapted_sam import AdaptedSAM

_SAMPLERS = {kind.__name__: kind for kind in (PeakPrompts, GridPrompts)}
_MOST_BYTES = 2_000_000_000  # what one ONNX file holds


def _need(*packages: str) -> None:
    if missing := [name for name in packages if find_spec(name) is None]:
        raise UserError(f"ONNX models need more packages: pip install {' '.join(missing)}")


def instances_file(path: Path) -> Path:
    """Where the instance head is kept, beside the file of the encoder and foreground head."""
    return path.with_suffix(".instances.onnx")


class _Graph(nn.Module):
    def __init__(self, model: nn.Module, function: Callable[..., Sequence[Tensor]]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        return self.function(*inputs)


def _write(
    graph: _Graph,
    inputs: dict[str, tuple[Tensor, dict[int, Any]]],
    outputs: list[str],
    settings: dict[str, Any],
    path: Path,
) -> None:
    """`inputs` has an example and the free dimensions of each."""
    examples, free = map(list, zip(*inputs.values(), strict=True))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            graph.eval(),
            (examples,),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=(free,),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props["sam_peft"] = json.dumps(settings)
    with atomic_path(path) as partial:
        program.save(partial, external_data=False)


def export(adapter_path: str | Path, out: str | Path, weights: str | None = None) -> list[Path]:
    """Write the model in an adapter file as ONNX, base weights included. Returns the files."""
    _need("onnx", "onnxscript")
    out, adapter = Path(out), read_adapter(adapter_path)
    if out.suffix.lower() != ".onnx":
        raise UserError(f"{out}: the name of an exported model ends in .onnx.")
    model = build_model(adapter, **{"weights": weights} if weights else {})
    if not isinstance(model, AdaptedSAM):
        raise UserError(f"{adapter_path}: a model that works from a support set is not exported.")
    if sum(parameter.nbytes for parameter in model.parameters()) > _MOST_BYTES:
        raise UserError(f"{adapter_path}: over the 2 GB of an ONNX file. Use ViT-B or ViT-L.")

    finder = model.finder()
    contents = b"".join(tensor.numpy().tobytes() for tensor in adapter.tensors.values())
    settings: dict[str, Any] = {
        "identity": hashlib.sha256(json.dumps(adapter.config).encode() + contents).hexdigest(),
        "notes": adapter.notes,
        **{name: asdict(getattr(finder, name)) for name in ("legend", "scale", "tiling")},
    }
    outputs, files = ["logits"], [out]
    if (stage := finder.objects) is not None:
        sampler: Any = stage.sampler
        if type(sampler).__name__ not in _SAMPLERS:
            raise UserError(f"{adapter_path}: only {' and '.join(_SAMPLERS)} are exported.")
        settings["objects"] = {
            "sampler": [type(sampler).__name__, asdict(sampler)],
            "suppression": vars(stage.suppression),
            **{
                name: getattr(stage, name)
                for name in ("windows", "threshold", "second_look", "glance")
            },
        }
        dim, free = model.backbone.embedding_dim, dict.fromkeys((0, 2, 3), Dim.DYNAMIC)
        inputs = {
            "points": (torch.zeros(2, 2), {0: Dim.DYNAMIC}),
            "embedding": (torch.zeros(2, dim, 5, 6), free),
        }
        if model.fusion is not None:
            inputs["detail"] = torch.zeros(2, dim // 8, 20, 24), free
        outputs += list(inputs)[1:]
        head = _Graph(
            model.get_submodule("instance_head"),
            lambda points, embedding, detail=None: stage.decode(embedding, detail, points),
        )
        files.append(instances_file(out))
        _write(head, inputs, ["masks", "quality"], {"identity": settings["identity"]}, files[1])
    tiles = torch.zeros(1, 3, finder.tiling.size, finder.tiling.size, dtype=torch.uint8)
    _write(_Graph(model, model.encode_tiles), {"tile": (tiles, {})}, outputs, settings, out)
    return files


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
        _need("onnxruntime")
        encode, settings = _open(Path(path))
        self.legend, self.notes = legend_from(settings["legend"]), settings["notes"]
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
                _SAMPLERS[kind](**arguments),
                MaskSuppression(**fields.pop("suppression")),
                **fields,
            )
        scale, tiling = (
            WorkingScale(**settings["scale"]),
            Tiling(**settings["tiling"] | {"batch": 1}),
        )
        self._finder = Finder(self.legend, scale, tiling, lambda tile: encode(tile=tile), stage)

    def __call__(
        self, image: str | Path | np.ndarray | Image, scale: float | None = None
    ) -> Result:
        return self._finder.segment(read_image(image), scale)
