"""From a query's features and a support set to a dense embedding, with no click or box."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sam_peft.models.cdtap.anchors import AnchorTransform
from sam_peft.models.cdtap.prototypes import Support, as_tokens, enhance, similarity_prior
from sam_peft.registry import MODELS


def _resized(maps: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(maps, tuple(size), mode="bilinear")


def _block(channels: int, out: int) -> nn.Module:
    return nn.Sequential(nn.GELU(), nn.Conv2d(channels, out, 3, padding=1))


class Upsampler(nn.Module):
    """Joins SAM's embedding and the CNN's levels, coarsest first, halving `dim` towards `out`."""

    def __init__(self, widths: Sequence[int], embedding_dim: int, out: int, dropout: float) -> None:
        super().__init__()
        dims = [out * (level + 1) for level in range(len(widths))][::-1]
        self.drop = nn.Dropout2d(dropout)
        self.start = nn.Sequential(
            nn.GroupNorm(1, embedding_dim), self.drop, nn.Conv2d(embedding_dim, dims[0], 1)
        )
        self.laterals = nn.ModuleList(map(nn.Conv2d, widths[::-1], dims, [1] * len(dims)))
        self.blocks = nn.ModuleList(map(_block, dims, dims))
        self.narrow = nn.ModuleList(map(nn.Conv2d, dims, [*dims[1:], out], [1] * len(dims)))

    def forward(self, levels: Sequence[Tensor], embedding: Tensor) -> Tensor:
        maps = self.start(embedding)
        stages = zip(levels[::-1], self.laterals, self.blocks, self.narrow, strict=True)
        for level, lateral, block, narrow in stages:
            maps = _resized(maps, level.shape[2:]) + lateral(self.drop(level))
            maps = narrow(maps + block(maps))
        return maps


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
        blind: The share of training episodes that have only the class-agnostic inputs.
    """

    def __init__(
        self,
        widths: Sequence[int],
        embedding_dim: int,
        dim: int = 32,
        query_weight: float = 0.2,
        dropout: float = 0.15,
        blind: float = 0.1,
    ) -> None:
        super().__init__()
        self.widths, self.dim, self.query_weight = list(widths), dim, query_weight
        self.transforms = nn.ModuleList(AnchorTransform(dim) for _ in widths)
        self.upsampler = Upsampler(widths, embedding_dim, dim, dropout)
        self.weighting = nn.Linear(sum(widths), dim, bias=False)
        self.blind = blind
        self.from_priors = nn.Conv2d(len(widths), dim, 1)
        self.block = _block(dim, dim)
        self.project = nn.Conv2d(dim, 1, 1)
        self.trust = nn.Parameter(torch.ones(len(widths), 1, 1))
        self.to(memory_format=torch.channels_last)

    def forward(
        self, levels: Sequence[Tensor], embedding: Tensor, support: Support
    ) -> tuple[Tensor, Tensor]:
        """The dense embedding Z (C, dim, 4 h, 4 w) and its one-channel projection, as logits.

        `levels` are (1, width, ., .) and `embedding` is (1, channels, h, w).
        """
        size = 4 * embedding.shape[2], 4 * embedding.shape[3]
        query = [level[0] for level in levels]
        pairs = enhance(support, as_tokens(query), self.query_weight).split(self.widths, 2)
        moved, nearness = [], []
        for level, pair, transform in zip(query, pairs, self.transforms, strict=True):
            moved.append(transform(level, pair, size))
            prior = similarity_prior(level.flatten(1), pair).clamp(-3, 3)
            nearness.append(_resized(prior.view(-1, 1, *level.shape[1:]), size))
        priors = torch.cat(nearness, 1).contiguous(memory_format=torch.channels_last)

        axis = F.normalize(support.prototypes[:, 0] - support.prototypes[:, 1], dim=1)
        weights = self.weighting(axis) * 8
        if self.training:
            weights = weights * (torch.rand_like(weights[:, :1]) >= self.blind)
        learnt = _resized(self.upsampler(levels, embedding), size) * weights[..., None, None]
        dense = learnt + self.from_priors(priors) + sum(moved[1:], moved[0]).to(learnt.dtype)
        dense = dense + self.block(dense)
        return dense, self.project(dense).float() + (priors * self.trust).sum(1, keepdim=True)
