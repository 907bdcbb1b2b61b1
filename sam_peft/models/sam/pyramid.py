"""The adapted encoder as a multi-scale backbone, for the necks and heads of mmseg and mmdet."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from sam_peft.errors import UserError
from sam_peft.models.sam.encoder import PATCH, SAMBackbone, build_encoder
from sam_peft.models.sam.frozen import leave_out_frozen
from sam_peft.models.sam.norm import ChannelNorm
from sam_peft.models.sam.precision import autocast
from sam_peft.models.sam.weights import SAMWeights
from sam_peft.registry import MODELS


def _level(dim: int, channels: int, stride: int) -> nn.Module:
    """From tokens (B, dim, h, w) to a map with one cell for each `stride` pixels."""
    if stride < 1 or stride & (stride - 1):
        raise UserError(f"SAMPyramid: a stride is a power of two, not {stride}.")
    layers: list[nn.Module] = [ChannelNorm(dim), nn.Conv2d(dim, channels, 1)]
    for _ in range((PATCH // stride).bit_length() - 1):
        layers += [nn.GELU(), nn.ConvTranspose2d(channels, channels, 2, 2)]
    if stride > PATCH:
        layers.append(nn.MaxPool2d(stride // PATCH, ceil_mode=True))
    return nn.Sequential(*layers, ChannelNorm(channels))


@MODELS.register_module()
class SAMPyramid(SAMBackbone):
    """Gives one float32 map of `out_channels` for each of `strides`, as a ResNet's stages do.

    The finest comes from the earliest of `out_indices`, which by default are evenly spaced and
    end at the last block. A checkpoint holds the base weights' identity, not the weights.
    """

    def __init__(
        self,
        out_channels: int = 256,
        strides: Sequence[int] = (4, 8, 16, 32),
        out_indices: Sequence[int] | None = None,
        precision: str = "auto",
        **backbone: Any,
    ) -> None:
        super().__init__(**backbone)
        depth, count = len(self.encoder.blocks), len(strides)
        spaced = [depth * (level + 1) // count - 1 for level in range(count)]
        self.out_indices = tuple(spaced if out_indices is None else out_indices)
        if sum(index in self.out_indices for index in range(depth)) != count:
            raise UserError(
                f"SAMPyramid: {count} strides need as many out_indices from 0 to {depth - 1}, "
                f"not {self.out_indices}."
            )
        self.precision = precision
        self.levels = nn.ModuleList(_level(self.dim, out_channels, stride) for stride in strides)
        leave_out_frozen(self, self.weights)

    def init_weights(self) -> None:
        """Put the base weights back: a parent's `init_cfg` has just been applied to them too."""
        self.encoder.load_state_dict(build_encoder(SAMWeights(self.weights.source)).state_dict())
        self._layers.clear()

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        with autocast(pixels.device, self.precision):
            tokens = super().forward(pixels)[:-1]
            maps = [level(own) for level, own in zip(self.levels, tokens, strict=True)]
        return tuple(own.float().contiguous() for own in maps)
