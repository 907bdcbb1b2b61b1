"""Images as users have them, read as upright 8-bit RGB."""

import logging
import os
import re
from collections import Counter
from collections.abc import Container, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from sam_peft.errors import UserError
from sam_peft.formats.decoding import TOO_LARGE, image_header, pillow_pixels, read_pixels
from sam_peft.formats.files import absolute, fold, is_image, walk
from sam_peft.formats.layout import photos
from sam_peft.formats.levels import Levels, eight_bit
from sam_peft.formats.limits import MAX_PIXELS
from sam_peft.plural import counted

log = logging.getLogger(__name__)

_RAW = re.compile(
    r"\.(cr[23]|dng|nef|arw|orf|raf|rw2|pef|czi|nd2|lif|lsm|oib|vsi|svs|ndpi|dcm|jxl)"
)

Source = str | Path | np.ndarray | Image.Image


def image_shape(path: str | Path) -> tuple[int, int]:
    """The upright (H, W), from the header alone."""
    return image_header(Path(path))[0]


def _array_pixels(array: np.ndarray) -> np.ndarray:
    """Two channels are red and green, as in a TIFF, unless the second is a mostly opaque alpha."""
    if array.ndim not in (2, 3) or array.shape[2:] > (4,) or not array.size:
        raise UserError(f"An image is (height, width, 1 to 4 channels), not {array.shape}")
    if array.shape[0] * array.shape[1] > MAX_PIXELS:
        raise UserError(f"The image has {TOO_LARGE}")
    opaque = np.iinfo(array.dtype).max if array.dtype.kind in "iu" else 1
    if array.shape[2:] == (2,) and (array[..., 1] == opaque).mean() < 0.5:
        return np.pad(array, ((0, 0), (0, 0), (0, 1)))
    return array


def read_samples(source: Source) -> np.ndarray:
    """Upright grey or RGB at its own depth, (H, W, 1 or 3). Any further band is dropped."""
    if isinstance(source, np.ndarray):
        pixels, palette = _array_pixels(source), None
    elif isinstance(source, Image.Image):
        pixels, palette = pillow_pixels(ImageOps.exif_transpose(source))
    elif isinstance(source, str | os.PathLike):
        pixels, palette = read_pixels(Path(source))
    else:
        kind = type(source).__name__
        raise UserError(f"An image is a path, a NumPy array or a PIL image, not {kind}.")
    if palette is not None:
        return palette[pixels]
    pixels = np.atleast_3d(pixels)
    return pixels[..., : 3 if pixels.shape[2] >= 3 else 1]


def read_image(source: Source, levels: Levels | None = None) -> np.ndarray:
    """Upright RGB, (H, W, 3) uint8. `levels` are a model's, for images of more than 8 bits."""
    pixels = eight_bit(read_samples(source), levels)
    return (
        pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else np.require(pixels, None, ("C", "W"))
    )


def find_images(
    inputs: Sequence[str | Path], exclude: Path | None = None
) -> list[tuple[Path, str]]:
    """The photos among files and folders, each with a relative name that no other has."""
    return list(unique_names(gather_images(inputs, exclude)).items())


def gather_images(inputs: Sequence[str | Path], exclude: Path | None) -> dict[Path, int]:
    """Each photo, with the number of parts of its path that lie inside its input.

    Folders are searched to any depth, less masks, overlays and what is under `exclude`.
    """
    found: dict[Path, int] = {}
    skipped = exclude.resolve() if exclude else None
    for given in inputs:
        path = absolute(given)
        if not path.exists():
            raise UserError(f"{given}: no such file or folder")
        if not path.is_dir():
            found.setdefault(path, 1)
            continue
        files = walk(path)
        if skipped and not path.resolve().is_relative_to(skipped):
            inside = {
                f for f in {file.parent for file in files} if f.resolve().is_relative_to(skipped)
            }
            files = [file for file in files if file.parent not in inside]
        images = photos(files, path)
        _tell_of_others(files, images)
        if not images:
            cause = "only masks and overlays" if any(map(is_image, files)) else "no images"
            raise UserError(f"{given}: this folder holds {cause}")
        for image in images:
            found.setdefault(image, len(image.relative_to(path).parts))
    return found


def _tell_of_others(files: list[Path], images: list[Path]) -> None:
    """A raw file beside its JPEG needs no word."""
    kept, stems = set(images), {image.with_suffix("") for image in images}
    others = [file for file in files if file not in kept]
    drawn = [file for file in others if is_image(file)]
    raw = [f for f in others if _RAW.fullmatch(f.suffix.lower()) and f.with_suffix("") not in stems]
    for some, why, advice in (
        (drawn if images else [], "as masks or overlays", "If they are photos, give them by name"),
        (raw, "for their format", "Export them as TIFF or JPEG"),
    ):
        if some:
            count = counted(len(some), "file")
            log.warning("Left out %s: %s, such as %s. %s.", why, count, some[0], advice)


def unique_names(depths: dict[Path, int], taken: Container[str] = ()) -> dict[Path, str]:
    """Name each path by its last `depth` parts, and by more where stems clash or are `taken`."""
    while True:
        names = {path: "/".join(path.parts[1:][-depth:]) for path, depth in depths.items()}
        stems = {path: fold(name.rpartition(".")[0]) for path, name in names.items()}
        uses = Counter(stem for stem, _ in {(stem, path.parent) for path, stem in stems.items()})
        longer = {
            path: depth + 1
            for path, depth in depths.items()
            if depth < len(path.parts) - 1 and (uses[stems[path]] > 1 or stems[path] in taken)
        }
        if not longer:
            return names
        depths = depths | longer
