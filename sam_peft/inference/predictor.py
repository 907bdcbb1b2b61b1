"""A trained model, ready to be called on images."""

import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from mmengine.device import get_device
from safetensors.torch import save

from sam_peft.engine.adapter_file import build_model, read_adapter
from sam_peft.formats.images import read_image
from sam_peft.inference.result import Result

if TYPE_CHECKING:
    from PIL.Image import Image


class Predictor:
    """What `sam_peft.load` returns. `module` is the torch model."""

    def __init__(
        self, path: str | Path, weights: str | None = None, device: str | None = None
    ) -> None:
        adapter = read_adapter(path)
        backbone = {"weights": str(weights)} if weights else {}
        self.module = build_model(adapter, **backbone).to(device or get_device())
        self.legend, self.notes = self.module.legend, adapter.notes
        contents = json.dumps(adapter.config).encode() + save(adapter.tensors)
        self.identity = hashlib.sha256(contents).hexdigest()

    def __call__(
        self, image: "str | Path | np.ndarray | Image", scale: float | None = None
    ) -> Result:
        """Segment a path, an RGB array or a PIL image.

        `scale` resizes it first: 0.5 suits a photo with twice the training photos' resolution.
        """
        return self.module.segment(read_image(image), scale)
