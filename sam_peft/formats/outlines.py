"""A mask as polygons that fill exactly its pixels, with few enough corners to edit by hand."""

from collections import defaultdict

import cv2
import numpy as np

from sam_peft.formats import shapes
from sam_peft.formats.mask import Mask

_TOLERANCE = 0.9  # pixels; of the first draft, to which corners are added until it is exact
_ROUNDS = 12


def _rings(crop: np.ndarray) -> list[np.ndarray]:
    """The rim and then the holes of one part, as the middles of pixel edges, in half pixels."""
    doubled = cv2.resize(crop.astype(np.uint8), None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    contours, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE)
    rings = []
    for number in np.argsort(hierarchy[0, :, 3], kind="stable"):
        corners = (contours[number][:, 0] + 1) // 2
        following = np.roll(corners, -1, axis=0)
        rings.append((corners + following)[(corners != following).any(axis=1)])
    return rings


def _joined(rings: list[np.ndarray], crop: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One ring, which reaches each hole by a cut of no width, and which points end a cut.

    A cut goes straight up from the top of its hole to the next edge, so that no two cross.
    """
    if len(rings) == 1:
        return rings[0], np.zeros(len(rings[0]), bool)
    hanging = defaultdict(list)
    for ring in rings[1:]:
        top = ring[:, 1].argmin()
        x, y = ring[top].tolist()
        gaps = np.flatnonzero(~crop[: y // 2, x // 2])
        hanging[x, 2 * (gaps[-1] + 1) if len(gaps) else 0] = np.roll(ring, -top, axis=0).tolist()
    points = []
    stack = [(x, y, False) for x, y in rings[0][::-1].tolist()]
    while stack:
        x, y, cut = stack.pop()
        hole = hanging.pop((x, y), None)
        points.append((x, y, cut or bool(hole)))
        if hole:
            start = (hole[0][0], hole[0][1], True)
            stack += [(x, y, True), start, *((hx, hy, False) for hx, hy in hole[:0:-1]), start]
    joined = np.array(points, np.int32)
    return joined[:, :2], joined[:, 2].astype(bool)


def _outline(part: Mask) -> np.ndarray:
    rings = _rings(part.crop)
    points, kept = _joined(rings, part.crop)
    draft = np.concatenate([cv2.approxPolyDP(ring, 2 * _TOLERANCE, True)[:, 0] for ring in rings])
    kept |= np.isin(points @ (1, 2**32), draft @ (1, 2**32))
    # The pixels on the two sides of each edge, in a crop with a border of one.
    (x0, y0), (x1, y1) = ((points + 1) // 2).T, ((points + 2) // 2).T
    wanted = np.pad(part.crop, 1)
    for _ in range(_ROUNDS):
        filled = np.asarray(shapes.polygon(points[kept] / 2 + 1, wanted.shape))
        wrong = filled != wanted
        if not wrong.any():
            break
        missed = np.flatnonzero((wrong[y0, x0] | wrong[y1, x1]) & ~kept)
        _, first, count = np.unique(kept.cumsum()[missed], return_index=True, return_counts=True)
        kept[missed[first + count // 2]] = True
    else:
        kept = (points - np.roll(points, 1, 0) != np.roll(points, -1, 0) - points).any(axis=1)
    return points[kept] / 2 + (part.x, part.y)


def outlines(mask: Mask) -> list[np.ndarray]:
    """One (N, 2) polygon of x and y for each connected part."""
    return [_outline(part) for part in shapes.parts(mask)]
