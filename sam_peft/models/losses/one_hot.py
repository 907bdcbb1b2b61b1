"""Letting mmdet's focal loss train on a GPU without MMCV's compiled op."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from sam_peft.registry import MODELS


@MODELS.register_module()
class OneHot(nn.Module):
    """Gives `loss` one-hot targets, for which `FocalLoss` takes its plain path on any device."""

    def __init__(self, loss: dict[str, Any]) -> None:
        super().__init__()
        self.loss = MODELS.build(loss)

    def forward(self, logits: Tensor, labels: Tensor, *arguments: Any, **named: Any) -> Tensor:
        """`logits` is (N, C) and `labels` (N,), where C stands for the background."""
        targets = F.one_hot(labels, logits.shape[1] + 1)[:, :-1]
        return self.loss(logits, targets, *arguments, **named)
