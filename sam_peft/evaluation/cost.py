"""What a model costs: its trainable parameters and its encoder's arithmetic."""

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from sam_peft.models.segmentors.base import Segmentor


def _trainable(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)


@torch.no_grad()
def measure_cost(model: Segmentor) -> dict[str, float]:
    """Parameters, and the FLOPs of one encoder's matrix products on one tile (2 a multiply-add)."""
    side, backbone = model.tiling.size, model.backbone
    tile = torch.zeros(1, 3, side, side, device=model.working_scale.device)
    with FlopCounterMode(display=False) as counter, model.autocast():
        backbone(tile)
    adapters = [
        sum(operations.values())
        for path, operations in counter.get_flop_counts().items()
        if path.partition(".adapters.")[2].count(".") == 1
    ]
    return {
        "cost/encoder_parameters": _trainable(backbone),
        "cost/parameters": _trainable(model),
        "cost/adapter_FLOPs": sum(adapters),
        "cost/encoder_FLOPs": counter.get_total_flops(),
    }
