"""TIFF, whose depths and layouts go beyond what Pillow reads."""

from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from sam_peft.errors import UserError
from sam_peft.formats.limits import MAX_PIXELS


def tiff_header(path: Path) -> tuple[tuple[int, int], int]:
    """The stored (H, W) and the orientation tag."""
    with tifffile.TiffFile(path) as tiff:
        page, series = tiff.pages.first, tiff.series[0]
        if series.size > page.size and series.axes not in ("CYX", "SYX"):
            raise UserError(f"a stack of shape {series.shape}; save each plane as its own image")
        if series.size > 4 * MAX_PIXELS:
            raise UserError(f"its {series.shape} samples are past the limit; cut it into parts")
        return (page.imagelength, page.imagewidth), int(page.tags.valueof("Orientation", 1))


def tiff_pixels(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """The stored samples with channels last, and the palette if there is one."""
    from sam_peft.formats.images import opencv_pixels, pillow_pixels, turn_upright

    kinds = tifffile.PHOTOMETRIC
    with tifffile.TiffFile(path) as tiff:
        page, series = tiff.pages.first, tiff.series[0]
        plain = page.photometric in (kinds.MINISBLACK, kinds.RGB)
        whole_bytes = page.bitspersample in (8, 16, 32, 64)
        if plain and whole_bytes and page.compression in tifffile.TIFF.DECOMPRESSORS:
            pixels = series.asarray()
            if series.axes[0] != "Y":
                pixels = np.moveaxis(pixels, 0, -1)
            if pixels.shape[2:] == (2,) and series.axes == "CYX":
                pixels = np.pad(pixels, ((0, 0), (0, 0), (0, 1)))
            return pixels, None
        orientation = int(page.tags.valueof("Orientation", 1))
        deep_colour = page.samplesperpixel > 2 and page.bitspersample > 8
    # tifffile needs a further package for LZW and JPEG. These two turn the image as they decode.
    if deep_colour:
        pixels, palette = opencv_pixels(path), None
    else:
        with Image.open(path) as image:
            pixels, palette = pillow_pixels(image)
    return turn_upright(pixels, {6: 8, 8: 6}.get(orientation, orientation)), palette
