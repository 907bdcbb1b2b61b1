"""Adapt the Segment Anything Model from a few labelled images."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sam_peft.inference.predictor import Predictor

__version__ = "0.1.0"


def load(
    path: str | Path,
    weights: str | None = None,
    device: str | None = None,
    support: str | Path | None = None,
    cnn_weights: str | None = None,
) -> "Predictor":
    """The model in an adapter file.

    `weights` is a local file of the base weights, for a machine without a network. `device`
    defaults to CUDA or MPS where there is one. For a CDTAP model, `support` is a labelled folder
    whose classes it is to segment, and `cnn_weights` a local file of its ResNet.
    """
    from sam_peft.inference.predictor import Predictor

    return Predictor(path, weights, device, support, cnn_weights)
