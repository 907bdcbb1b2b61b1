"""Writing a model as ONNX files."""

import json
import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from sam_peft.engine.adapter_file import build_model, read_adapter
from sam_peft.errors import UserError
from sam_peft.formats.atomic import atomic_path
from sam_peft.models.segmentors.adapted_sam import AdaptedSAM
from sam_peft.prediction.exported import SAMPLERS, instances_file, need_packages

_MOST_BYTES = 2_000_000_000  # what one ONNX file holds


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
    for name in "torch.onnx", "onnxscript":
        logging.getLogger(name).setLevel(logging.ERROR)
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
    need_packages("onnx", "onnxscript")
    out, adapter = Path(out), read_adapter(adapter_path)
    if out.suffix.lower() != ".onnx":
        raise UserError(f"{out}: the name of an exported model ends in .onnx.")
    model = build_model(adapter, **{"weights": weights} if weights else {})
    if not isinstance(model, AdaptedSAM):
        raise UserError(f"{adapter_path}: a model that works from a support set is not exported.")
    if sum(parameter.nbytes for parameter in model.parameters()) > _MOST_BYTES:
        raise UserError(f"{adapter_path}: over the 2 GB of an ONNX file. Use ViT-B or ViT-L.")

    finder = model.finder()
    settings: dict[str, Any] = {
        "identity": adapter.identity(),
        "notes": adapter.notes,
        "levels": model.sample_levels,
        **{name: asdict(getattr(finder, name)) for name in ("legend", "scale", "tiling")},
    }
    outputs, files = ["logits"], [out]
    if (stage := finder.objects) is not None:
        sampler: Any = stage.sampler
        if type(sampler).__name__ not in SAMPLERS:
            raise UserError(f"{adapter_path}: only {' and '.join(SAMPLERS)} are exported.")
        settings["objects"] = {k: v for k, v in vars(stage).items() if k != "decode"} | {
            "sampler": [type(sampler).__name__, asdict(sampler)],
            "suppression": vars(stage.suppression),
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
