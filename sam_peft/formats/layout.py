"""Telling photos from the masks and overlays that lie among them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from sam_peft.formats.files import fold, folder_split, is_copy, is_image, is_jpeg, words

_MASK_WORD = (
    "masks?|labels?|annotations?|anns?|gts?|ground ?truths?|seg|segmentations?"
    "|segmentation ?(?:class|object)|instances?|inst|semantic"
)
_MASK_FOLDER = re.compile(rf"(\w+ )*({_MASK_WORD})( (dir|png|train|val|valid|test|\d+))*")
_MASK_PREFIX = "(?:count )?masks? of|mask|label|gt"
_MASK_STEM = re.compile(rf"(.+?)(?:_cp)?[-_. ](?:{_MASK_WORD})|(?:{_MASK_PREFIX})[-_ ](.+)")
_PHOTO_STEM = re.compile(r"(.+)[-_. ](?:sat|img|image|rgb|raw)|(?:img|image)[-_ ](.+)")
_DRAWN_FOLDER = re.compile(r"overlays|(segmentation\w+|annotations)?visualization")


def _bare(stem: str, pattern: re.Pattern[str]) -> str | None:
    match = pattern.fullmatch(stem)
    return match and (match[1] or match[2])


def by_stem(photos: Iterable[Path]) -> dict[str, list[Path]]:
    """Photos by the stems that masks may call them: `7_sat.jpg` is `7_sat`, or else `7`."""
    whole, bare = defaultdict(list), defaultdict(list)
    for photo in photos:
        whole[fold(photo.stem)].append(photo)
        if stem := _bare(fold(photo.stem), _PHOTO_STEM):
            bare[stem].append(photo)
    return {**bare, **whole}


def photo_stems(mask: Path) -> list[str]:
    """The stems that this mask's photo may have: `a_mask.png` and `a.jpg.png` belong to `a`."""
    stem = fold(mask.stem)
    bare = _bare(stem, _MASK_STEM) or stem
    return [stem, bare, Path(bare).stem if is_image(Path(bare)) else bare]


def _undrawn(files: list[Path], root: Path) -> list[Path]:
    """The images, less overlays and the masks of a prediction."""
    images = [file for file in files if is_image(file)]
    parents = {image.parent for image in images}
    folders = {f for parent in parents for f in (parent, *parent.parents) if root in f.parents}
    drawn = {folder for folder in folders if _DRAWN_FOLDER.fullmatch(fold(folder.name))}
    drawn |= {f.with_name("masks") for f in drawn if f.with_name("counts.csv").exists()}
    kept = {parent for parent in parents if drawn.isdisjoint((parent, *parent.parents))}
    return [image for image in images if image.parent in kept]


def _may_be_mask(image: Path, marker: str) -> bool:
    """`pot_label.jpg` is a photo of a label. A JPEG has to be called a mask to be one."""
    return not is_jpeg(image) or "mask" in fold(marker)


def _in_mask_folders(images: list[Path], root: Path) -> dict[Path, list[Path]]:
    """By the innermost folder named as masks; one that holds another such is a project's folder."""
    named = {}
    for parent in {image.parent for image in images}:
        below = (folder for folder in (parent, *parent.parents) if root in folder.parents)
        named[parent] = next(
            (folder for folder in below if _MASK_FOLDER.fullmatch(" ".join(words(folder.name)))),
            None,
        )
    outer = {above for folder in named.values() if folder for above in folder.parents}
    groups = defaultdict(list)
    for image in images:
        folder = named[image.parent]
        if folder and folder not in outer and _may_be_mask(image, folder.name):
            groups[folder].append(image)
    return groups


def _confirmed(groups: dict[Path, list[Path]], images: list[Path]) -> dict[Path, list[Path]]:
    """A name can mislead (photos of masks, or of labels): some file must be named after a photo.

    And it must not be a copy of that photo, put beside its annotation file.
    """
    candidates = {mask for masks in groups.values() for mask in masks}
    stems = by_stem(image for image in images if image not in candidates)
    return {
        folder: masks
        for folder, masks in groups.items()
        if any(
            stem in stems and not is_copy(mask, stems[stem][0])
            for mask in masks
            for stem in photo_stems(mask)
        )
    }


def find_masks(files: list[Path], root: Path) -> dict[Path, list[Path]]:
    """The mask images among `files`, by folder: in a mask folder, or with a suffix or prefix."""
    images = _undrawn(files, root)
    outlined = {file.with_suffix("") for file in files if file.suffix.lower() == ".json"}
    unoutlined = [image for image in images if image.with_suffix("") not in outlined]
    in_folders = _confirmed(_in_mask_folders(unoutlined, root), images)
    taken = {mask for masks in in_folders.values() for mask in masks}
    images = [image for image in images if image not in taken]
    marked = defaultdict(list)
    for image in images:
        if _MASK_STEM.fullmatch(fold(image.stem)) and _may_be_mask(image, image.stem):
            marked[image.parent].append(image)
    return _confirmed(marked, images) | in_folders


def photos(files: list[Path], root: Path) -> list[Path]:
    masks = {mask for group in find_masks(files, root).values() for mask in group}
    return [image for image in _undrawn(files, root) if image not in masks]


def without_splits(path: Path, root: Path) -> str:
    """`train/masks` and `test/masks` are both `masks`."""
    return "/".join(part for part in path.relative_to(root).parts if not folder_split(part)) or "."
