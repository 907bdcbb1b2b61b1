"""What the backbone asks of an adapter."""

from typing import ClassVar, Literal

from torch import Tensor, nn

Point = Literal["input", "qkv", "attention", "mlp", "output"]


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
    """

    points: ClassVar[tuple[Point, ...]]

    def forward(self, value: Tensor, source: Tensor) -> Tensor:
        """The new `value`. Both arguments are (B, h, w, channels)."""
        raise NotImplementedError


def zeroed(layer: nn.Module) -> nn.Module:
    """`layer` with all parameters at zero, so that an untrained model equals SAM."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
