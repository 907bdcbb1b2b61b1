"""Photos with their masks drawn on."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from sam_peft.formats.atomic import atomic_path
from sam_peft.formats.mask import Mask
from sam_peft.formats.palette import distinct_colour
from sam_peft.formats.records import Legend, Record

OVERLAY_PIXELS = 6_000_000
LONGEST_JPEG_SIDE = 65_000
IGNORE_COLOUR = (150, 150, 150)
TINT = 0.3
FRACTION_BITS = 4


def outlines(mask: Mask) -> tuple[np.ndarray, ...]:
    """The rims of a mask's parts and holes, each (N, 1, 2): x and y of pixels in the image."""
    pixels = mask.crop.view(np.uint8)
    offset = mask.x, mask.y
    return tuple(cv2.findContours(pixels, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=offset)[0])


def shrink(image: np.ndarray, pixels: float) -> np.ndarray:
    """The image with at most about `pixels` pixels; itself where it is that small already."""
    height, width = image.shape[:2]
    factor = min(np.sqrt(pixels / (height * width)), LONGEST_JPEG_SIDE / max(height, width))
    if factor >= 1:
        return image
    size = max(round(width * factor), 1), max(round(height * factor), 1)
    # Halving, then interpolating, is several times faster than averaging by an odd factor.
    while image.shape[1] >= 2 * size[0] and image.shape[0] >= 2 * size[1]:
        image = cv2.resize(image, (image.shape[1] // 2, image.shape[0] // 2))
    return cv2.resize(image, size)


def draw_overlay(image_rgb: np.ndarray, record: Record, legend: Legend) -> np.ndarray:
    """Tint and outline each mask: a colour a class or, with one class of object, an object."""
    photo = shrink(image_rgb, OVERLAY_PIXELS)
    zoom = np.divide(photo.shape[1::-1], record.shape[::-1])
    by_class = legend.task == "regions" or len(legend.classes) > 1
    coloured = [(mask, IGNORE_COLOUR) for mask in record.ignore] + [
        (instance.mask, distinct_colour(instance.label if by_class else index))
        for index, instance in reversed(list(enumerate(record.instances)))
    ]
    gain, shift = zoom * 2**FRACTION_BITS, (zoom - 1) / 2 * 2**FRACTION_BITS
    shapes = [
        ([(rim * gain + shift).astype(np.int32) for rim in outlines(mask)], colour)
        for mask, colour in coloured
    ]
    canvas = photo.copy()
    for rims, colour in shapes:
        cv2.fillPoly(canvas, rims, colour, shift=FRACTION_BITS)
    cv2.addWeighted(canvas, TINT, photo, 1 - TINT, 0, dst=canvas)
    thickness = 1 if canvas.shape[0] * canvas.shape[1] < OVERLAY_PIXELS / 3 else 2
    for rims, colour in shapes:
        cv2.polylines(canvas, rims, True, colour, thickness, shift=FRACTION_BITS)
    return canvas


def write_overlay(path: str | Path, image_rgb: np.ndarray, record: Record, legend: Legend) -> None:
    """Write the overlay in the format of `path`'s suffix; JPEG is much the quickest."""
    with atomic_path(path) as partial:
        picture = Image.fromarray(draw_overlay(image_rgb, record, legend))
        picture.save(partial, quality=88, subsampling=0, compress_level=1)
