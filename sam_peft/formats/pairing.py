"""Finding the image that a label file is for, where many may have its name."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path

from sam_peft.errors import UserError
from sam_peft.formats.files import APPLE_SUFFIXES, absolute, fold, is_copy, split_of
from sam_peft.formats.layout import by_stem


class Namesakes:
    """Images of one name. Lookups are kept, since a thousand folders may each have `image.png`."""

    def __init__(self, images: Iterable[Path] = ()) -> None:
        self.images = list(images)
        self._by_part: dict[int, dict[str, Namesakes]] = {}

    def _with_part(self, place: int, part: str) -> "Namesakes":
        """Those whose folder's path has `part` at `place`."""
        if place not in self._by_part:
            groups = self._by_part[place] = defaultdict(Namesakes)
            for image in self.images:
                if -len(parts := image.parts[:-1]) <= place < len(parts):
                    groups[fold(parts[place])].images.append(image)
        return self._by_part[place][fold(part)]

    def closest(self, written: Path, label_file: Path, fits: Callable[[Path], bool]) -> list[Path]:
        """Those whose folder ends most like `written`'s, and then lies nearest the labels."""
        ends = [(-1 - n, part) for n, part in enumerate(reversed(written.parent.parts))]
        group = self
        for steps in ends, enumerate(label_file.parent.parts):
            for step in steps if len(group.images) > 1 else ():
                if not any(map(fits, (narrower := group._with_part(*step)).images)):
                    break
                group = narrower
        return list(filter(fits, group.images))


def _own_split(image: Path, label_file: Path) -> str | None:
    return split_of(image.parent, Path(os.path.commonpath([image, label_file])))


def _fits(label_file: Path, split: str | None, image: Path) -> bool:
    return not split or _own_split(image, label_file) in (split, None)


class ImageIndex:
    """The images of a folder, found by the paths that another computer wrote for them."""

    def __init__(self, images: list[Path]) -> None:
        self.by_stem: dict[str, Namesakes] = defaultdict(Namesakes)
        self.by_mask_stem = {stem: Namesakes(group) for stem, group in by_stem(images).items()}
        self._by_name: dict[str, Namesakes] = defaultdict(Namesakes)
        self._walked: dict[Path, Path] = {}
        resolve = cache(Path.resolve)
        for image in images:
            self.by_stem[fold(image.stem)].images.append(image)
            self._by_name[fold(image.name)].images.append(image)
            self._walked[resolve(image.parent) / image.name] = image
        self._paired: dict[tuple[Path, Path], list[tuple[Path, Path]]] = defaultdict(list)

    def beside(self, label_file: Path, stem: str) -> list[Path]:
        near = self.by_stem[fold(stem)].closest(Path(), label_file, bool)
        return [image for image in near if image.parent == label_file.parent]

    def nearest(
        self, named: Namesakes, written: Path, label_file: Path, split: str | None
    ) -> Path | None:
        """The closest of `named` that is of no other split."""

        def rank(image: Path) -> tuple[bool, ...]:
            own = _own_split(image, label_file) == split
            return own, image.name == written.name, image.suffix.lower() not in APPLE_SUFFIXES

        if not (images := named.closest(written, label_file, partial(_fits, label_file, split))):
            return None
        first, *rest = sorted(images, key=rank, reverse=True)
        if rest and rank(first) == rank(rest[0]):
            raise UserError(f"its image could be {first} or {rest[0]}; rename or remove one")
        return self._pair(first, written, label_file)

    def _pair(self, image: Path, written: Path, label_file: Path) -> Path:
        self._paired[label_file.parent, written.parent].append((label_file, image))
        return image

    def strays(self) -> dict[tuple[Path, Path], Path]:
        """Label files and images that were paired wrongly, each with the folder that lacks one.

        Their fellows passed over other photos of their own names in this image's folder, which
        must be of another day, say.
        """
        strays: dict[tuple[Path, Path], Path] = {}
        for pairs in self._paired.values():
            images = [image for _, image in pairs]
            if len({image.parent for image in images}) > 1:
                homes = {
                    other.parent: image.parent
                    for image in images
                    for other in self._by_name[fold(image.name)].images
                    if other.parent != image.parent and not is_copy(other, image)
                }
                strays |= {pair: homes[pair[1].parent] for pair in pairs if pair[1].parent in homes}
        return strays

    def at(self, written: str, label_file: Path) -> Path | None:
        """The file that `written` leads to from `label_file`, if it is a relative path."""
        path = Path(written.replace("\\", "/"))
        # The system resolves `..` from where the label file really is, and so does LabelMe.
        folder = label_file.parent.resolve() if ".." in path.parts else label_file.parent
        exact = absolute(folder / path)
        found = not path.is_absolute() and os.path.isfile(exact)
        return self._pair(self._walked.get(exact, exact), path, label_file) if found else None

    def find(self, written: str, label_file: Path, split: str | None = None) -> Path:
        """The image at `written`, or else the nearest of that name."""
        path = Path(written.replace("\\", "/"))
        named = self._by_name[fold(path.name)]
        if image := self.at(written, label_file) or self.nearest(named, path, label_file, split):
            return image
        on_network = path.as_posix().startswith("//")
        if path.is_absolute() and not on_network and os.path.isfile(path):
            return absolute(path)
        raise UserError(f"its image {written} is missing")
