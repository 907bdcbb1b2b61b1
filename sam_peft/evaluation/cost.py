"""What a model costs: its trainable parameters, its encoder's arithmetic and its time."""

import math
import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from sam_peft.models.sam.products import ONEDNN
from sam_peft.models.segmentors.base import Segmentor


def _trainable(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)


def flop_counter() -> FlopCounterMode:
    """Counts matrix products, at 2 for a multiply-add, also those in a CPU's special kernels."""

    def packed(rows: Sequence[int], *_: object, out_shape: Sequence[int]) -> int:
        return 2 * rows[-1] * math.prod(out_shape)

    def attention(query: Sequence[int], key: Sequence[int], *_: object, **__: object) -> int:
        return 4 * math.prod(query) * key[-2]

    ops = (torch.ops.mkldnn._linear_pointwise, torch.ops.onednn.qlinear_pointwise) if ONEDNN else ()
    fused = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention}
    return FlopCounterMode(display=False, custom_mapping=dict.fromkeys(ops, packed) | fused)


@torch.no_grad()
def measure_cost(model: Segmentor, images: Sequence[np.ndarray]) -> dict[str, float]:
    """Parameters, the FLOPs of one encoder on one tile, and the mean time for one of `images`."""
    side, backbone = model.tiling.size, model.backbone
    tile = torch.zeros(1, 3, side, side, device=model.working_scale.device)
    # With gradients no adapter is merged into the weights, so every device counts the same.
    with flop_counter() as counter, model.autocast(), torch.enable_grad():
        backbone(tile)
    with model.autocast():  # prepares the weights to predict with, which is no image's cost
        backbone(tile)
    for image in images if tile.is_cuda else ():  # a GPU prepares itself for each new shape
        model.segment(image)
    start = time.perf_counter()
    for image in images:
        model.segment(image)
    adapters = [
        sum(operations.values())
        for path, operations in counter.get_flop_counts().items()
        if path.partition(".adapters.")[2].count(".") == 1
    ]
    return {
        "cost/image_seconds": (time.perf_counter() - start) / len(images),
        "cost/encoder_parameters": _trainable(backbone),
        "cost/parameters": _trainable(model),
        "cost/adapter_FLOPs": sum(adapters),
        "cost/encoder_FLOPs": counter.get_total_flops(),
    }
