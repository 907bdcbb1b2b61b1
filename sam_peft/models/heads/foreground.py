"""The prompt-free head: SAM's decoder as a predictor of class maps and a centre map."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sam_peft.models.adapters.protocol import zeroed
from sam_peft.models.sam.decoder import SAMDecoder, apply_kernels, token_kernels
from sam_peft.models.sam.weights import SAMWeights
from sam_peft.registry import MODELS, build_part

_PRIOR = -3.0
_FEATURE_GAIN = 4.0  # SAM's mask features are small, and its own kernels large


@MODELS.register_module()
class ForegroundHead(nn.Module):
    """One map for each class and, with `centres`, a last one that peaks inside each object.

    Every map starts as SAM's unprompted mask or, with `fresh`, as a flat low probability. SAM was
    never trained without a prompt, and unlearning its answer costs a short run many steps.
    `centre_weight` scales the centre map's loss.
    """

    def __init__(
        self,
        weights: SAMWeights,
        classes: int,
        centres: bool,
        loss: dict[str, Any],
        centre_weight: float = 1.0,
        fresh: bool = False,
        trainable: bool = True,
    ) -> None:
        super().__init__()
        self.decoder = SAMDecoder(weights, trainable)
        self.decoder.mask_decoder.iou_prediction_head.requires_grad_(False)
        self.classes, self.maps, self.centre_weight = classes, classes + centres, centre_weight
        self.fresh, self.kernels = fresh, None
        if fresh or self.maps > 1:
            self.kernels = token_kernels(self.decoder.dim, self.maps, self.decoder.mask_dim)
            zeroed(self.kernels).requires_grad_(trainable)
        if fresh:
            self.decoder.mask_decoder.output_hypernetworks_mlps.requires_grad_(False)
        self.mask_loss = build_part(loss)

    def forward(self, embedding: Tensor, detail: Tensor | None = None) -> Tensor:
        """Logits (B, maps, 4 h, 4 w) from the embedding (B, C, h, w) and fused features."""
        tokens, features = self.decoder(embedding)
        if self.fresh:
            logits = torch.full((), _PRIOR, device=features.device)
        else:
            logits = apply_kernels(self.decoder.kernel(tokens), features)
        if self.kernels is None:
            return logits
        features = _FEATURE_GAIN * features
        features = features if detail is None else features + detail
        return logits + apply_kernels(self.kernels(tokens[:, 1]), features)

    def loss(self, logits: Tensor, targets: Tensor, valid: Tensor) -> dict[str, Tensor]:
        """`targets` is (B, classes + 1, H, W), the centre map last; `valid` is (B, H, W)."""
        logits = F.interpolate(logits, targets.shape[2:], mode="bilinear")
        maps, truth = logits[:, : self.classes], targets[:, : self.classes]
        counted = valid[:, None].expand_as(maps)
        flat = (x.flatten(0, 1) for x in (maps, truth, counted))
        losses = {"loss_foreground": self.mask_loss(*flat)}
        if self.maps > self.classes:
            # A focal loss for soft targets, for each pixel of object, so that sparse scenes count.
            centre, height = logits[:, -1], targets[:, -1]
            entropy = F.binary_cross_entropy_with_logits(centre, height, reduction="none")
            error = entropy * (centre.sigmoid() - height).abs() * valid
            mass = height.sum() + 0.01 * height.numel()
            losses["loss_centre"] = self.centre_weight * error.sum() / mass
        return losses
