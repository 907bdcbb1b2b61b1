"""Samples of more than 8 bits, as the 8 bits that SAM reads."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

_NO_DATA = -9999  # or less, as maps mark it
_OVERSHOOT = 1.25  # of its range, which filtering or resizing can give an image of floats
_FULL_SCALES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)


class _Spread(NamedTuple):
    """Percentiles of an image. Hot pixels and no-data values do not set them."""

    least: float
    middle: float
    bright: float
    peak: float
    whole: bool  # numbers

    @classmethod
    def of(cls, pixels: np.ndarray) -> "_Spread":
        step = max(1, round((pixels.size / 4e6) ** 0.5))
        sample = pixels[::step, ::step].astype(np.float64)
        blank = (sample <= _NO_DATA) | (pixels.dtype == np.uint16) & (sample == 2**16 - 1)
        sample = sample[np.isfinite(sample) & ~blank]
        found = np.percentile(sample if sample.size else [0], (0.01, 50, 99, 99.99)).tolist()
        return cls._make([*found, pixels.dtype.kind in "iu"])

    def levels(self) -> "Levels":
        """Data that uses a usual range, such as 0 to 1 or 12 bits, keeps it; other is stretched."""
        low, high = self.least, self.peak
        reach = 1 if self.whole else _OVERSHOOT
        top = max(high, next((scale for scale in _FULL_SCALES if high <= scale * reach), 0))
        if low == high or (low >= 0 and high - low > top / 8):
            low, high = 0, top
        elif self.whole:
            high = max(high, low + 255)  # or the noise of an empty frame would fill the range
        return Levels(low, high, self.middle, self.peak)


class Levels(NamedTuple):
    """The values that become 0 and 255, and the median and peak of the images they are for."""

    low: float
    high: float
    middle: float
    peak: float

    def suit(self, image: _Spread) -> bool:
        """Whether it is of the same camera and exposure. It may be empty, or have bright specks."""
        less, more = sorted(map(abs, (self.middle, image.middle)))
        near = abs(image.middle - self.middle) < (self.high - self.low) / 8
        signal, noise = image.peak - image.middle, image.middle - image.least
        dim = 3 * noise < signal < (self.peak - self.middle) / 3
        return near and more <= 3 * less and image.bright <= self.high and not dim


def shared_levels(images: Iterable[np.ndarray]) -> Levels | None:
    """Those of the typical deep image, so that a bright speck does not darken the rest of one."""
    deep = [_Spread.of(image) for image in images if image.dtype != np.uint8]
    return sorted(deep, key=lambda one: one.peak)[(len(deep) - 1) // 2].levels() if deep else None


def eight_bit(pixels: np.ndarray, levels: Levels | None = None) -> np.ndarray:
    """By `levels` if they suit the image, and otherwise by its own."""
    if pixels.dtype == np.uint8:
        return pixels
    own = _Spread.of(pixels)
    low, high, *_ = levels if levels and levels.suit(own) else own.levels()
    result = np.empty(pixels.shape, np.uint8)
    for row in range(0, len(pixels), 256):
        scaled = (pixels[row : row + 256].astype(np.float64).clip(low, high) - low) / (high - low)
        result[row : row + 256] = np.rint(np.nan_to_num(scaled) * 255)
    return result
