"""Progress and time left: a bar in a terminal, an occasional plain line in a log."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from operator import length_hint
from typing import Protocol, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

Item = TypeVar("Item")
SECONDS_BETWEEN_LINES = 15.0


class Advance(Protocol):
    def __call__(self, note: str = "") -> None:
        """Count one step as done, and show `note` beside the count."""


@contextmanager
def progress_bar(description: str, total: int | None, completed: int = 0) -> Iterator[Advance]:
    """Yield `advance(note="")`. The `completed` steps of an earlier run do not count as speed."""
    if not sys.stderr.isatty():
        yield _plain_lines(description, total, completed, time.monotonic)
        return
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
        console=Console(stderr=True),
        refresh_per_second=2,
        speed_estimate_period=600,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task(description, total=total, completed=completed, note="")

        def advance(note: str = "") -> None:
            bar.update(task, advance=1, note=note)

        yield advance


def track(iterable: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    with progress_bar(description, total or length_hint(iterable) or None) as advance:
        for item in iterable:
            yield item
            advance()


def _plain_lines(
    description: str, total: int | None, completed: int, clock: Callable[[], float]
) -> Advance:
    start = printed = clock()
    done = completed

    def advance(note: str = "") -> None:
        nonlocal done, printed
        done, now = done + 1, clock()
        # Work that was long enough to get a line also gets a last one.
        if now - printed < SECONDS_BETWEEN_LINES and not (done == total and printed > start):
            return
        printed = now
        line = f"{description}: {done}"
        if total:
            left = (now - start) / (done - completed) * max(total - done, 0)
            line += f"/{total}, {timedelta(seconds=round(left))} left"
        print(f"{line}, {note}" if note else line, file=sys.stderr, flush=True)

    return advance
