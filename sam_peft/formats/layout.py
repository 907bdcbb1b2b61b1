"""Telling photos from the masks and overlays that lie among them."""

import re
from collections import defaultdict
from pathlib import Path

from sam_peft.formats.files import fold, folder_split, is_image, words

_MASK_WORD = (
    "masks?|labels?|annotations?|anns?|gts?|ground ?truths?|seg|segmentations?"
    "|segmentation ?(class|object)|instances?|inst|semantic"
)
_MASK_FOLDER = re.compile(rf"(\w+ )*({_MASK_WORD})( (dir|png|train|val|valid|test|\d+))*")
_MASK_SUFFIX = re.compile(rf"(.+?)([-_. ]cp)?[-_. ]({_MASK_WORD})")
_DRAWN_FOLDER = re.compile("overlays|.*visualization")


def _is_mask_folder(name: str) -> bool:
    return bool(_MASK_FOLDER.fullmatch(" ".join(words(name))))


def mask_folder(path: Path, root: Path) -> Path | None:
    """The innermost folder below `root` that holds `path` and is named as a folder of masks."""
    inside = path.parents[: len(path.parts) - len(root.parts) - 1]
    return next((folder for folder in inside if _is_mask_folder(folder.name)), None)


def photo_stems(mask: Path) -> list[str]:
    """The stems that this mask's photo may have: `a_mask.png` and `a.jpg.png` belong to `a`."""
    stem = fold(mask.stem)
    suffixed = _MASK_SUFFIX.fullmatch(stem)
    stems = [stem, suffixed[1]] if suffixed else [stem]
    return [*stems, Path(stems[-1]).stem] if is_image(Path(stems[-1])) else stems


def find_masks(files: list[Path], root: Path) -> dict[Path, list[Path]]:
    """The mask images among `files`, by their folder.

    A mask is in a mask folder or has a suffix. A name alone could mislead (photos of masks or of
    labels), so at least one file of the folder must also be named after a photo.
    """
    images = _undrawn(files, root)
    folders = {image: mask_folder(image, root) for image in images}
    stems = defaultdict(set)
    for image in images:
        if not folders[image]:
            stems[fold(image.stem)].add(image.parent)
    groups, confirmed = defaultdict(list), set()
    for image, folder in folders.items():
        if folder:
            groups[folder].append(image)
            if any(stem in stems for stem in photo_stems(image)):
                confirmed.add(folder)
        elif suffixed := _MASK_SUFFIX.fullmatch(fold(image.stem)):
            groups[image.parent].append(image)
            if suffixed[1] in stems:
                confirmed.add(image.parent)
    return {folder: masks for folder, masks in groups.items() if folder in confirmed}


def _undrawn(files: list[Path], root: Path) -> list[Path]:
    """The images, less overlays and the masks of a prediction."""
    depth = len(root.parts)
    images = [file for file in files if is_image(file)]
    folders = {parent for image in {i.parent for i in images} for parent in (image, *image.parents)}
    drawn = {f for f in folders if len(f.parts) > depth and _DRAWN_FOLDER.fullmatch(fold(f.name))}
    drawn |= {f.with_name("masks") for f in drawn if _is_prediction(f.parent, folders)}
    return [image for image in images if drawn.isdisjoint(image.parents)]


def _is_prediction(folder: Path, folders: set[Path]) -> bool:
    return folder / "overlays" in folders and folder / "images" not in folders


def photos(files: list[Path], root: Path) -> list[Path]:
    masks = {mask for group in find_masks(files, root).values() for mask in group}
    return [image for image in _undrawn(files, root) if image not in masks]


def without_splits(path: Path, root: Path) -> str:
    """`train/masks` and `test/masks` are both `masks`."""
    return "/".join(part for part in path.relative_to(root).parts if not folder_split(part)) or "."
