"""Looking inside a trained model: Grad-CAM, and the encoder's last tokens."""

from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sam_peft.inference.maps import unpadded
from sam_peft.inference.tiling import Tiling
from sam_peft.models.sam.encoder import PATCH


def _in_turn(model: Any) -> Tiling:
    """The model's tiling with one worker, since a hook sees the tiles of all."""
    return replace(model.tiling, workers=1)


def _tile_cam(model: Any, tile: Tensor) -> Tensor:
    """(h, w): Grad-CAM of the mean logit of each pixel's likeliest class, for one tile."""
    activations: list[Tensor] = []

    def keep(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        activations.append(output.detach().requires_grad_())
        return activations[-1]

    with ExitStack() as hooks, torch.enable_grad():
        for name, module in model.named_modules():
            if name.endswith(".output_upscaling"):
                hooks.enter_context(module.register_forward_hook(keep))
        logits = model.encode_tiles(tile[None])[0][0, : len(model.legend.classes)]
        gradients = torch.autograd.grad(logits.amax(0).mean(), activations)
    weighted = [
        (own.detach().float() * gradient.float().mean((2, 3), keepdim=True)).sum((0, 1))
        for own, gradient in zip(activations, gradients, strict=True)
    ]
    # Times the number of cells, which the mean divided by: float16 could not hold it otherwise.
    return torch.stack(weighted).sum(0) * logits[0].numel()


@torch.no_grad()
def grad_cam(model: Any, image: np.ndarray) -> np.ndarray:
    """Grad-CAM at the foreground decoder's output upscaling: from 0 to 1, over an RGB image."""
    model = copy(model)
    model.mirror = False  # a mirrored tile's activations would lie in the wrong places

    def encode(tiles: Tensor) -> list[Tensor]:
        return [torch.stack([_tile_cam(model, tile) for tile in tiles])[:, None]]

    resized = model.resized(image, None)
    with model.autocast():
        (maps,) = _in_turn(model).blend(resized, encode)
    heat = unpadded(maps, resized)[..., 0].clip(min=0)
    return heat / (heat.max() or 1)


@torch.no_grad()
def last_tokens(model: Any, image: np.ndarray) -> np.ndarray:
    """The last block's tokens (h, w, D), which span an RGB image."""
    kept: list[Tensor] = []

    def encode(tiles: Tensor) -> list[Tensor]:
        model.backbone(model.data_preprocessor.normalise(tiles))
        return [kept.pop()]

    resized = model.resized(image, None)
    neck = model.backbone.encoder.neck
    with neck.register_forward_pre_hook(lambda _, inputs: kept.extend(inputs)), model.autocast():
        (tokens,) = _in_turn(model).blend(resized, encode)
    h, w = (max(1, round(length / PATCH)) for length in resized.shape[:2])
    return tokens[:h, :w].float().cpu().numpy()
