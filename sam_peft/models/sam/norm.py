"""Layer normalisation of maps, in one operation where segment-anything takes many."""

import torch.nn.functional as F
from segment_anything.modeling.common import LayerNorm2d
from torch import Tensor, nn


class ChannelNorm(LayerNorm2d):
    def forward(self, maps: Tensor) -> Tensor:
        cells = maps.movedim(1, 3)
        cells = F.layer_norm(cells, self.weight.shape, self.weight, self.bias, self.eps)
        return cells.movedim(3, 1)


def fuse_norms(layers: nn.Sequential) -> None:
    """Put a new `ChannelNorm` in the place of each `LayerNorm2d`, before weights are loaded."""
    for index, layer in enumerate(layers):
        if isinstance(layer, LayerNorm2d):
            layers[index] = ChannelNorm(len(layer.weight), layer.eps)
