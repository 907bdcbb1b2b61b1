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
            each = boxes.tolist(), quality.sigmoid().tolist(), cut.tolist()
            for prompt, own, box, score, is_cut in zip(batch, logits, *each, strict=True):
                if is_cut and window != windows[-1]:
                    again.append(prompt)
                else:
                    yield Decoded(prompt, own, tuple(box), score, is_cut)
        pending = np.array(again, int)


def to_mask(decoded: Decoded, zoom: tuple[float, float], shape: tuple[int, int]) -> Mask:
    """The mask in an image of `shape`, which was enlarged by `zoom` (x, y) to be decoded."""
    logits = _without_specks(decoded.logits)
    x, y, w, h = cv2.boundingRect((logits > 0).view(np.uint8))
    left, width, across = _span(x, w, logits.shape[1], decoded.window[0], zoom[0], shape[1])
    top, height, down = _span(y, h, logits.shape[0], decoded.window[1], zoom[1], shape[0])
    if min(w, width, height) <= 0:
        return Mask(np.zeros((0, 0), bool), 0, 0, shape)
    to_cells = np.array([[zoom[0] / STRIDE, 0, across], [0, zoom[1] / STRIDE, down]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    resized = cv2.warpAffine(logits, to_cells, (width, height), None, flags, cv2.BORDER_REPLICATE)
    return Mask.from_array(resized > 0, left, top, shape)


def _without_specks(logits: np.ndarray) -> np.ndarray:
    """They would spoil an object's length and width."""
    inside = (logits > 0).view(np.uint8)
    if len(cv2.findContours(inside, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]) < 2:
        return logits
    _, parts, stats, _ = cv2.connectedComponentsWithStats(inside)
    speck = stats[:, 4] < 0.15 * stats[1:, 4].max()
    speck[0] = False
    return np.where(speck[parts], -logits, logits)


def _span(
    first: int, count: int, cells: int, corner: int, zoom: float, side: int
) -> tuple[int, int, float]:
    """Along one axis, for `count` of a window's `cells` and one more at each end.

    Returns their first pixel in the image, their length there, and that pixel's place in cells.
    """
    low = min(round((max(first - 1, 0) * STRIDE + corner) / zoom), side)
    high = min(round((min(first + count + 1, cells) * STRIDE + corner) / zoom), side)
    return low, high - low, ((low + 0.5) * zoom - corner) / STRIDE - 0.5
