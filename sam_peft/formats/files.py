"""Walking a user's folder, and finding the files that its annotations name."""

import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sam_peft.errors import UserError
from sam_peft.formats.limits import MAX_LABEL_BYTES

IMAGE_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png tif tiff bmp webp gif jp2 pgm ppm avif".split()
)
_SYSTEM_FOLDERS = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_BESIDE_SPLIT = re.compile(r"|images?|imgs?|masks?|labels?|gt|set|data|annotations?|20\d\d")


def fold(text: str) -> str:
    """Text as it is compared: without letter case, or the accent encoding that macOS changes."""
    return unicodedata.normalize("NFC", text).casefold().strip()


def words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", fold(name))


def absolute(path: str | Path) -> Path:
    """Links stay as they are: the name and the neighbours of a linked file are the user's."""
    return Path(os.path.abspath(Path(path).expanduser()))


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def walk(root: Path) -> list[Path]:
    """The files under `root` in a fixed order, less hidden and system files."""

    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename}: {error.strerror}")

    files = []
    for folder, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(folder)
        above = {parent.resolve() for parent in (here, *here.parents)}
        folders[:] = [
            name
            for name in sorted(folders)
            if not name.startswith(".")
            and fold(name) not in _SYSTEM_FOLDERS
            and (here / name).resolve() not in above
        ]
        files += [here / name for name in sorted(names) if not name.startswith((".", "~$"))]
    return files


def split_in(name: str) -> str | None:
    """The split that a name such as `instances_val2017` mentions."""
    found = {_SPLITS[word] for word in words(name) if word in _SPLITS}
    return found.pop() if len(found) == 1 else None


def folder_split(name: str) -> str | None:
    """The split that a folder is: `valid` and `test_images` are one, `drought_test` is not."""
    plain = all(word in _SPLITS or _BESIDE_SPLIT.fullmatch(word) for word in words(name))
    return split_in(name) if plain else None


def split_of(path: Path, root: Path) -> str | None:
    """The split of the innermost split folder between `root` and `path`."""
    parts = path.relative_to(root).parts if path.is_relative_to(root) else ()
    return next(filter(None, map(folder_split, reversed(parts))), None)


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_LABEL_BYTES:
        raise UserError(f"larger than the limit of {MAX_LABEL_BYTES // 10**6} MB; split it")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError("not UTF-8 text; save it as UTF-8") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"not valid JSON ({error})") from error


def relative_link(target: Path, file: Path) -> str:
    """How `file` names `target`, so that the two can move together."""
    target, folder = target.parent.resolve() / target.name, file.parent.resolve()
    same_drive = target.drive == folder.drive
    return Path(os.path.relpath(target, folder) if same_drive else target).as_posix()


def _shared(first: Iterable[str], second: Iterable[str]) -> int:
    return len(os.path.commonprefix([list(map(fold, first)), list(map(fold, second))]))


class ImageIndex:
    """The images of a folder, found by the paths that another computer wrote for them."""

    def __init__(self, images: Iterable[Path]) -> None:
        self.by_stem: dict[str, list[Path]] = defaultdict(list)
        for image in images:
            self.by_stem[fold(image.stem)].append(image)

    def find(self, written: str, label_file: Path, split: str | None = None) -> Path:
        """The image at `written`, else the one whose path ends most like it, nearest the labels."""
        path = Path(written.replace("\\", "/"))
        for candidate in (absolute(label_file.parent / path), label_file.parent.resolve() / path):
            if os.path.isfile(candidate) and not path.is_absolute():
                return (
                    candidate.parent.resolve() / path.name if ".." in candidate.parts else candidate
                )
        named = [i for i in self.by_stem[fold(path.stem)] if fold(i.name) == fold(path.name)]
        if named:
            return self.nearest(named, path, label_file, split)
        if os.path.isfile(path) and path.is_absolute():
            return path
        raise UserError(f"its image {written} is missing")

    @staticmethod
    def nearest(images: list[Path], written: Path, label_file: Path, split: str | None) -> Path:
        def closeness(image: Path) -> tuple[int, ...]:
            return (
                _shared(reversed(image.parent.parts), reversed(written.parent.parts)),
                _shared(image.parts, label_file.parts),
                split in map(folder_split, image.parts[-3:-1]),
                image.name == written.name,
            )

        best = max(map(closeness, images))
        first, *others = (image for image in images if closeness(image) == best)
        if others:
            raise UserError(f"its image could be {first} or {others[0]}; rename or remove one")
        return first
