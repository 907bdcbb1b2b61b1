"""Polygons, ellipses and run lengths as masks, at a cost that follows the object's size."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import shapely
from pycocotools import mask as coco_mask

from sam_peft.errors import UserError
from sam_peft.formats.decoding import turn_upright
from sam_peft.formats.limits import MAX_BOX_PIXELS, MAX_OBJECTS, MAX_OUTLINE
from sam_peft.formats.mask import Mask

Shape = tuple[int, int]


def check_size(objects: int, box_pixels: int) -> None:
    if objects > MAX_OBJECTS:
        raise UserError(f"more than the limit of {MAX_OBJECTS:,} objects in one image")
    if box_pixels > MAX_BOX_PIXELS:
        raise UserError(
            f"the objects' boxes cover more than the limit of {MAX_BOX_PIXELS:,} pixels"
        )


def empty(shape: Shape) -> Mask:
    return Mask(np.zeros((0, 0), bool), 0, 0, shape)


def _run_lengths(text: str) -> np.ndarray:
    """COCO's string: 5 bits and a go-on bit a character, each run less the run two before it."""
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - 48
    if not codes.size or codes.min() < 0 or codes.max() > 63 or codes[-1] & 32:
        raise UserError("its run-length code is damaged")
    last = np.flatnonzero(codes < 32)
    lengths = np.diff(last, prepend=-1)
    first = last - lengths + 1
    places = np.arange(len(codes)) - first.repeat(lengths)
    runs = np.add.reduceat((codes & 31) << 5 * places, first)
    runs -= (codes[last] >> 4) << 5 * lengths
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def from_rle(counts: str | Sequence[int], shape: Shape) -> Mask:
    """Decoded here because pycocotools makes an image-sized array, and trusts the runs."""
    height, width = shape
    runs = _run_lengths(counts) if isinstance(counts, str) else np.array(counts, np.int64)
    if runs.min() < 0 or runs.max() > height * width or runs.sum() != height * width:
        raise UserError(f"its run-length code does not fill an image of {width} x {height}")
    edges = runs.cumsum()[: len(runs) // 2 * 2].reshape(-1, 2)
    edges = edges[edges[:, 0] < edges[:, 1]] - (0, 1)  # each run's first and last pixel
    if not len(edges):
        return empty(shape)
    columns, rows = np.divmod(edges, height)
    wraps = (columns[:, 0] < columns[:, 1]).any()
    top, bottom = (0, height) if wraps else (int(rows.min()), int(rows.max()) + 1)
    left, right = int(columns[0, 0]), int(columns[-1, 1]) + 1
    edges = (columns - left) * (bottom - top) + rows - top + (0, 1)
    runs = np.diff(edges.ravel(), prepend=0, append=(right - left) * (bottom - top))
    crop = (np.arange(len(runs)) % 2 == 1).repeat(runs).reshape(right - left, bottom - top)
    return Mask(np.ascontiguousarray(crop.T), left, top, shape)


def polygon(points: Any, shape: Shape) -> Mask:
    """The pixels that pycocotools fills. (0, 0) is the top left corner of the first pixel."""
    corners = np.array(points, np.float64).reshape(-1, 2)
    if len(corners) < 3:
        return empty(shape)
    # pycocotools allocates for the outline's length, in 32-bit integers, and checks nothing.
    if not (np.abs(corners) <= 10 * max(*shape, 1000)).all():
        raise UserError("it has a point that is not a number, or is far outside the image")
    if np.abs(corners - np.roll(corners, 1, axis=0)).max(axis=1).sum() > MAX_OUTLINE:
        raise UserError(f"its outline is longer than the limit of {MAX_OUTLINE:,} pixels")
    (rle,) = coco_mask.frPyObjects([corners.ravel().tolist()], *shape)
    return from_rle(rle["counts"].decode(), shape)


def rectangle(x0: float, y0: float, x1: float, y1: float, shape: Shape) -> Mask:
    return polygon([x0, y0, x1, y0, x1, y1, x0, y1], shape)


def ellipse(centre: Any, radii: Any, angle: float, shape: Shape) -> Mask:
    """`angle` is in radians, clockwise on the screen."""
    turn = np.linspace(0, 2 * np.pi, 360, endpoint=False)
    (x, y), (rx, ry) = map(float, centre), map(float, radii)
    rim = complex(x, y) + (rx * np.cos(turn) + 1j * ry * np.sin(turn)) * np.exp(1j * angle)
    return polygon(np.column_stack([rim.real, rim.imag]), shape)


def is_loop(points: Any) -> bool:
    """Whether a line ends so near its start that it was drawn as an outline."""
    corners = np.array(points, np.float64).reshape(-1, 2)
    length = np.linalg.norm(np.diff(corners, axis=0), axis=1).sum()
    return len(corners) > 3 and bool(np.linalg.norm(corners[0] - corners[-1]) < length / 5)


def union(masks: Sequence[Mask], shape: Shape) -> Mask:
    masks = [mask for mask in masks if mask.area]
    if len(masks) < 2:
        return masks[0] if masks else empty(shape)
    boxes = np.array([mask.box for mask in masks])
    (left, top), (right, bottom) = boxes[:, :2].min(0).tolist(), boxes[:, 2:].max(0).tolist()
    crop = np.zeros((bottom - top, right - left), bool)
    for mask, (x0, y0, x1, y1) in zip(masks, boxes - (left, top, left, top), strict=True):
        crop[y0:y1, x0:x1] |= mask.crop
    return Mask(crop, left, top, shape)


def meeting_boxes(first: Sequence[Mask], second: Sequence[Mask]) -> list[list[int]]:
    """The index in each list of every pair of masks whose boxes share a pixel."""

    def boxes(masks: Sequence[Mask]) -> np.ndarray:
        corners = np.reshape([mask.box for mask in masks], (-1, 4))
        return shapely.box(*(corners + np.array([0.25, 0.25, -0.25, -0.25])).T)

    return shapely.STRtree(boxes(second)).query(boxes(first)).T.tolist()


def nested(outlines: Sequence[Any], shape: Shape) -> Mask:
    """The polygons of one object together. One that lies wholly inside the others is a hole."""
    if len(outlines) == 1:
        return polygon(outlines[0], shape)
    rings, box_pixels = {}, 0
    for outline in outlines:
        ring = polygon(outline, shape)
        box_pixels += ring.crop.size
        check_size(len(outlines), box_pixels)
        rings[ring.box, ring.crop.tobytes()] = ring  # A repeated polygon is no hole.
    filled = sorted((ring for ring in rings.values() if ring.area), key=lambda ring: -ring.area)
    whole = union(filled, shape)
    crop = np.zeros_like(whole.crop)
    for ring in filled:
        window = crop[ring.y - whole.y :, ring.x - whole.x :][
            : len(ring.crop), : ring.crop.shape[1]
        ]
        window[ring.crop] = not window[ring.crop].all()
    return Mask.from_array(crop, whole.x, whole.y, shape)


def without(mask: Mask, other: Mask) -> Mask:
    if not mask.overlap(other):
        return mask
    both = union([mask, other], mask.shape)
    top, left = other.y - both.y, other.x - both.x
    both.crop[top : top + len(other.crop), left : left + other.crop.shape[1]] &= ~other.crop
    return Mask.from_array(both.crop, both.x, both.y, mask.shape)


def by_value(values: np.ndarray, x: int, y: int, shape: Shape) -> list[Mask]:
    """One mask for each of 1, 2, ... in a map whose corner lies at (x, y)."""
    from scipy.ndimage import find_objects

    boxes = find_objects(values)
    check_size(len(boxes), sum(values[box].size for box in boxes if box))
    return [
        Mask(values[box] == value, x + box[1].start, y + box[0].start, shape)
        if box
        else empty(shape)
        for value, box in enumerate(boxes, 1)
    ]


def count_parts(mask: Mask) -> int:
    return cv2.connectedComponents(mask.crop.astype(np.uint8))[0] - 1


def parts(mask: Mask) -> list[Mask]:
    """The connected parts; pixels that touch at a corner are connected."""
    _, values = cv2.connectedComponents(mask.crop.astype(np.uint8))
    return by_value(values, mask.x, mask.y, mask.shape)


def turned(mask: Mask, orientation: int) -> Mask:
    """A mask that was drawn on an image's stored pixels, on the upright image."""
    left, top, right, bottom = mask.box
    height, width = mask.shape
    if orientation > 4:
        left, top, right, bottom, height, width = top, left, bottom, right, width, height
    x = width - right if orientation in (2, 3, 6, 7) else left
    y = height - bottom if orientation in (3, 4, 7, 8) else top
    return Mask(turn_upright(mask.crop, orientation).copy(), x, y, (height, width))
