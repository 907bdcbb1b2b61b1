"""Images as users have them, read as upright 8-bit RGB."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from sam_peft.errors import UserError
from sam_peft.formats.files import absolute, fold, is_image, walk
from sam_peft.formats.layout import photos
from sam_peft.formats.limits import MAX_PIXELS

# Pillow has one limit for the whole process, and its own is below ours.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)

_TOO_LARGE = f"more than the limit of {MAX_PIXELS // 10**6} megapixels; cut it into parts"


@contextmanager
def _decoding(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except FileNotFoundError as error:
        raise UserError(f"{path}: no such file") from error
    except Image.DecompressionBombError as error:
        raise UserError(f"{path}: {_TOO_LARGE}") from error
    except UnidentifiedImageError as error:
        raise UserError(f"{path}: not an image, or damaged") from error
    except Exception as error:  # Decoders answer damaged bytes with every kind of exception.
        raise UserError(f"{path}: cannot be read as an image ({error})") from error


def _is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def _header(path: Path) -> tuple[tuple[int, int], int]:
    if _is_tiff(path):
        from sam_peft.formats.tiff import tiff_header

        (height, width), orientation = tiff_header(path)
    else:
        with Image.open(path) as image:
            # The base method reads the header alone, where PNG's own decodes the pixels.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
            width, height = image.size
    if height * width > MAX_PIXELS:
        raise UserError(_TOO_LARGE)
    orientation = orientation if orientation in range(1, 9) else 1
    return ((width, height) if orientation > 4 else (height, width)), orientation


def image_header(path: str | Path) -> tuple[tuple[int, int], int]:
    """The upright (H, W) and the EXIF orientation (1 to 8), without decoding the pixels."""
    with _decoding(Path(path)):
        return _header(Path(path))


def image_shape(path: str | Path) -> tuple[int, int]:
    return image_header(path)[0]


def turn_upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    rows = -1 if orientation in (3, 4, 7, 8) else 1
    columns = -1 if orientation in (2, 3, 6, 7) else 1
    return pixels[::rows, ::columns]


def pillow_pixels(image: Image.Image) -> tuple[np.ndarray, np.ndarray | None]:
    """Grey or RGB samples, with alpha if any, or a palette image's indices and (256, 3) colours."""
    if image.mode == "P":
        colours = np.array(image.getpalette() or [], np.uint8).reshape(-1, 3)
        return np.asarray(image), np.pad(colours, ((0, 256 - len(colours)), (0, 0)))
    if image.mode == "1":
        image = image.convert("L")
    elif image.mode not in ("L", "LA", "RGB", "RGBA", "F") and not image.mode.startswith("I"):
        image = image.convert("RGB")
    return np.asarray(image), None


def read_pixels(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """The upright samples at the file's own depth, and its palette if it has one."""
    with _decoding(path):
        _, orientation = _header(path)
        if _is_tiff(path):
            from sam_peft.formats.tiff import tiff_pixels

            pixels, palette = tiff_pixels(path)
        else:
            with Image.open(path) as image:
                deep = image.format == "PNG" and image.tile[0][3] in ("RGB;16B", "RGBA;16B")
                pixels, palette = (opencv_pixels(path), None) if deep else pillow_pixels(image)
        return turn_upright(pixels, orientation), palette


def opencv_pixels(path: Path) -> np.ndarray:
    """Colour at more than 8 bits, of which Pillow keeps the top 8: nearly black for 12-bit data."""
    flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), flags)
    if pixels is None:
        raise UserError("damaged, or compressed in a way that cannot be read")
    return pixels[..., ::-1]


def _eight_bit(pixels: np.ndarray) -> np.ndarray:
    """Data that fills a usual range (0 to 1, 255 or 65535) keeps it; other data is stretched."""
    if pixels.dtype == np.uint8:
        return pixels
    step = max(1, round((pixels.size / 4e6) ** 0.5))
    sample = pixels[::step, ::step].astype(np.float64)
    sample = sample[np.isfinite(sample)]
    # Percentiles, so that hot pixels and no-data values do not set the range.
    low, high = np.percentile(sample, (0.01, 99.99)) if sample.size else (0, 0)
    usual = [top for top in (1, 255, 65535) if low >= 0 and top / 4 < high <= top]
    if usual or low == high:
        low, high = 0, (usual or [max(abs(high), 255)])[0]
    result = np.empty(pixels.shape, np.uint8)
    for row in range(0, len(pixels), 256):
        scaled = (pixels[row : row + 256].astype(np.float64).clip(low, high) - low) / (high - low)
        result[row : row + 256] = np.rint(np.nan_to_num(scaled) * 255)
    return result


def read_image(source: str | Path | np.ndarray | Image.Image) -> np.ndarray:
    """Upright RGB, (H, W, 3) uint8. Alpha, and any band after the third, is dropped."""
    if isinstance(source, np.ndarray):
        pixels, palette = source, None
    elif isinstance(source, Image.Image):
        pixels, palette = pillow_pixels(ImageOps.exif_transpose(source))
    else:
        pixels, palette = read_pixels(Path(source))
    if palette is not None:
        return palette[pixels]
    if isinstance(source, np.ndarray):
        if source.ndim not in (2, 3) or source.shape[2:] > (4,) or not source.size:
            raise UserError(f"An image is (height, width, 1 to 4 channels), not {source.shape}")
        if source.shape[0] * source.shape[1] > MAX_PIXELS:
            raise UserError(f"The image has {_TOO_LARGE}")
    pixels = np.atleast_3d(pixels)
    pixels = _eight_bit(pixels[..., : 3 if pixels.shape[2] >= 3 else 1])
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else np.require(pixels, None, "CW")


def find_images(
    inputs: Sequence[str | Path], exclude: Path | None = None
) -> list[tuple[Path, str]]:
    """The photos among files and folders, each with a relative name that no other has.

    Folders are searched to any depth, less masks, overlays and what is under `exclude`.
    """
    found: dict[Path, int] = {}  # how many parts of the path its name has
    skipped = exclude.resolve() if exclude else None
    for given in inputs:
        path = absolute(given)
        if not path.exists():
            raise UserError(f"{given}: no such file or folder")
        if not path.is_dir():
            found.setdefault(path, 1)
            continue
        files = walk(path)
        images = photos(files, path)
        if skipped and not path.resolve().is_relative_to(skipped):
            images = [i for i in images if not i.parent.resolve().is_relative_to(skipped)]
        if not images:
            cause = "only masks and overlays" if any(map(is_image, files)) else "no images"
            raise UserError(f"{given}: this folder holds {cause}")
        for image in images:
            found.setdefault(image, len(image.relative_to(path).parts))
    return list(unique_names(found).items())


def unique_names(depths: dict[Path, int]) -> dict[Path, str]:
    """Name each path by its last `depth` parts, and by more where names would clash."""
    while True:
        names = {path: "/".join(path.parts[1:][-depth:]) for path, depth in depths.items()}
        folders = {(fold(names[path].rpartition(".")[0]), path.parent) for path in names}
        uses = Counter(stem for stem, _ in folders)
        longer = {
            path: depth + 1
            for path, depth in depths.items()
            if uses[fold(names[path].rpartition(".")[0])] > 1 and depth < len(path.parts) - 1
        }
        if not longer:
            return names
        depths = depths | longer
