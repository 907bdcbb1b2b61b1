"""Decoding each prompt in a window round it, and keeping its mask as a box and a crop."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from sam_peft.formats.mask import Mask
from sam_peft.models.sam.decoder import STRIDE
from sam_peft.models.sam.encoder import PATCH

Box = tuple[int, int, int, int]
# As `InstanceHead.forward`: windows of the embedding and the detail, and a point in each.
Decode = Callable[[Tensor, Tensor | None, Tensor], Sequence[Tensor]]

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


def place_windows(points: np.ndarray, window: int | None, grid: Sequence[int]) -> np.ndarray:
    """(N, 4): the box in pixels of each point's window, moved inside the embedding."""
    whole = np.array([grid[1], grid[0]])
    size = whole if window is None else np.minimum(window, whole)
    corners = np.clip(np.round(points / PATCH - size / 2), 0, whole - size).astype(np.int64)
    return np.concatenate([corners, corners + size], 1) * PATCH


def decode_boxes(
    decode: Decode, features: Features, points: np.ndarray, boxes: np.ndarray
) -> Sequence[Tensor]:
    device = features.embedding.device
    w, h = ((boxes[0, 2:] - boxes[0, :2]) // PATCH).tolist()
    corners = torch.as_tensor(boxes[:, :2], device=device)
    embedding = _gather(features.embedding, corners // PATCH, h, w).float()
    detail = None
    if features.detail is not None:
        detail = _gather(features.detail, corners // STRIDE, 4 * h, 4 * w).float()
    return decode(
        embedding, detail, torch.as_tensor(points, dtype=torch.float32, device=device) - corners
    )


def decode_points(
    decode: Decode, features: Features, points: np.ndarray, windows: Sequence[int | None]
) -> Iterator[Decoded]:
    """Each point's mask, from the smallest window that holds it."""
    grid = features.embedding.shape[:2]
    budget = _TOKENS_AT_ONCE.get(features.embedding.device.type, _TOKENS_ON_ACCELERATOR)
    pending = np.arange(len(points))
    for window in windows:
        step = max(1, budget // (window**2 if window else grid.numel()))
        again = []
        for start in range(0, len(pending), step):
            batch = pending[start : start + step]
            boxes = place_windows(points[batch], window, grid)
            decoded, quality = decode_boxes(decode, features, points[batch], boxes)
            logits = decoded.cpu().numpy()
            edges = logits[:, :, 0], logits[:, 0], logits[:, :, -1], logits[:, -1]
            inner = boxes != (0, 0, grid[1] * PATCH, grid[0] * PATCH)
            cut = (np.stack([edge.max(1) > 0 for edge in edges], 1) & inner).any(1)
            for i, score in enumerate(quality.sigmoid().tolist()):
                if cut[i] and window != windows[-1]:
                    again.append(batch[i])
                else:
                    yield Decoded(batch[i], logits[i], tuple(boxes[i]), score, cut[i])
        pending = np.array(again, int)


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
