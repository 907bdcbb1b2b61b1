"""Features at a quarter of the resolution, from several levels of the encoder."""

import torch
from torch import Tensor, nn

from sam_peft.models.adapters.protocol import zeroed
from sam_peft.models.sam.norm import ChannelNorm
from sam_peft.registry import MODELS


def _upsample_4x(channels: int, out: int) -> nn.Module:
    return nn.Sequential(
        nn.ConvTranspose2d(channels, 2 * out, 2, 2),
        ChannelNorm(2 * out),
        nn.GELU(),
        nn.ConvTranspose2d(2 * out, out, 2, 2),
    )


@MODELS.register_module()
class MultiLevelFusion(nn.Module):
    """TAVP's section III-B: early and final features, to be summed with the mask features.

    With `pixels`, a shallow convolution of the image joins them and sharpens small outlines.
    The last layer starts at zero.
    """

    def __init__(self, dim: int, embedding_dim: int, pixels: bool = True) -> None:
        super().__init__()
        out = embedding_dim // 8
        self.early = _upsample_4x(dim, out)
        self.final = _upsample_4x(embedding_dim, out)
        self.stem = None
        if pixels:
            self.stem = nn.Sequential(
                nn.Conv2d(3, out // 2, 4, 2, 1), nn.GELU(), nn.Conv2d(out // 2, out, 4, 2, 1)
            )
        self.mix = nn.Sequential(
            nn.Conv2d(out, out, 3, padding=1, padding_mode="replicate"),
            nn.GELU(),
            zeroed(nn.Conv2d(out, out, 3, padding=1, padding_mode="replicate")),
        )

    def forward(self, pixels: Tensor, early: Tensor, embedding: Tensor) -> Tensor:
        """(B, 3, 16 h, 16 w), (B, D, h, w) and (B, C, h, w) to (B, C / 8, 4 h, 4 w)."""
        fused = self.early(early) + self.final(embedding)
        if self.stem is not None:
            fused = fused + self.stem(pixels.contiguous(memory_format=torch.channels_last))
        return self.mix(fused)
