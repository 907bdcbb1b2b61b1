"""The instance head: one point prompt for each object, decoded in a window round it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sam_peft.formats.mask import Mask, paint
from sam_peft.models.heads.suppression import Box
from sam_peft.models.sam.decoder import STRIDE, SAMDecoder, apply_kernels
from sam_peft.models.sam.encoder import PATCH
from sam_peft.models.sam.weights import SAMWeights
from sam_peft.registry import MODELS, build_part

_TOKENS_AT_ONCE = {"cpu": 4096}
_TOKENS_ON_ACCELERATOR = 1 << 17


@dataclass
class Features:
    """One image, channels last: `embedding` (h, w, C) and fused `detail` (4 h, 4 w, C / 8)."""

    embedding: Tensor
    detail: Tensor | None = None


@dataclass
class Decoded:
    """A prompt's mask logits over its `window` (pixels), and whether the window cuts the mask."""

    prompt: int
    logits: np.ndarray
    window: Box
    quality: float
    cut: bool


def _gather(maps: Tensor, corners: Tensor, h: int, w: int) -> Tensor:
    """The windows (N, C, h, w) of `maps` (H, W, C) whose top left cells are `corners` (x, y)."""
    rows = corners[:, 1, None, None] + torch.arange(h, device=maps.device)[:, None]
    columns = corners[:, 0, None, None] + torch.arange(w, device=maps.device)
    cells = maps.flatten(0, 1).index_select(0, (rows * maps.shape[1] + columns).flatten())
    return cells.view(-1, h, w, maps.shape[2]).movedim(3, 1)


@MODELS.register_module()
class InstanceHead(nn.Module):
    """SAM's decoder, prompted with points.

    Args:
        sampler, suppression, loss: Configs of those parts.
        windows: Window sides in tokens. A mask that reaches one window's edge is decoded again in
            the next. None stands for the whole embedding.
        prompts: The most objects of a training crop that get a prompt near their centre.
        own_prompts: The most further training prompts from `sampler`, wherever they fall. Those on
            background teach the predicted IoU to reject them.
        spotlight: Also mark the prompt's place with a learnt dense prompt, which starts at zero.
    """

    def __init__(
        self,
        weights: SAMWeights,
        sampler: dict[str, Any],
        suppression: dict[str, Any],
        loss: dict[str, Any],
        windows: Sequence[int | None] = (6, 14),
        prompts: int = 12,
        own_prompts: int = 8,
        spotlight: bool = True,
        trainable: bool = True,
    ) -> None:
        super().__init__()
        self.decoder = SAMDecoder(weights, trainable)
        self.sampler, self.suppression = build_part(sampler), build_part(suppression)
        self.mask_loss = build_part(loss)
        self.windows, self.prompts, self.own_prompts = tuple(windows), prompts, own_prompts
        self.spotlight = None
        if spotlight:
            self.spotlight = nn.Parameter(torch.zeros(self.decoder.dim), requires_grad=trainable)

    def forward(
        self, embedding: Tensor, detail: Tensor | None, points: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Mask logits (N, 4 h, 4 w) and quality logits (N,), for windows and a point in each."""
        h, w = embedding.shape[2:]
        if self.spotlight is not None:
            x, y = ((points + 0.5) / PATCH - 0.5)[:, :, None, None].unbind(1)
            rows, columns = (torch.arange(n, device=points.device) for n in (h, w))
            glow = (-((rows[:, None] - y) ** 2) - (columns - x) ** 2).exp()
            embedding = embedding + (4 * glow[..., None] * self.spotlight).movedim(3, 1)
        tokens, features = self.decoder(embedding, self.decoder.embed_points(points, (h, w)))
        features = features if detail is None else features + detail
        logits = apply_kernels(self.decoder.kernel(tokens), features)[:, 0]
        # The sigmoid of this is close to SAM's predicted IoU, and is bounded.
        return logits, 4 * (self.decoder.quality(tokens) - 0.5)

    @staticmethod
    def _place(points: np.ndarray, window: int | None, grid: Sequence[int]) -> np.ndarray:
        """(N, 4): the box in pixels of each point's window, moved inside the embedding."""
        whole = np.array([grid[1], grid[0]])
        size = whole if window is None else np.minimum(window, whole)
        corners = np.clip(np.round(points / PATCH - size / 2), 0, whole - size).astype(np.int64)
        return np.concatenate([corners, corners + size], 1) * PATCH

    def _decode(
        self, features: Features, points: np.ndarray, boxes: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        device = features.embedding.device
        w, h = ((boxes[0, 2:] - boxes[0, :2]) // PATCH).tolist()
        corners = torch.as_tensor(boxes[:, :2], device=device)
        embedding = _gather(features.embedding, corners // PATCH, h, w).float()
        detail = None
        if features.detail is not None:
            detail = _gather(features.detail, corners // STRIDE, 4 * h, 4 * w).float()
        return self(embedding, detail, torch.as_tensor(points, device=device).float() - corners)

    def predict(self, features: Features, points: np.ndarray) -> Iterator[Decoded]:
        """Each point's mask, from the smallest window that holds it."""
        grid = features.embedding.shape[:2]
        budget = _TOKENS_AT_ONCE.get(features.embedding.device.type, _TOKENS_ON_ACCELERATOR)
        pending = np.arange(len(points))
        for window in self.windows:
            step = max(1, budget // (window**2 if window else grid.numel()))
            again = []
            for start in range(0, len(pending), step):
                batch = pending[start : start + step]
                boxes = self._place(points[batch], window, grid)
                decoded, quality = self._decode(features, points[batch], boxes)
                logits = decoded.cpu().numpy()
                edges = logits[:, :, 0], logits[:, 0], logits[:, :, -1], logits[:, -1]
                inner = boxes != (0, 0, grid[1] * PATCH, grid[0] * PATCH)
                cut = (np.stack([edge.max(1) > 0 for edge in edges], 1) & inner).any(1)
                for i, score in enumerate(quality.sigmoid().tolist()):
                    if cut[i] and window != self.windows[-1]:
                        again.append(batch[i])
                    else:
                        yield Decoded(batch[i], logits[i], tuple(boxes[i]), score, cut[i])
            pending = np.array(again, int)

    def loss(
        self, images: Sequence[Features], samples: Sequence[Any], proposals: Sequence[np.ndarray]
    ) -> dict[str, Tensor]:
        """`proposals` holds the sampler's own points for each training crop."""
        terms, errors = [], []
        for features, sample, proposed in zip(images, samples, proposals, strict=True):
            valid = sample.valid.cpu().numpy()
            points, masks = self._training_prompts(sample, valid, proposed)
            for members, boxes in self._assign(points, masks, features.embedding.shape[:2]):
                logits, quality = self._decode(features, points[members], boxes)
                logits = F.interpolate(logits[:, None], scale_factor=STRIDE, mode="bilinear")[:, 0]
                views = [np.s_[top:bottom, left:right] for left, top, right, bottom in boxes]
                targets = [np.asarray(masks[i])[v] for i, v in zip(members, views, strict=True)]
                truth, counted = (
                    torch.as_tensor(np.stack(crops), device=logits.device)
                    for crops in (targets, [valid[view] for view in views])
                )
                found, real = (logits > 0) & counted, truth.flatten(1).any(1)
                iou = (found & truth).sum((1, 2)) / (found | truth).sum((1, 2)).clamp(min=1)
                errors.append(F.binary_cross_entropy_with_logits(quality, iou, reduction="none"))
                terms.append(self.mask_loss.terms(logits[real], truth[real], counted[real]))
        return {
            "loss_instance": self.mask_loss.weigh(torch.cat(terms)),
            "loss_quality": torch.cat(errors).mean(),
        }

    def _training_prompts(
        self, sample: Any, valid: np.ndarray, proposed: np.ndarray
    ) -> tuple[np.ndarray, list[Mask]]:
        """Points, at least one, and the mask that each should give: empty on background."""
        masks = [instance.mask for instance in sample.record.instances]
        chosen = torch.randperm(len(masks))[: self.prompts].tolist()
        if not len(proposed) and not chosen:
            proposed = torch.rand(1, 2).numpy() * (np.array(valid.shape[::-1]) - 1)
        own = proposed[torch.randperm(len(proposed))[: max(self.own_prompts, not chosen)].tolist()]
        order = sorted(range(len(masks)), key=lambda i: -masks[i].area)
        owners = paint([masks[i] for i in order], [i + 1 for i in order], valid.shape) - 1
        columns, rows = own.round().astype(int).T
        usable = valid[rows, columns] | (not chosen)
        masks.append(Mask(np.zeros((0, 0), bool), 0, 0, valid.shape))
        targets = chosen + owners[rows, columns][usable].tolist()
        return np.concatenate([sample.points[chosen], own[usable]]), [masks[i] for i in targets]

    def _assign(
        self, points: np.ndarray, masks: list[Mask], grid: Sequence[int]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Prompt indices and their boxes, for each window size.

        Some objects stay in a window too small for them, so that it learns to reach its edge.
        """
        pending = np.arange(len(points))
        extents = np.array([mask.box for mask in masks])
        real = np.array([mask.area > 0 for mask in masks])
        for window in self.windows:
            boxes = self._place(points[pending], window, grid)
            beyond = ((extents[pending] - boxes) * (-1, -1, 1, 1) > 0).any(1) & real[pending]
            passed = beyond & (torch.rand(len(pending)).numpy() < 0.6)
            passed &= (passed.cumsum() <= 3) & (window != self.windows[-1])
            if not passed.all():
                yield pending[~passed], boxes[~passed]
            pending = pending[passed]


def to_mask(decoded: Decoded, zoom: tuple[float, float], shape: tuple[int, int]) -> Mask:
    """The mask in an image of `shape`, which was enlarged by `zoom` (x, y) to be decoded."""
    logits = decoded.logits
    count, parts, stats, _ = cv2.connectedComponentsWithStats((logits > 0).view(np.uint8))
    if count > 2:  # specks would spoil an object's length and width
        speck = stats[:, 4] < 0.15 * stats[1:, 4].max()
        logits = np.where(speck[parts], -np.abs(logits), logits)
    x, y, w, h = cv2.boundingRect((logits > 0).view(np.uint8))
    corner = np.array(decoded.window[:2])
    cells = np.clip([(x - 1, y - 1), (x + w + 1, y + h + 1)], 0, logits.shape[::-1])
    low, high = np.minimum(((cells * STRIDE + corner) / zoom).round().astype(int), shape[::-1])
    if not w or (high <= low).any():
        return Mask(np.zeros((0, 0), bool), 0, 0, shape)
    start = ((low + 0.5) * zoom - corner) / STRIDE - 0.5
    to_cells = np.array([[zoom[0] / STRIDE, 0, start[0]], [0, zoom[1] / STRIDE, start[1]]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    size = tuple((high - low).tolist())
    resized = cv2.warpAffine(logits, to_cells, size, None, flags, cv2.BORDER_REPLICATE)
    return Mask.from_array(resized > 0, low[0], low[1], shape)
