"""One mask image: its pixels as a mask for each value, and a record as pixels."""

import zlib
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from sam_peft.errors import UserError
from sam_peft.formats import shapes
from sam_peft.formats.atomic import atomic_path
from sam_peft.formats.class_names import Value
from sam_peft.formats.decoding import INVERTING, read_pixels
from sam_peft.formats.files import is_jpeg
from sam_peft.formats.mask import Mask, paint
from sam_peft.formats.records import Legend, Record

VOID = 255


@dataclass(frozen=True)
class Patch:
    """The pixels of one value. A palette gives both a number and a colour."""

    number: int | None
    colour: tuple[int, int, int]
    mask: Mask


def _plain(pixels: np.ndarray) -> np.ndarray:
    """Without alpha, where transparent is background, and with one channel where three agree."""
    if pixels.ndim == 3 and pixels.shape[2] in (2, 4):
        colours, shown = pixels[..., :-1], pixels[..., -1:] > 127
        drawn_in_black = not shown.all() and not (colours * shown).any()
        pixels = shown * np.uint8(255) if drawn_in_black else colours * shown
    if pixels.ndim == 3 and (pixels == pixels[..., :1]).all():
        return pixels[..., 0]
    if pixels.ndim == 3 and (pixels.shape[2] != 3 or pixels.dtype != np.uint8):
        raise UserError("a mask has one channel, or 8-bit RGB colours")
    return pixels


def _has_soft_edges(pixels: np.ndarray) -> bool:
    """Many levels, of which only those near 0 and 255 fill any area."""
    levels = cv2.calcHist([pixels.reshape(len(pixels), -1)], [0], None, [256], [0, 256])
    if np.count_nonzero(levels) < 9:
        return False
    kernel = np.ones((3, 3), np.uint8)
    flat = pixels[cv2.morphologyEx(pixels, cv2.MORPH_GRADIENT, kernel) == 0]
    return bool((flat > 240).any() and ((flat < 15) | (flat > 240)).mean() > 0.999)


def read_patches(path: Path) -> tuple[list[Patch], bool]:
    """Each value's pixels, and whether soft edges were cut at half brightness."""
    pixels, palette = read_pixels(path)
    if palette is not None and np.array_equal(palette, INVERTING):
        palette = None  # It shows the objects in black, but their value is still 255.
    pixels = np.ascontiguousarray(_plain(pixels))
    lossy = is_jpeg(path)
    if lossy and (
        ((pixels > 40) & (pixels < 215)).sum() > (pixels >= 215).sum() or 0 < pixels.max() < 128
    ):
        raise UserError("JPEG compression has mixed this mask's values; export it as PNG")
    soft = lossy or (palette is None and pixels.dtype == np.uint8 and _has_soft_edges(pixels))
    if soft:
        pixels = _plain((pixels > 127) * np.uint8(255))
    coloured = pixels.ndim == 3
    if coloured:
        pixels = (pixels[..., 0].astype(np.int32) << 8 | pixels[..., 1]) << 8 | pixels[..., 2]
    # Each value starts a run, so only those few pixels are sorted.
    values = np.union1d(pixels[:, 1:][pixels[:, 1:] != pixels[:, :-1]], pixels[:, 0])
    if not np.isfinite(values).all() or (values % 1).any():
        raise UserError("a mask holds whole numbers, and this one has fractions")
    shapes.check_size(len(values) - 1, 0)
    ranks = np.empty(pixels.shape, np.min_scalar_type(len(values)))
    for row in range(0, len(pixels), 256):
        ranks[row : row + 256] = np.searchsorted(values, pixels[row : row + 256]) + 1
    patches = []
    for value, mask in zip(
        map(int, values), shapes.by_value(ranks, 0, 0, ranks.shape), strict=True
    ):
        if coloured:
            patches.append(Patch(None, (value >> 16, value >> 8 & 255, value & 255), mask))
        else:
            red, green, blue = [value] * 3 if palette is None else palette[value].tolist()
            patches.append(Patch(value, (red, green, blue), mask))
    return patches, soft


def _class_map(legend: Legend, record: Record) -> np.ndarray:
    values: list[Value] = list(legend.values or range(1, len(legend.classes) + 1))
    unused: Value = (VOID,) * 3 if isinstance(values[0], tuple) else VOID
    background = unused if legend.background is None else legend.background
    if background == 0 and isinstance(values[0], tuple):
        background = (0, 0, 0)
    table = np.array([background, *values])
    masks, labels = [i.mask for i in record.instances], [i.label + 1 for i in record.instances]
    labelled = paint(masks, labels, record.shape, np.min_scalar_type(len(table)))
    return table.astype(np.uint8 if table.max() < 256 else np.uint16)[labelled]


def _id_map(record: Record) -> np.ndarray:
    """Objects are numbered from 1 in their order. Where two overlap, the smaller is on top."""
    order = sorted(enumerate(record.instances, 1), key=lambda item: -item[1].mask.area)
    masks, ids = [instance.mask for _, instance in order], [number for number, _ in order]
    if len(ids) < 2**16:
        return paint(masks, ids, record.shape, np.uint8 if len(ids) < VOID else np.uint16)
    # PNG stops at 16 bits, so the id is 65536 red + 256 green + blue.
    return paint(masks, ids, record.shape, ">u4")[..., None].view(np.uint8)[..., 1:]


def write_mask_image(path: str | Path, legend: Legend, record: Record) -> None:
    """Write a PNG of object ids or, for regions, of the legend's values."""
    pixels = _class_map(legend, record) if legend.task == "regions" else _id_map(record)
    with atomic_path(path) as partial:
        Image.fromarray(pixels).save(partial, "PNG", compress_level=1, compress_type=zlib.Z_RLE)
