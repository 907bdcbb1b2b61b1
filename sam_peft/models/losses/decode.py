"""The combined loss as a `loss_decode` of mmseg's heads."""

from typing import Any

import torch
from torch import Tensor

from sam_peft.models.losses.combined import CombinedLoss
from sam_peft.registry import MODELS


def one_against_rest(logits: Tensor) -> Tensor:
    """Logits (B, C, H, W) whose sigmoid is the softmax of `logits`."""
    top = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, logits.argmax(1, True), True)
    logits = logits.log_softmax(1)
    # The top class's probability can round to 1, so its rest is summed, not subtracted.
    others = logits.masked_fill(top, -torch.inf)
    return logits - torch.where(top, others.logsumexp(1, True), (-others.exp()).log1p())


@MODELS.register_module()
class CombinedDecodeLoss(CombinedLoss):
    """The mean of `CombinedLoss` over the classes, each against the rest.

    A head with one output channel predicts class 1. Other arguments are `CombinedLoss`'s.
    """

    def __init__(
        self, loss_weight: float = 1.0, loss_name: str = "loss_combined", **terms: Any
    ) -> None:
        super().__init__(**terms)
        self.loss_weight, self.loss_name = loss_weight, loss_name

    def forward(  # type: ignore[override]
        self, logits: Tensor, labels: Tensor, weight: Tensor | None = None, ignore_index: int = 255
    ) -> Tensor:
        """`labels` (B, H, W) has class indices; `weight` is a pixel sampler's choice, 0 or 1."""
        count, logits = logits.shape[1], logits.float()
        classes = torch.arange(count, device=labels.device) + (count == 1)
        truth = labels[:, None] == classes[:, None, None]
        valid = labels != ignore_index
        if weight is not None:
            valid = valid & (weight > 0)
        maps = logits if count == 1 else one_against_rest(logits), truth, valid[:, None]
        flat = (own.expand_as(truth).flatten(0, 1) for own in maps)
        return self.loss_weight * super().forward(*flat)
