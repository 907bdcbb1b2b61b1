"""The dynamic similarity graph adapter. Equation numbers are the DSGA paper's."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sam_peft.models.adapters.protocol import Adapter, zeroed
from sam_peft.models.sam.products import is_recording
from sam_peft.registry import MODELS

_ROWS = 512  # rows of the similarity matrix that exist at one time


def _on_plain_cpu(tensor: Tensor) -> bool:
    """Whether its values can be read at no cost: on no other device, and in no recorded graph."""
    return tensor.is_cpu and not is_recording()


def _take_largest(values: Tensor, count: int) -> Tensor:
    """The places of each row's `count` largest values, best first. `values` may be spoilt."""
    if not _on_plain_cpu(values):
        return values.topk(count).indices
    # NumPy's argmax is vectorised, and `topk` on a CPU is not.
    table = values.numpy().reshape(-1, values.shape[-1])
    rows, places = np.arange(len(table)), np.empty((count, len(table)), np.intp)
    for best in places:
        table[rows, table.argmax(1, out=best)] = -np.inf
    return torch.from_numpy(places.T).unflatten(0, values.shape[:-1])


@torch.no_grad()
def nearest_neighbours(nodes: Tensor, count: int) -> Tensor:
    """Equations 2 and 5: (B, N, d) to the indices (B, N, count) of the most similar other nodes.

    Equation 2's scale and tanh keep the order of similarities, which is all that is used.
    """
    unit = F.normalize(nodes.float(), dim=-1)
    index = torch.arange(unit.shape[1], device=unit.device)
    found = []
    with torch.autocast(unit.device.type, enabled=False):
        for rows, own in zip(unit.split(_ROWS, 1), index.split(_ROWS), strict=True):
            similarity = (rows @ unit.mT).masked_fill_(own[:, None] == index, -2.0)
            found.append(_take_largest(similarity, count))
    return torch.cat(found, 1)


@MODELS.register_module()
class DSGA(Adapter):
    """Down, GELU, graph step, fusion, hybrid pooling, dropout, up and residual (equation 1).

    `graph`, `pooling`, `learn_ranks` and `polynomial` are Table III's DG, AP, LW and PD.
    """

    points = ("output",)

    def __init__(
        self,
        dim: int,
        ratio: float = 0.25,
        max_neighbours: int = 8,
        decay: float = 2.0,
        dropout: float = 0.1,
        graph: bool = True,
        pooling: bool = True,
        learn_ranks: bool = True,
        polynomial: bool = True,
        zero_init: bool = True,
    ) -> None:
        super().__init__()
        hidden = int(ratio * dim)
        self.down = nn.Linear(dim, hidden)
        self.fuse = nn.Linear(hidden, hidden)
        self.dropout = nn.Dropout(dropout)
        self.up = zeroed(nn.Linear(hidden, dim)) if zero_init else nn.Linear(hidden, dim)
        self.graph, self.pooling = graph, pooling
        if graph:
            ranks = torch.linspace(0, 1, max_neighbours)
            logits = 1 - ranks**decay if polynomial else torch.zeros_like(ranks)  # equation 3
            self.rank_logits = nn.Parameter(logits, requires_grad=learn_ranks)
            self.theta_k = nn.Parameter(torch.tensor(math.log(max_neighbours / 2)))
        if pooling:
            self.w_p = nn.Parameter(torch.zeros(()))
            self.w_n = nn.Parameter(torch.zeros(()))

    def forward(self, value: Tensor, source: Tensor) -> Tensor:
        nodes = F.gelu(self.down(value))
        if self.graph:
            nodes = self._propagate(nodes.flatten(1, 2)).view_as(nodes)
        nodes = self.fuse(nodes)
        if self.pooling:
            nodes = self._pool(nodes)
        return value + self.up(self.dropout(nodes))

    def rank_weights(self) -> Tensor:
        """Equations 3 and 4: each rank's weight, zero from rank k on."""
        most = len(self.rank_logits)
        ranks = torch.arange(most, device=self.theta_k.device)
        unrounded = self.theta_k.sigmoid() * (most - 1) + 1
        hard = ranks < unrounded.floor().clamp(1, most)
        # The floor has no gradient, so theta_k gets that of a soft step in its place.
        soft = (unrounded - ranks - 1).sigmoid()
        return self.rank_logits.softmax(0) * (hard + (soft - soft.detach()))

    def _propagate(self, nodes: Tensor) -> Tensor:
        """Equations 6 and 7: A Z for (B, N, d), as a weighted sum of each row's few entries."""
        batch, count, _ = nodes.shape
        weights = self.rank_weights()[: count - 1]
        if _on_plain_cpu(weights) and not weights.requires_grad:
            weights = weights[: weights.count_nonzero()]  # ranks from k on matter only to theta_k
        weights = F.pad(weights, (1, 0), value=1.0) / (1 + weights.sum())
        own = torch.arange(batch * count, device=nodes.device).view(batch, count, 1)
        members = torch.cat([own, own[:, :1] + nearest_neighbours(nodes, len(weights) - 1)], 2)
        gathered = nodes.flatten(0, 1).index_select(0, members.movedim(2, 0).flatten())
        return weights.to(nodes.dtype)[None] @ gathered.view(len(weights), -1)

    def _pool(self, nodes: Tensor) -> Tensor:
        """Equations 8 to 10, for (B, h, w, d)."""
        padded = nodes
        for dim in (1, 2):
            inner = min(1, padded.shape[dim] - 1)
            before, after = padded.narrow(dim, inner, 1), padded.narrow(dim, -1 - inner, 1)
            padded = torch.cat([before, padded, after], dim)  # reflection, with channels last
        maps = padded.movedim(3, 1)
        pooled = F.avg_pool2d(maps, 3, 1).lerp(F.max_pool2d(maps, 3, 1), self.w_p.sigmoid())
        return nodes.lerp(pooled.movedim(1, 3), 0.5 * self.w_n.sigmoid())
