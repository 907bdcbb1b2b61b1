"""Prompt samplers: from the foreground head's maps to one point for each mask."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import cv2
import numpy as np
from mmengine.logging import print_log

from sam_peft.models.sam.decoder import STRIDE
from sam_peft.registry import MODELS

# A sampler takes the foreground and centre probabilities, each (H / 4, W / 4), and the typical
# object's size in pixels. It returns points (N, 2: x, y in pixels) and their confidences (N,).
Prompts = tuple[np.ndarray, np.ndarray]
Sampler = Callable[[np.ndarray, np.ndarray, float], Prompts]


def sample_prompts(sampler: Sampler, chances: np.ndarray, classes: int, size: float) -> Prompts:
    """Run `sampler` on the foreground head's probabilities (h, w, maps)."""
    return sampler(chances[..., :classes].max(2), np.ascontiguousarray(chances[..., -1]), size)


@MODELS.register_module()
@dataclass
class PeakPrompts:
    """The centre map's local maxima over `threshold`, within `radius` cells."""

    threshold: float = 0.2
    radius: int = 2
    needs_centres: ClassVar[bool] = True

    def __call__(self, foreground: np.ndarray, centres: np.ndarray, size: float) -> Prompts:
        smooth = cv2.GaussianBlur(centres, (3, 3), 0.7)
        highest = cv2.dilate(smooth, np.ones((2 * self.radius + 1,) * 2, np.uint8))
        rows, columns = np.nonzero((smooth >= highest) & (centres > self.threshold))
        # Of equal neighbours on a plateau, one is enough. Peaks of two heights are two objects.
        cells = np.stack([rows, columns]) // (2 * self.radius + 1)
        first = np.unique([*cells, smooth[rows, columns]], axis=1, return_index=True)[1]
        rows, columns = rows[first], columns[first]
        points = np.stack([columns, rows], 1) * STRIDE + (STRIDE - 1) / 2
        return points.astype(np.float32), centres[rows, columns]


@MODELS.register_module()
@dataclass
class GridPrompts:
    """Section III-C of the DSGA paper: the foreground's centroid in each salient cell.

    Args:
        cell: g, in pixels; by default half the typical object's size.
        threshold: The share of foreground that makes a cell salient.
        least, most: n_min and n_max.
    """

    cell: int | None = None
    threshold: float = 0.1
    least: int = 1
    most: int | None = None
    needs_centres: ClassVar[bool] = False

    def __call__(self, foreground: np.ndarray, centres: np.ndarray, size: float) -> Prompts:
        cell = self.cell or max(STRIDE, round(size / 2))
        mask = cv2.resize(foreground, None, fx=STRIDE, fy=STRIDE) > 0.5
        tops, lefts = (np.arange(0, length, cell) for length in mask.shape)
        filled = np.add.reduceat(np.add.reduceat(mask, tops, 0, np.int32), lefts, 1)
        heights, widths = np.diff(tops, append=len(mask)), np.diff(lefts, append=mask.shape[1])
        saliency = (filled / np.outer(heights, widths)).ravel()  # equation 11

        count = max((saliency > self.threshold).sum(), min(self.least, (saliency > 0).sum()))
        if self.most is not None and count > self.most:
            message = f"{count} cells hold foreground, but only {self.most} get a prompt."
            print_log(message, "current", logging.WARNING)
            count = self.most
        points = np.zeros((count, 2), np.float32)
        for point, index in zip(points, np.argsort(-saliency, kind="stable"), strict=False):
            top, left = tops[index // len(lefts)], lefts[index % len(lefts)]
            pixels = np.argwhere(mask[top : top + cell, left : left + cell])
            centroid = np.floor(pixels.mean(0))  # equation 12
            point[::-1] = pixels[((pixels - centroid) ** 2).sum(1).argmin()] + (top, left)
        return points, np.ones(count, np.float32)
