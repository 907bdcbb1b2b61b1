"""Running a network on several batches at once, each on its share of a CPU's threads.

A batch of tiles is thousands of small operations. Threads that split each one wait for each other
and for Python; threads with a batch of their own do not.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

import torch

_Item = TypeVar("_Item")
_Made = TypeVar("_Made")


def side_by_side(
    work: Callable[[_Item], _Made], items: Sequence[_Item], most: int
) -> Iterator[_Made]:
    """`map(work, items)`, up to `most` at a time, in the caller's precision and gradient mode."""
    threads = torch.get_num_threads()
    while (workers := _workers(threads, min(most, len(items)))) > 1:
        whole_rounds = len(items) // workers * workers
        yield from _in_pool(work, items[:whole_rounds], workers, threads)
        items = items[whole_rounds:]
    yield from map(work, items)


def _workers(threads: int, most: int) -> int:
    """The most workers that leave no more than a quarter of the threads idle."""
    return max((n for n in range(1, most + 1) if 4 * (threads % n) <= threads), default=1)


def _in_pool(
    work: Callable[[_Item], _Made], items: Sequence[_Item], workers: int, threads: int
) -> Iterator[_Made]:
    gradients, context = torch.is_grad_enabled(), copy_context()
    precision = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")

    def run(item: _Item) -> _Made:
        with torch.set_grad_enabled(gradients), torch.autocast("cpu", *precision):
            return context.copy().run(work, item)

    torch.set_num_threads(threads // workers)
    try:
        # A new thread takes that setting when it first asks for it.
        with ThreadPoolExecutor(workers, initializer=torch.get_num_threads) as pool:
            yield from pool.map(run, items)
    finally:
        torch.set_num_threads(threads)
