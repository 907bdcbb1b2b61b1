"""The focal, Dice, boundary and cross-entropy terms, and their weighted sum."""

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from mmengine.dist import all_reduce
from torch import Tensor, nn

from sam_peft.errors import UserError
from sam_peft.registry import MODELS


def _distances(mask: np.ndarray) -> np.ndarray:
    """OpenCV's last digits depend on where the array lies, so that a seed would not fix a run."""
    rough = cv2.distanceTransform(mask, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    return np.sqrt(np.rint(rough * rough))


def signed_distances(masks: Tensor) -> Tensor:
    """Distance to each mask's outline, negative inside, over the diagonal: (N, H, W).

    An empty or a full mask has no outline, and gives zeros.
    """
    distances = np.zeros(masks.shape, np.float32)
    for distance, mask in zip(distances, masks.to("cpu", torch.uint8).numpy(), strict=True):
        if 0 < np.count_nonzero(mask) < mask.size:
            distance[:] = _distances(1 - mask) - (_distances(mask) - mask)
    return torch.from_numpy(distances / np.float32(np.hypot(*masks.shape[1:]))).to(masks.device)


@MODELS.register_module()
class CombinedLoss(nn.Module):
    """Equation 14 of the DSGA paper, with Table IV's cross-entropy as a fourth term.

    Args:
        focal, dice, boundary, bce: The terms' weights; 0 leaves a term out.
        gamma, alpha: The focal term's exponent, and its weight for foreground (None: balanced).
        smooth: Added above and below in the Dice ratio.
        momentum: If given, the weights follow each term's share of the loss (equation 15).
    """

    factors: Tensor

    def __init__(
        self,
        focal: float = 1.0,
        dice: float = 1.0,
        boundary: float = 1.0,
        bce: float = 0.0,
        gamma: float = 2.0,
        alpha: float | None = None,
        smooth: float = 1.0,
        momentum: float | None = None,
    ) -> None:
        super().__init__()
        weights = {"focal": focal, "dice": dice, "boundary": boundary, "bce": bce}
        self.names = [name for name, weight in weights.items() if weight]
        if not self.names:
            raise UserError("CombinedLoss: at least one term needs a weight above 0.")
        self.gamma, self.alpha, self.smooth, self.momentum = gamma, alpha, smooth, momentum
        factors = torch.tensor([float(weights[name]) for name in self.names])
        self.register_buffer("factors", factors, persistent=momentum is not None)

    def forward(self, logits: Tensor, targets: Tensor, valid: Tensor | None = None) -> Tensor:
        """The mean loss of N masks. All are (N, H, W); pixels not `valid` count in no term."""
        return self.weigh(self.terms(logits, targets, valid))

    def terms(self, logits: Tensor, targets: Tensor, valid: Tensor | None = None) -> Tensor:
        """(N, terms): each mask's unweighted terms, in the order of `names`."""
        logits = logits.float()
        counted = torch.ones_like(logits) if valid is None else valid.expand_as(logits).float()
        truth = targets.float() * counted
        pixels = counted.sum((1, 2)).clamp(min=1)
        probability = logits.sigmoid() * counted
        entropy = F.binary_cross_entropy_with_logits(logits, truth, counted, reduction="none")

        def focal() -> Tensor:
            loss = entropy * (probability - truth).abs() ** self.gamma
            if self.alpha is not None:
                loss = loss * (self.alpha * truth + (1 - self.alpha) * (1 - truth))
            return loss.sum((1, 2)) / pixels

        def dice() -> Tensor:
            shared = 2 * (probability * truth).sum((1, 2)) + self.smooth
            return 1 - shared / (probability.sum((1, 2)) + truth.sum((1, 2)) + self.smooth)

        def boundary() -> Tensor:
            return (probability * signed_distances(truth > 0.5)).sum((1, 2)) / pixels

        def bce() -> Tensor:
            return entropy.sum((1, 2)) / pixels

        term = {"focal": focal, "dice": dice, "boundary": boundary, "bce": bce}
        return torch.stack([term[name]() for name in self.names], 1)

    def weigh(self, terms: Tensor) -> Tensor:
        """The weighted mean of `terms`. In training, every rank calls it once a step."""
        means = terms.sum(0) / max(len(terms), 1)
        if self.momentum is not None and self.training:
            sizes = means.detach().abs()
            all_reduce(sizes)
            if sizes.sum() > 0:  # equation 15
                self.factors.lerp_(sizes / sizes.sum(), 1 - self.momentum)
        return (means * self.factors.clone()).sum()
