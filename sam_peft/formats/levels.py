"""Samples of more than 8 bits, as the 8 bits that SAM reads."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

_FULL_SCALES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)


class Levels(NamedTuple):
    """The values that become 0 and 255, and the median of the images that they are for."""

    low: float
    high: float
    middle: float

    def suit(self, middle: float) -> bool:
        """Whether an image with this median is of the same camera and exposure."""
        span = self.high - self.low
        less, more = sorted(abs(one) + span / 256 for one in (self.middle, middle))
        return more < 3 * less and abs(middle - self.middle) < span / 8


def _percentiles(pixels: np.ndarray) -> np.ndarray:
    """Low, high and middle. Hot pixels and no-data values do not set them."""
    step = max(1, round((pixels.size / 4e6) ** 0.5))
    sample = pixels[::step, ::step].astype(np.float64)
    sample = sample[np.isfinite(sample)]
    return np.percentile(sample, (0.01, 99.99, 50)) if sample.size else np.zeros(3)


def _levels(low: float, high: float, middle: float, whole: bool) -> Levels:
    """Data that uses a usual range, such as 0 to 1 or 12 bits, keeps it; the rest is stretched."""
    top = next((scale for scale in _FULL_SCALES if high <= scale), high)
    if low == high or (low >= 0 and high - low > top / 8):
        low, high = 0, top
    elif whole:
        high = max(high, low + 255)  # or the noise of an empty frame would fill the range
    return Levels(float(low), float(high), float(middle))


def shared_levels(images: Iterable[np.ndarray]) -> Levels | None:
    """One range for all deep `images`, so that a bright speck does not darken the rest of one."""
    deep = [(_percentiles(one), one.dtype.kind in "iu") for one in images if one.dtype != np.uint8]
    if not deep:
        return None
    deep.sort(key=lambda one: one[0][1])
    (low, high, middle), whole = deep[(len(deep) - 1) // 2]
    return _levels(low, high, middle, whole)


def eight_bit(pixels: np.ndarray, levels: Levels | None = None) -> np.ndarray:
    """By `levels`, unless there are none or the image is of another camera: then by its own."""
    if pixels.dtype == np.uint8:
        return pixels
    low, high, middle = _percentiles(pixels)
    if not (levels and levels.suit(middle)):
        levels = _levels(low, high, middle, pixels.dtype.kind in "iu")
    low, high, _ = levels
    result = np.empty(pixels.shape, np.uint8)
    for row in range(0, len(pixels), 256):
        scaled = (pixels[row : row + 256].astype(np.float64).clip(low, high) - low) / (high - low)
        result[row : row + 256] = np.rint(np.nan_to_num(scaled) * 255)
    return result
