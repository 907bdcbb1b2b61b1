"""Additive visual prompt tuning."""

import torch
from torch import Tensor, nn

from sam_peft.models.adapters.protocol import Adapter
from sam_peft.models.sam.encoder import central_slice
from sam_peft.registry import MODELS


@MODELS.register_module()
class VPT(Adapter):
    """A learnt vector for each token position, added to a block's input.

    On every block this is deep VPT; with `blocks=[0]`, shallow. The vectors lie on `grid` x `grid`
    tokens, a training crop's side over 16, and serve other sizes as SAM's position table does.
    """

    points = ("input",)

    def __init__(self, dim: int, grid: int = 14) -> None:
        super().__init__()
        self.prompts = nn.Parameter(torch.zeros(1, grid, grid, dim))

    def forward(self, value: Tensor, source: Tensor) -> Tensor:
        return value + central_slice(self.prompts, *value.shape[1:3])
