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

    `former` is the stem that it gives up, with its files, for a longer one.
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


def make_jobs(
    depths: dict[Path, int],
    earlier: Sequence[Origin],
    folder: Path,
    worked_on: Callable[[Origin], bool],
) -> list[Job]:
    """An image that was done keeps its name, also if it was changed; others get new ones.

    So does one that now lies deeper in its input, unless the user has `worked_on` its files.
    `depths` is from `gather_images`, and the links of the `earlier` images start from `folder`.
    """
    links = {path: relative_link(path, folder / "origin") for path in depths}
    statuses, content = {path: _status(path) for path in depths}, cache(digest)
    at = {one.link: one for one in earlier}
    gone = {splitext(one.link)[0]: one for one in earlier if not (folder / one.link).exists()}
    named = {one.name: one for one in earlier}
    known, free = dict[Path, tuple[Origin, bool]](), {one.stem for one in earlier}

    def in_place(path: Path) -> Origin | None:
        one, status = at.get(links[path]), statuses[path]
        return (
            one
            if one and status and (status == one.status or content(path) == one.digest)
            else None
        )

    def moved(path: Path) -> Origin | None:
        """Its name must still be true: a folder in it may stand for a plot or a treatment."""
        ends = ("/".join(path.parts[start:]) for start in range(1, len(path.parts)))
        others = [named[end] for end in ends if end in named and statuses[path]]
        return next((one for one in others if one.digest == content(path)), None)

    def changed(path: Path) -> Origin | None:
        return at.get(links[path]) or gone.get(splitext(links[path])[0])

    for find in in_place, moved, changed:
        for path in depths:
            if path not in known and (found := find(path)) and found.stem in free:
                known[path] = found, find is not changed
                free.remove(found.stem)
    taken = {fold(text) for one in earlier for text in (one.stem, one.name.rpartition(".")[0])}
    former = {
        path: one.stem
        for path, (one, _) in known.items()
        if depths[path] > _depth(one.name) and not worked_on(one)
    }
    # Among all inputs first, so that a continued run names its images as an unbroken one does.
    unbroken = unique_names(depths)
    new = [path for path in depths if path not in known or path in former]
    names = unique_names({path: _depth(unbroken[path]) for path in new}, taken)
    stems = dict(zip(names, unique_stems(list(names.values())), strict=True))

    def job(path: Path) -> Job:
        where = links[path], statuses[path]
        if path in names:
            return Job(path, names[path], stems[path], *where, former=former.get(path))
        one, same = known[path]
        name = str(PurePosixPath(one.name).with_name(path.name))
        return Job(path, name, one.stem, *where, one if same else None)

    return list(map(job, depths))
