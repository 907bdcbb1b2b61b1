"""From a query's features and a support set to a dense embedding, with no click or box."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sam_peft.models.cdtap.anchors import AnchorTransform
from sam_peft.models.cdtap.prototypes import (
    Support,
    as_tokens,
    class_axes,
    enhance,
    similarity_prior,
)
from sam_peft.registry import MODELS


def _resized(maps: Tensor, size: Sequence[int]) -> Tensor:
    return maps if maps.shape[2:] == size else F.interpolate(maps, tuple(size), mode="bilinear")


def _block(dim: int, reach: int = 1) -> nn.Module:
    return nn.Sequential(nn.GELU(), nn.Conv2d(dim, dim, 3, padding=reach, dilation=reach))


class Upsampler(nn.Module):
    """Joins SAM's maps, the CNN's levels from the coarsest on, and last the pixels."""

    def __init__(
        self, widths: Sequence[int], sam_widths: Sequence[int], out: int, dropout: float
    ) -> None:
        super().__init__()
        dims = [out * (level + 1) for level in range(len(widths))][::-1]
        self.drop = nn.Dropout(dropout)
        self.starts = nn.ModuleList(nn.Linear(width, dims[0]) for width in sam_widths)
        self.context = nn.ModuleList(_block(dims[0], reach) for reach in (1, 2))
        self.laterals = nn.ModuleList(map(nn.Conv2d, widths[::-1], dims, [1] * len(dims)))
        self.blocks = nn.ModuleList(map(_block, dims))
        self.narrow = nn.ModuleList(map(nn.Conv2d, dims, [*dims[1:], out], [1] * len(dims)))
        self.stem = nn.Sequential(nn.Conv2d(3, out, 4, 4), _block(out))

    def _dropped(self, maps: Tensor) -> Tensor:
        return maps * self.drop(maps.new_ones(maps.shape[1], 1, 1))

    def forward(self, pixels: Tensor, levels: Sequence[Tensor], sam: Sequence[Tensor]) -> Tensor:
        tokens = [F.layer_norm(self._dropped(x).movedim(1, 3), x.shape[1:2]) for x in sam]
        starts = [start(x) for start, x in zip(self.starts, tokens, strict=True)]
        maps = torch.stack(starts).mean(0).movedim(3, 1)
        for block in self.context:
            maps = maps + block(maps)
        stages = zip(levels[::-1], self.laterals, self.blocks, self.narrow, strict=True)
        for level, lateral, block, narrow in stages:
            maps = _resized(maps, level.shape[2:]) + lateral(self._dropped(level))
            maps = narrow(maps + block(maps))
        detail = self.stem(pixels.contiguous(memory_format=torch.channels_last))
        return _resized(maps, detail.shape[2:]) + detail


@MODELS.register_module()
class AutoPrompt(nn.Module):
    """Section III-C's prior-guided prompt, for one query and several classes at once.

    The anchor-transformed features and the similarity priors know nothing of any class. They are
    joined by the query's upsampled features, weighted by a linear function of the prototypes: that
    is where the model learns the look of its own classes.

    Args:
        dim: The channels of the dense embedding.
        query_weight: The share of the query's prototypes in the merged ones.
        dropout: The share of feature channels dropped in training.
    """

    def __init__(
        self,
        widths: Sequence[int],
        sam_widths: Sequence[int],
        dim: int = 32,
        query_weight: float = 0.2,
        dropout: float = 0.15,
    ) -> None:
        super().__init__()
        self.widths, self.dim, self.query_weight = list(widths), dim, query_weight
        self.transforms = nn.ModuleList(AnchorTransform(dim) for _ in widths)
        self.upsampler = Upsampler(widths, sam_widths, dim, dropout)
        self.weighting = nn.Linear(sum(widths), dim, bias=False)
        nn.init.normal_(self.weighting.weight, std=0.01)
        self.from_priors = nn.Conv2d(len(widths), dim, 1)
        self.block = _block(dim)
        self.project = nn.Conv2d(dim, 1, 1)
        self.trust = nn.Parameter(torch.linspace(2, 0, len(widths))[:, None, None])
        self.to(memory_format=torch.channels_last)

    def forward(
        self,
        pixels: Tensor,
        levels: Sequence[Tensor],
        sam: Sequence[Tensor],
        support: Support,
        familiar: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The dense embedding Z (C, dim, 4 h, 4 w) and its one-channel projection, as logits.

        The maps are of one image; SAM's are (1, width, h, w). A class that is not `familiar` (C,)
        gets only the class-agnostic inputs.
        """
        size = 4 * sam[-1].shape[2], 4 * sam[-1].shape[3]
        query = [level[0] for level in levels]
        pairs = enhance(support, as_tokens(query), self.query_weight).split(self.widths, 2)
        moved, nearness = [], []
        for level, pair, transform in zip(query, pairs, self.transforms, strict=True):
            moved.append(transform(level, pair, size))
            prior = similarity_prior(level.flatten(1), pair).clamp(-3, 3)
            nearness.append(_resized(prior.view(-1, 1, *level.shape[1:]), size))
        priors = torch.cat(nearness, 1).contiguous(memory_format=torch.channels_last)

        axis = class_axes(support.prototypes) * familiar[:, None]
        learnt = self.upsampler(pixels, levels, sam) * 8 * self.weighting(axis)[..., None, None]
        dense = learnt + self.from_priors(priors) + sum(moved[1:], moved[0]).to(learnt.dtype)
        dense = dense + self.block(dense)
        return dense, self.project(dense).float() + (priors * self.trust).sum(1, keepdim=True)
