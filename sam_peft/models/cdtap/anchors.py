"""The transform that carries any class's prototypes to the same two anchors."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Prototypes closer than about 6 degrees count as one direction, which bounds W.
_RANK_TOLERANCE = 0.05


class AnchorTransform(nn.Module):
    """W = A pinv(P), so that W P = A (equation 1), with `dim` channels for the learnt anchors."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.anchors = nn.Parameter(torch.randn(dim, 2))

    def forward(self, features: Tensor, prototypes: Tensor, size: tuple[int, ...]) -> Tensor:
        """W times features (D, h, w) for each pair of prototypes (C, 2, D): (C, dim, *size).

        W has rank 2 and is never formed; the map is resized while it has two channels.
        """
        with torch.autocast(features.device.type, enabled=False):
            pairs = F.normalize(prototypes, dim=2).mT  # equation 2
            inverse = torch.linalg.pinv(pairs.cpu(), rtol=_RANK_TOLERANCE).to(pairs.device)
            places = inverse.flatten(0, 1) @ features.flatten(1).float()
            places = F.interpolate(places.view(-1, 2, *features.shape[1:]), size, mode="bilinear")
            return (places.movedim(1, 3) @ F.normalize(self.anchors, dim=0).T).movedim(3, 1)
