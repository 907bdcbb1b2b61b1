"""The bottleneck adapter, BA in the DSGA paper's tables."""

import torch.nn.functional as F
from torch import Tensor, nn

from sam_peft.models.adapters.protocol import Adapter, zeroed
from sam_peft.registry import MODELS


@MODELS.register_module()
class Bottleneck(Adapter):
    """Down to `ratio` of the width, GELU, up and residual: after the attention and the MLP."""

    points = ("attention", "mlp")

    def __init__(self, dim: int, ratio: float = 0.25, zero_init: bool = True) -> None:
        super().__init__()
        hidden = int(ratio * dim)
        self.down = nn.Linear(dim, hidden)
        self.up = zeroed(nn.Linear(hidden, dim)) if zero_init else nn.Linear(hidden, dim)

    def forward(self, value: Tensor, source: Tensor) -> Tensor:
        return value + self.up(F.gelu(self.down(value)))
