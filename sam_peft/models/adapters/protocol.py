"""What the backbone asks of an adapter."""

from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Point = Literal["input", "qkv", "proj", "attention", "lin1", "lin2", "mlp", "output"]


class Adapter(nn.Module):
    """A trainable change at hook points of an encoder block.

    The backbone builds one instance for each chosen block and each of `points`, passing `dim`,
    the encoder's width D, beside the config's own fields.

    | point | `value` | `source` |
    |---|---|---|
    | input | the tokens that enter the block | the same |
    | qkv | their query, key and value (3 D wide) | the normalised tokens |
    | attention | the attention's output, before the residual sum | the normalised tokens |
    | mlp | the MLP's output, before the residual sum | the MLP's input |
    | output | the tokens that leave the block | the tokens that entered it |
    | proj, lin1, lin2 | the output of the block's linear layer of that name | its input |
    """

    points: ClassVar[tuple[Point, ...]]

    def forward(self, value: Tensor, source: Tensor) -> Tensor:
        """The new `value`. Both arguments are (B, h, w, channels)."""
        raise NotImplementedError


class WeightAdapter(Adapter):
    """A low-rank change to the weights of linear layers: qkv, proj, lin1 or lin2.

    It is built with its `point` as well. To predict on a CPU, the backbone adds the change to a
    copy of the weight and does not call the adapter, which then costs nothing.
    """

    merges_into_weight = True

    def factors(self) -> tuple[Tensor, Tensor]:
        """(outputs, rank) and (rank, inputs), whose product is the change."""
        raise NotImplementedError

    def forward(self, value: Tensor, source: Tensor) -> Tensor:
        return add_low_rank(value, source, *self.factors())


def add_low_rank(
    value: Tensor, source: Tensor, up: Tensor, down: Tensor, gain: float = 1
) -> Tensor:
    low = F.linear(source, down).flatten(0, 2)
    return torch.addmm(value.flatten(0, 2), low, up.T, alpha=gain).view_as(value)


def zeroed(layer: nn.Module) -> nn.Module:
    """`layer` with all parameters at zero, so that an untrained model equals SAM."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
