"""From a pipeline's BGR images to SAM's input."""

from typing import Any

import torch
from mmengine.model import BaseDataPreprocessor
from torch import Tensor

from sam_peft.registry import MODELS


@MODELS.register_module()
class SAMPreprocessor(BaseDataPreprocessor):
    """Turns BGR to RGB. Images stay uint8 until `normalise`, which sees one batch of tiles."""

    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor([123.675, 116.28, 103.53])[:, None, None], False)
        self.register_buffer("std", torch.tensor([58.395, 57.12, 57.375])[:, None, None], False)

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        samples = data.get("data_samples")
        return {
            "inputs": [image.flip(0) for image in data["inputs"]],
            "data_samples": self.cast_data(samples) if training else samples,
        }

    def normalise(self, images: Tensor) -> Tensor:
        """RGB (B, 3, H, W) from 0 to 255, on any device, to SAM's input on the model's."""
        return (images.to(self.mean.device) - self.mean) / self.std
