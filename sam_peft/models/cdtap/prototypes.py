"""Foreground and background prototypes, and their enhancement by cycle-consistent matching.

A prototype or a token holds all the levels' channels, one level after the other.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

UNKNOWN = -1


class Example(NamedTuple):
    """What one image shows of one class. The pairs are foreground, then background.

    `sums` (2, D) are masked sums of features, and `areas` (2,) the masks' sizes in images.
    `tokens` (N, D) are the features on the coarsest grid, and `regions` (N,) says where each
    mostly lies: 0 in the foreground, 1 in the background, or `UNKNOWN`.
    """

    sums: Tensor
    areas: Tensor
    tokens: Tensor
    regions: Tensor

    def inverted(self) -> "Example":
        """What the image shows of everything but the class."""
        regions = self.regions.where(self.regions == UNKNOWN, 1 - self.regions)
        return Example(self.sums.flip(0), self.areas.flip(0), self.tokens, regions)


class Support(NamedTuple):
    """The support sets of C classes: `prototypes` (C, 2, D), `tokens` (C, M, D), `regions`."""

    prototypes: Tensor
    tokens: Tensor
    regions: Tensor

    def select(self, classes: slice) -> "Support":
        return Support(*(tensor[classes] for tensor in self))


def as_tokens(levels: Sequence[Tensor]) -> Tensor:
    """One image's levels (width, h, w), averaged to the coarsest one's grid: (N, D)."""
    _, h, w = levels[-1].shape
    pooled = [F.adaptive_avg_pool2d(level[None], (h, w)) for level in levels]
    return torch.cat(pooled, 1)[0].flatten(1).T


def describe(levels: Sequence[Tensor], masks: Tensor, tokens: Tensor) -> Example:
    """Equation 5's sums, for foreground and background `masks` (2, H, W) that span the levels.

    Each cell counts by the share of it that is covered, so a mask smaller than a cell counts too.
    """
    sums = []
    with torch.autocast(masks.device.type, enabled=False):
        for level in levels:
            masks = F.adaptive_avg_pool2d(masks, (level.shape[1], level.shape[2]))
            sums.append(masks.flatten(1) @ level.flatten(1).T.float() / masks[0].numel())
    share, regions = masks.flatten(1).max(0)
    regions = regions.where(share >= 0.5, UNKNOWN).to(torch.int8)
    return Example(torch.cat(sums, 1), masks.mean((1, 2)), tokens, regions)


def gather(classes: Sequence[Sequence[Example]], positions: int) -> Support:
    """Each class's prototypes, and `positions` of its tokens, evenly spread.

    The prototype of an empty region is zero.
    """
    parts = []
    for examples in classes:
        sums, areas, tokens, regions = zip(*examples, strict=True)
        prototypes = torch.stack(sums).sum(0) / torch.stack(areas).sum(0).clamp(min=1e-12)[:, None]
        kept = torch.linspace(0, sum(map(len, regions)) - 1, positions).round().long()
        parts.append((prototypes, torch.cat(tokens)[kept], torch.cat(regions)[kept]))
    return Support(*(torch.stack(part) for part in zip(*parts, strict=True)))


def class_axes(prototypes: Tensor) -> Tensor:
    """(C, D): the direction from each class's background to its foreground."""
    return F.normalize(prototypes[:, 0] - prototypes[:, 1], dim=1)


def cycle_matches(support: Support, query: Tensor) -> Tensor:
    """(C, 2, N): the query tokens (N, D) that each region reaches, and that lead back into it."""
    tokens = support.tokens.to(query.dtype)
    lengths = torch.linalg.vector_norm(tokens, dim=2, keepdim=True).clamp(min=1e-6)
    similarity = (tokens @ F.normalize(query, dim=1).T / lengths).float()
    forth = similarity.max(2).indices  # equation 3
    back = similarity.max(1).indices.gather(1, forth)  # equation 4
    sides = torch.arange(2, device=query.device)[:, None]
    starts, ends = support.regions[:, None], support.regions.gather(1, back)[:, None]
    survives = ((starts == sides) & (ends == sides)).float()
    counts = survives.new_zeros(len(tokens), 2, len(query))
    return counts.scatter_add_(2, forth[:, None].expand_as(survives), survives) > 0


def enhance(support: Support, query: Tensor, weight: float) -> Tensor:
    """The prototypes (C, 2, D), moved by `weight` towards those of the matched query tokens."""
    matched = cycle_matches(support, query).float()
    counts = matched.sum(2, keepdim=True)
    with torch.autocast(query.device.type, enabled=False):
        own = matched @ query.float() / counts.clamp(min=1)
    return support.prototypes.lerp(own, weight * (counts > 0))


def similarity_prior(features: Tensor, prototypes: Tensor) -> Tensor:
    """(C, N): each feature's (D, N) cosine with the foreground less that with the background.

    It is scaled to 1 and -1 at the two prototypes (C, 2, D), and is 0 if they coincide.
    """
    pairs = F.normalize(prototypes, dim=2)
    axis = pairs[:, 0] - pairs[:, 1]
    with torch.autocast(features.device.type, enabled=False):
        along = axis @ F.normalize(features.float(), dim=0)
    return 2 * along / axis.square().sum(1, keepdim=True).clamp(min=1e-6)
