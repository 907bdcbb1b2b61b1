"""Walking a user's folder, and what the names in it say."""

import filecmp
import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from sam_peft.errors import UserError
from sam_peft.formats.limits import MAX_LABEL_BYTES

APPLE_SUFFIXES = (".heic", ".heif")  # Found, so that they are reported and not passed over.
_IMAGE_SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|png|tiff?|bmp|webp|gif|jp2|p[gp]m|avif|hei[cf])")
_SYSTEM_FOLDER = re.compile(
    r"__macosx|__pycache__|@eadir|\$recycle\.bin|system volume information|lost\+found"
)
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_BESIDE_SPLIT = re.compile(r"|images?|imgs?|masks?|labels?|gt|set|data|annotations?|20\d\d")


def fold(text: str) -> str:
    """Text as it is compared: without letter case or width, however its accents are encoded."""
    return unicodedata.normalize("NFKC", text).casefold().strip()


def unique_stems(names: Sequence[str]) -> list[str]:
    """Stems for each image's own output files: `a` for `a.jpg`, or `a.jpg` beside an `a.png`."""
    plain = [str(PurePosixPath(name).with_suffix("")) for name in names]
    uses, taken, stems = Counter(map(fold, plain)), set(), []
    for name, stem in zip(names, plain, strict=True):
        stem = stem if uses[fold(stem)] == 1 else name
        while fold(stem) in taken:
            stem += "_"
        taken.add(fold(stem))
        stems.append(stem)
    return stems


def words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", fold(name))


def absolute(path: str | Path) -> Path:
    """Links stay as they are: the name and the neighbours of a linked file are the user's."""
    return Path(os.path.abspath(Path(path).expanduser()))


def is_image(path: Path) -> bool:
    return bool(_IMAGE_SUFFIX.fullmatch(path.suffix.lower()))


def is_jpeg(path: Path) -> bool:
    return path.suffix.lower() in (".jpg", ".jpeg", ".jpe", ".jfif")


def is_copy(a: Path, b: Path) -> bool:
    return a.is_file() and b.is_file() and filecmp.cmp(a, b, shallow=False)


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
            and not _SYSTEM_FOLDER.fullmatch(fold(name))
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
