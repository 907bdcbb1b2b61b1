"""Whether two image files are copies, or at least show one picture."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np

from sam_peft.formats.images import read_image


def digest(path: Path) -> str:
    found = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            found.update(block)
    return found.hexdigest()


def originals(paths: Iterable[Path]) -> dict[Path, Path]:
    """For each file, the first of those that have its bytes."""
    sizes = {path: path.stat().st_size for path in paths}
    uses, first = Counter(sizes.values()), dict[str, Path]()
    return {
        path: first.setdefault(digest(path), path) if uses[size] > 1 else path
        for path, size in sizes.items()
    }


def sketch(path: Path) -> np.ndarray:
    """A grey copy of an image, small enough that compressing the image leaves it as it is."""
    grey = cv2.cvtColor(read_image(path), cv2.COLOR_RGB2GRAY)
    size = np.clip(np.array(grey.shape[::-1]) // 8, 1, 128).tolist()
    return cv2.resize(grey, size, interpolation=cv2.INTER_AREA)


def look_alike(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two sketches are of one picture, whatever was done to its contrast."""

    def explains(x: np.ndarray, y: np.ndarray) -> bool:
        in_order = y.ravel()[np.argsort(x, None, "stable")]
        # A flat sketch follows from any other, and a faint one leaves less room for noise.
        flat, tolerance = np.ptp(y) < 4 <= np.ptp(x), np.clip(np.ptp(y) / 3, 4, 12)
        return not flat and bool(cv2.absdiff(in_order, np.sort(y, None)).max() < tolerance)

    return a.shape == b.shape and (explains(a, b) or explains(b, a))
