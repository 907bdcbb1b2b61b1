"""Low-rank adaptation of the query and value projections, or of a whole block."""

import torch
from torch import Tensor, nn

from sam_peft.models.adapters.protocol import Adapter, Point, WeightAdapter, add_low_rank
from sam_peft.registry import MODELS

_MLP_RATIO = 4  # in every SAM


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
        up = _without_key(self.up_query, self.up_value)
        return add_low_rank(value, source, up, self.down.weight, self.gain)


@MODELS.register_module()
class FullLoRA(WeightAdapter):
    """`LoRA` on Q and V, on the attention's output projection, and on both layers of the MLP."""

    points = "qkv", "proj", "lin1", "lin2"

    def __init__(self, dim: int, point: Point, rank: int = 8, alpha: float | None = None) -> None:
        super().__init__()
        self.gain = (alpha or rank) / rank
        inputs, outputs = (_MLP_RATIO * dim if point == wide else dim for wide in ("lin2", "lin1"))
        self.paired = point == "qkv"
        ranks = 2 * rank if self.paired else rank
        self.down = nn.Linear(inputs, ranks, bias=False)
        self.up = nn.Parameter(torch.zeros(outputs, ranks))

    def factors(self) -> tuple[Tensor, Tensor]:
        up = self.gain * self.up
        return _without_key(*up.chunk(2, 1)) if self.paired else up, self.down.weight


def _without_key(query: Tensor, value: Tensor) -> Tensor:
    return torch.block_diag(query, query.new_zeros(len(query), 0), value)
