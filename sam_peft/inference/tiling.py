"""Running a model that was trained on crops over an image of any size."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, product

import cv2
import numpy as np
import torch
from torch import Tensor

from sam_peft.datasets.scale import PAD_COLOUR
from sam_peft.errors import UserError
from sam_peft.models.sam.workers import side_by_side

Encode = Callable[[Tensor], Sequence[Tensor]]
_Corners = list[tuple[int, int]]
_Encoded = tuple[_Corners, Sequence[Tensor]]

MAX_WORKING_PIXELS = 2_000_000_000
_GRID = 16  # tiles start at whole tokens
_SHRINK = 0.93  # an image is shrunk by up to this, where that saves a row or column of tiles
_PIXELS_AT_ONCE = 32 * 224**2  # of all workers together, which bounds their memory


@dataclass(frozen=True)
class Tiling:
    """Square tiles of `size` pixels that share at least `overlap`, `batch` at a time.

    Up to `workers` batches are encoded at once, where torch has that many threads.
    Regions are predicted at each of `region_zooms` times the working scale, and averaged.
    """

    size: int = 224
    overlap: int = 16
    batch: int = 4
    region_zooms: Sequence[float] = (1,)
    workers: int = 8

    def __post_init__(self) -> None:
        if self.size % _GRID or self.overlap % _GRID or not 0 <= self.overlap < self.size:
            raise UserError(f"{self}: size and overlap are multiples of {_GRID}, size the larger.")
        zooms = self.region_zooms
        if not 0 < len(zooms) <= 8 or not all(0.25 <= zoom <= 4 for zoom in zooms):
            raise UserError(f"region_zooms are 1 to 8 numbers from 0.25 to 4, not {zooms}.")

    def fit(self, length: float) -> int:
        """The nearest side to `length` that tiles cover without waste."""
        if length <= self.size:
            return max(1, round(length))
        step = self.size - self.overlap
        covered = self.size + int((length - self.size) // step) * step
        return covered if covered >= _SHRINK * length else round(length / _GRID) * _GRID

    def resize(self, image: np.ndarray, shape: tuple[float, float]) -> np.ndarray:
        """`image` at about `shape` (H, W)."""
        h, w = (self.fit(length) for length in shape)
        if max(h, self.size) * max(w, self.size) > MAX_WORKING_PIXELS:
            raise UserError(f"At this scale the image has {w} x {h} pixels. Give a lower --scale.")
        shrinks = h * w < image.shape[0] * image.shape[1]
        return cv2.resize(image, (w, h), None, 0, 0, cv2.INTER_AREA if shrinks else cv2.INTER_CUBIC)

    def starts(self, length: int) -> list[int]:
        count = 1 + -(-(length - self.size) // (self.size - self.overlap))
        places = np.linspace(0, (length - self.size) // _GRID, count).round().astype(int)
        return (places * _GRID).tolist()

    def _shares(self, length: int, stride: int) -> dict[int, Tensor]:
        """Each tile's weights along one axis: least at its edges, and summing to 1 over tiles."""
        cells = self.size // stride
        ramp = torch.minimum(torch.arange(cells), torch.arange(cells).flip(0)) + 0.5
        total = torch.zeros(length // stride)
        spans = {s: slice(s // stride, s // stride + cells) for s in self.starts(length)}
        for span in spans.values():
            total[span] += ramp
        return {start: ramp / total[span] for start, span in spans.items()}

    def _encoded(self, image: np.ndarray, encode: Encode) -> Iterator[_Encoded]:
        def work(batch: _Corners) -> _Encoded:
            tiles = np.stack([image[y : y + self.size, x : x + self.size] for y, x in batch])
            return batch, encode(torch.from_numpy(tiles).movedim(3, 1))

        corners = list(product(self.starts(image.shape[0]), self.starts(image.shape[1])))
        batches = [corners[at : at + self.batch] for at in range(0, len(corners), self.batch)]
        full = len(corners) // self.batch  # beside a short batch, a worker would stand idle
        most = min(self.workers, _PIXELS_AT_ONCE // (self.batch * self.size**2))
        return chain(side_by_side(work, batches[:full], most), map(work, batches[full:]))

    def blend(self, image: np.ndarray, encode: Encode) -> list[Tensor]:
        """Join the maps that `encode` gives for tiles into maps (h, w, C) of the whole image.

        `image` comes from `resize`, and is padded if it is smaller than a tile. `encode` takes
        uint8 tiles (B, 3, size, size) and returns maps (B, C, size / stride, size / stride), of any
        strides. They are kept in float16, which is what bounds the memory of a large image.
        """
        below, beside = (max(0, self.size - length) for length in image.shape[:2])
        if below or beside:
            image = cv2.copyMakeBorder(image, 0, below, 0, beside, 0, None, PAD_COLOUR)
        h, w = image.shape[:2]
        joined: list[Tensor] = []
        shares = []
        for batch, encoded in self._encoded(image, encode):
            for index, maps in enumerate(encoded):
                cells = maps.shape[2]
                stride = self.size // cells
                if index == len(joined):
                    shape = h // stride, w // stride, maps.shape[1]
                    joined.append(maps.new_zeros(shape, dtype=torch.float16))
                    shares.append((self._shares(h, stride), self._shares(w, stride)))
                down, across = shares[index]
                weights = torch.stack([down[y][:, None] * across[x] for y, x in batch])
                weighted = maps.movedim(1, 3) * weights[..., None].to(maps.device)
                for (y, x), tile in zip(batch, weighted.half(), strict=True):
                    top, left = y // stride, x // stride
                    joined[index][top : top + cells, left : left + cells] += tile
        return joined
