"""Adapt the Segment Anything Model from a few labelled images."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sam_peft.prediction.exported import ExportedPredictor
    from sam_peft.prediction.predictor import Predictor

__version__ = "0.2.0"


def load(
    path: str | Path,
    weights: str | None = None,
    device: str | None = None,
    support: str | Path | None = None,
    cnn_weights: str | None = None,
    precision: str | None = None,
    support_scale: float | None = None,
) -> "Predictor | ExportedPredictor":
    """The model in an adapter file, or in an `.onnx` file that `sam-peft export` wrote.

    `weights` is a local file of the base weights, for a machine without a network. `device`
    defaults to CUDA or MPS where there is one. For a CDTAP model, `support` is a labelled folder
    whose classes it is to segment, and `cnn_weights` a local file of its ResNet. `precision`
    replaces the model's own: `auto`, `float32`, `bfloat16` or `int8`. `support_scale` resizes the
    support, as `scale` does an image.
    """
    if Path(path).suffix.lower() == ".onnx":
        from sam_peft.errors import UserError
        from sam_peft.prediction.exported import ExportedPredictor

        if support is not None:
            raise UserError(f"{path}: --support needs the adapter file of a CDTAP model.")
        if precision not in (None, "auto", "float32"):
            raise UserError(f"{path}: an exported model computes in float32, not {precision}.")
        return ExportedPredictor(path)

    from sam_peft.prediction.predictor import Predictor

    return Predictor(path, weights, device, support, cnn_weights, precision, support_scale)
