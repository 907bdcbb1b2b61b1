"""The images of one run of `predict`, and how to know them again in the next."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from sam_peft.formats.atomic import write_text
from sam_peft.formats.files import relative_link
from sam_peft.formats.likeness import digest


@dataclass(frozen=True)
class Job:
    """An image, and the stem of its own output files.

    `status` is its size and time before it was read. If it is `labelled`, an earlier run wrote it
    a LabelMe file, which the user has mended or taken out, perhaps, and which must not come back.
    """

    path: Path
    name: str
    stem: str
    status: list[int] | None
    labelled: bool = False


def status_of(path: Path) -> list[int] | None:
    """None for a dangling link. Reading it reports that."""
    return [(found := path.stat()).st_size, found.st_mtime_ns] if path.exists() else None


@dataclass(frozen=True)
class Origin:
    """The image from which the files of one stem were made. `link` leads to it from `book`."""

    name: str
    stem: str
    link: str
    status: list[int] | None
    digest: str | None

    @classmethod
    def of(cls, job: Job, book: Path) -> "Origin":
        content = digest(job.path) if status_of(job.path) == job.status else None
        return cls(job.name, job.stem, link_to(job.path, book), job.status, content)

    @classmethod
    def read(cls, file: Path) -> "Origin":
        return cls(**json.loads(file.read_bytes()))

    def write(self, file: Path) -> None:
        write_text(file, json.dumps(asdict(self)))

    def is_at(self, path: Path, book: Path) -> bool:
        return self.link == link_to(path, book)

    def is_same(self, path: Path, book: Path) -> bool:
        """Whether `path` holds this image. It is read only if it was moved, copied or saved."""
        if not (status := status_of(path)) or not self.status or status[0] != self.status[0]:
            return False
        return (status == self.status and self.is_at(path, book)) or digest(path) == self.digest


def link_to(path: Path, book: Path) -> str:
    return relative_link(path, book / "entry")
