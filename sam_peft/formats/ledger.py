"""Knowing which files in a folder we wrote, so that nobody else's work is overwritten."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sam_peft.errors import UserError
from sam_peft.formats.atomic import atomic_path
from sam_peft.formats.likeness import digest

STATE = ".sam_peft"  # the hidden folder in an output folder


def key_of(name: str) -> str:
    """A file name that stands for any text."""
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:32]


class Ledger:
    """Lists the digest of all that a command wrote to each file under `root`, in its own `book`."""

    def __init__(self, root: Path, book: str) -> None:
        self.root, self.book = root, root / STATE / book

    def _page(self, path: Path) -> Path:
        return self.book / key_of(path.relative_to(self.root).as_posix())

    def wrote(self, path: Path) -> bool:
        """Whether we ever wrote to `path`, whatever it holds now."""
        return self._page(path).exists()

    def forget(self, path: Path) -> None:
        self._page(path).unlink(missing_ok=True)

    def is_ours(self, path: Path) -> bool:
        """Whether `path` is there, just as we wrote it."""
        return path.exists() and self.wrote(path) and digest(path) in self._page(path).read_text()

    def check(self, paths: Iterable[Path]) -> None:
        """Refuse unless each of `paths` is absent or ours."""
        theirs = [path for path in paths if path.exists() and not self.is_ours(path)]
        if theirs:
            cause = "has been edited" if self.wrote(theirs[0]) else "is not from this command"
            more = f" (and {len(theirs) - 1} more)" if len(theirs) > 1 else ""
            raise UserError(
                f"{theirs[0]}{more} {cause} and would be lost. Choose another --out, or move it."
            )

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """Yield a draft beside `path`, which replaces it unless it is someone else's."""
        with atomic_path(path) as draft:
            yield draft
            self.check([path])
            # Listed before it is in place, and beside older digests: a kill disowns neither.
            self.book.mkdir(parents=True, exist_ok=True)
            with self._page(path).open("a") as page:
                page.write(f"{digest(draft)}\n")
