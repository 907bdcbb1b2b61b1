"""Image files decoded at their own depth, for photos and masks alike."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from sam_peft.errors import UserError
from sam_peft.formats.files import APPLE_SUFFIXES, is_jpeg, read_json
from sam_peft.formats.limits import MAX_PIXELS

# Pillow has one limit for the whole process, and its own is below ours.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)

TOO_LARGE = f"more than the limit of {MAX_PIXELS // 10**6} megapixels; cut it into parts"

INVERTING = np.arange(256, dtype=np.uint8)[::-1, None].repeat(3, 1)  # ImageJ's palette for masks

Pixels = tuple[np.ndarray, np.ndarray | None]  # samples, and the (256, 3) palette they index


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    """The image's bytes; a LabelMe file stands for the image inside it."""
    try:
        if path.suffix.lower() == ".json":
            yield io.BytesIO(base64.b64decode(read_json(path)["imageData"]))
        else:
            with path.open("rb") as file:
                yield file
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except FileNotFoundError as error:
        raise UserError(f"{path}: no such file") from error
    except Image.DecompressionBombError as error:
        raise UserError(f"{path}: {TOO_LARGE}") from error
    except UnidentifiedImageError as error:
        if path.suffix.lower() in APPLE_SUFFIXES:
            raise UserError(f"{path}: HEIC cannot be read; convert it to JPEG") from error
        raise UserError(f"{path}: not an image, or damaged") from error
    except Exception as error:  # Decoders answer damaged bytes with every kind of exception.
        raise UserError(f"{path}: cannot be read as an image ({error})") from error


def _is_tiff(file: IO[bytes]) -> bool:
    file.seek(0)
    signature = file.read(4)
    file.seek(0)
    return signature in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def _header(file: IO[bytes]) -> tuple[tuple[int, int], int]:
    if _is_tiff(file):
        import tifffile

        with tifffile.TiffFile(file) as tiff:
            page, series = tiff.pages.first, tiff.series[0]
            channels = series.axes in ("CYX", "QYX") and series.shape[0] <= 4
            if series.size > page.size and not (channels and page.samplesperpixel == 1):
                raise UserError(f"a stack of shape {series.shape}; save each plane as one image")
            height, width = page.imagelength, page.imagewidth
            orientation = page.tags.valueof("Orientation", 1)
            if series.size > 4 * MAX_PIXELS:
                raise UserError(TOO_LARGE)
    else:
        with Image.open(file) as image:
            # The base method reads the header alone, where PNG's own decodes the pixels.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
            width, height = image.size
    if height * width > MAX_PIXELS:
        raise UserError(TOO_LARGE)
    if not height * width:
        raise UserError("it has no pixels")
    orientation = int(orientation) if orientation in range(1, 9) else 1
    return ((width, height) if orientation > 4 else (height, width)), orientation


def image_header(path: Path) -> tuple[tuple[int, int], int]:
    """The upright (H, W) and the EXIF orientation (1 to 8), without decoding the pixels."""
    with _opened(path) as file:
        return _header(file)


def check_whole(path: Path) -> None:
    """Raise if the pixels are cut short or damaged, decoding no more than that takes."""
    if not is_jpeg(path):
        read_pixels(path)
        return
    with _opened(path) as file, Image.open(file) as image:
        image.draft(None, (1, 1))
        image.load()


def turn_upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    rows = -1 if orientation in (3, 4, 7, 8) else 1
    columns = -1 if orientation in (2, 3, 6, 7) else 1
    return pixels[::rows, ::columns]


def pillow_pixels(image: Image.Image) -> Pixels:
    """Grey or RGB samples, with alpha if any, or a palette image's indices and colours."""
    if image.mode == "P":
        colours = np.array(image.getpalette() or [], np.uint8).reshape(-1, 3)
        return np.asarray(image), np.pad(colours, ((0, 256 - len(colours)), (0, 0)))
    if image.mode == "1":
        image = image.convert("L")
    elif image.mode not in ("L", "LA", "RGB", "RGBA", "F") and not image.mode.startswith("I"):
        image = image.convert("RGB")
    return np.asarray(image), None


def _deep_colour(file: IO[bytes]) -> Pixels:
    """Pillow keeps the top 8 bits of colour, which are nearly black in 12-bit data."""
    file.seek(0)
    flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
    pixels = cv2.imdecode(np.frombuffer(file.read(), np.uint8), flags)
    if pixels is None:
        raise UserError("damaged, or compressed in a way that cannot be read")
    return pixels[..., ::-1], None


def _upright_tiff(file: IO[bytes], orientation: int) -> Pixels:
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        page, series = tiff.pages.first, tiff.series[0]
        plain = page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
        if plain and page.bitspersample in (8, 16, 32, 64):
            pixels = series.asarray()
            if series.axes[0] != "Y":
                pixels = np.moveaxis(pixels, 0, -1)
            if pixels.shape[2:] == (2,) and not page.extrasamples:
                pixels = np.pad(pixels, ((0, 0), (0, 0), (0, 1)))
            return turn_upright(pixels, orientation), None
        if series.size > page.size:
            raise UserError("channels of this kind cannot be read; save it as RGB")
        deep = page.samplesperpixel > 2 and page.bitspersample > 8
        inverted = page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and page.bitspersample == 8
    # Both libraries turn a TIFF upright as they decode it.
    if deep:
        return _deep_colour(file)
    with Image.open(file) as image:
        return (~np.asarray(image), INVERTING) if inverted else pillow_pixels(image)


def read_pixels(path: Path) -> Pixels:
    """The upright samples, channels last."""
    with _opened(path) as file:
        shape, orientation = _header(file)
        if _is_tiff(file):
            pixels, palette = _upright_tiff(file, orientation)
        else:
            with Image.open(file) as image:
                image.verify()  # Decoding alone skips PNG's checksums.
            with Image.open(file) as image:
                deep = image.format == "PNG" and image.tile[0][3] in ("RGB;16B", "RGBA;16B")
                pixels, palette = _deep_colour(file) if deep else pillow_pixels(image)
            pixels = turn_upright(pixels, orientation)
        if pixels.shape[:2] != shape or pixels.ndim > 3 or pixels.dtype.kind not in "biuf":
            raise UserError("its pixels are not what its header says")
        return pixels, palette
