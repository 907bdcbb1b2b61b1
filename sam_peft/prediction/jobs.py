"""The images of one run of `predict`, and how to know them again in the next."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from os.path import splitext
from pathlib import Path, PurePosixPath

from sam_peft.formats.atomic import write_text
from sam_peft.formats.files import fold, relative_link, unique_stems
from sam_peft.formats.images import unique_names
from sam_peft.formats.likeness import digest


@dataclass(frozen=True)
class Origin:
    """An image that was done: the link to it from this note's folder, and its file's status."""

    name: str
    stem: str
    link: str
    status: list[int] | None
    digest: str | None

    @classmethod
    def read(cls, file: Path) -> "Origin":
        return cls(**json.loads(file.read_bytes()))

    def write(self, file: Path) -> None:
        write_text(file, json.dumps(asdict(self)))


@dataclass(frozen=True)
class Job:
    """An image and the stem of its own output files. `same` is its earlier self, if unchanged.

    `former` is the stem that it gives up, with its files, for one that is true of it now.
    """

    path: Path
    name: str
    stem: str
    link: str
    status: list[int] | None
    same: Origin | None = None
    former: str | None = None

    def origin(self) -> Origin:
        """It has no digest if the file has changed since the run began."""
        content = None
        if _status(self.path) == self.status:
            content = self.same.digest if self.same else digest(self.path)
        return Origin(self.name, self.stem, self.link, self.status, content)


def _status(path: Path) -> list[int] | None:
    """None for a dangling link. Size and time alone may be those of a whole archive's files."""
    if not path.exists():
        return None
    found = path.stat()
    return [found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino]


def _depth(name: str) -> int:
    return len(PurePosixPath(name).parts)


class _Recognition:
    """Which of the `earlier` images, whose links start from `folder`, each input is."""

    def __init__(self, depths: dict[Path, int], earlier: Sequence[Origin], folder: Path) -> None:
        self.depths, self.content = depths, cache(digest)
        self.links = {path: relative_link(path, folder / "origin") for path in depths}
        self.statuses = {path: _status(path) for path in depths}
        self.at = {one.link: one for one in earlier}
        self.named = {one.name: one for one in earlier}
        self.vanished = {one.stem: one for one in earlier if not (folder / one.link).exists()}
        self.gone = {splitext(one.link)[0]: one for one in self.vanished.values()}
        self.known: dict[Path, tuple[Origin, bool]] = {}  # with whether it is unchanged
        self.free = {one.stem for one in earlier}
        for find, same in (self._in_place, True), (self._moved, True), (self._changed, False):
            for path in depths:
                if path not in self.known and (found := find(path)) and found.stem in self.free:
                    self.known[path] = found, same
                    self.free.remove(found.stem)

    def _in_place(self, path: Path) -> Origin | None:
        one, status = self.at.get(self.links[path]), self.statuses[path]
        same = one and status and (status == one.status or self.content(path) == one.digest)
        return one if same else None

    def _moved(self, path: Path) -> Origin | None:
        """Its name must still be true: a folder in it may stand for a plot or a treatment."""
        ends = ("/".join(path.parts[start:]) for start in range(1, len(path.parts)))
        others = [self.named[end] for end in ends if end in self.named and self.statuses[path]]
        return next((one for one in others if one.digest == self.content(path)), None)

    def _changed(self, path: Path) -> Origin | None:
        return self.at.get(self.links[path]) or self.gone.get(splitext(self.links[path])[0])

    def outgrown(self) -> dict[Path, Origin]:
        """Images that now lie deeper in their input, or in another folder; but not their copies."""
        found = {
            path: one
            for path, (one, _) in self.known.items()
            if self.depths[path] > _depth(one.name)
            and (one.link == self.links[path] or one.stem in self.vanished)
        }
        unclaimed = [one for stem, one in self.vanished.items() if stem in self.free]
        spare = {(PurePosixPath(one.name).name, one.digest): one for one in unclaimed}
        sought = {name for name, _ in spare}
        for path, status in self.statuses.items():
            possible = status and path not in self.known and path.name in sought
            if possible and (refiled := spare.pop((path.name, self.content(path)), None)):
                found[path] = refiled
        return found


def make_jobs(
    depths: dict[Path, int],
    earlier: Sequence[Origin],
    folder: Path,
    worked_on: Callable[[Origin], bool],
) -> list[Job]:
    """An image that was done keeps its name, also if it was changed; others get new ones.

    One that has outgrown its name gives up its files, unless the user has `worked_on` them.
    `depths` is from `gather_images`, and the links of the `earlier` images start from `folder`.
    """
    seen = _Recognition(depths, earlier, folder)
    former = {path: one.stem for path, one in seen.outgrown().items() if not worked_on(one)}
    new = [path for path in depths if path not in seen.known or path in former]
    taken = {fold(text) for one in earlier for text in (one.stem, one.name.rpartition(".")[0])}
    # Among all inputs first, so that a continued run keeps the folders in names that clash.
    unbroken = unique_names(depths)
    names = unique_names({path: _depth(unbroken[path]) for path in new}, taken)
    stems = dict(zip(names, unique_stems(list(names.values())), strict=True))

    def job(path: Path) -> Job:
        where = seen.links[path], seen.statuses[path]
        if path in names:
            return Job(path, names[path], stems[path], *where, former=former.get(path))
        one, same = seen.known[path]
        name = str(PurePosixPath(one.name).with_name(path.name))
        return Job(path, name, one.stem, *where, one if same else None)

    return list(map(job, depths))
