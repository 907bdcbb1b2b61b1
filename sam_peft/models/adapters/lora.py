"""Low-rank adaptation of the query and value projections."""

import torch
from torch import Tensor, nn

from sam_peft.models.adapters.protocol import Adapter
from sam_peft.registry import MODELS


@MODELS.register_module()
class LoRA(Adapter):
    """W x + (alpha / rank) B A x for Q and for V; K is left alone. B starts at zero."""

    points = ("qkv",)

    def __init__(self, dim: int, rank: int = 8, alpha: float | None = None) -> None:
        super().__init__()
        self.gain = (alpha or rank) / rank
        self.down = nn.Linear(dim, 2 * rank, bias=False)
        self.up_query = nn.Parameter(torch.zeros(dim, rank))
        self.up_value = nn.Parameter(torch.zeros(dim, rank))

    def forward(self, value: Tensor, source: Tensor) -> Tensor:
        no_key = self.up_query.new_zeros(len(self.up_query), 0)
        up = torch.block_diag(self.up_query, no_key, self.up_value)
        low = self.down(source).flatten(0, 2)
        return torch.addmm(value.flatten(0, 2), low, up.T, alpha=self.gain).view_as(value)
