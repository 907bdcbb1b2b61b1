"""Timing a function or a command."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

# What ViT-B needs at 1024 px: linear layers, patches, neck, global and windowed attention. Products
# on padding or for the relative positions, which each encoder spends in its own way, do not count.
ENCODER_FLOPS = (
    2 * 4096 * (12 * 12 * 768**2 + 768**2 + 256 * (768 + 9 * 256) + 2 * 768 * (4 * 4096 + 8 * 196))
)


@dataclass
class Timing:
    """`share` is the work's matrix products over what the machine does in the same time."""

    seconds: float
    gib: float | None = None
    share: float | None = None
    note: str = ""


def best_of(times: int, work: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(once() for _ in range(times))


def command(*arguments: object, environment: dict[str, str] | None = None) -> Timing:
    """Run Python with `arguments`. The note is what it printed."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | (environment or {}),
    )
    printed = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {' '.join(map(str, arguments))}")
    gib = usage.ru_maxrss / (1 << (30 if sys.platform == "darwin" else 20))
    return Timing(time.perf_counter() - start, gib, note=printed)


@cache
def product_rate(precision: str) -> float:
    """FLOP/s of a large matrix product, in the faster of torch's two libraries."""
    import torch

    from sam_peft.models.sam.products import PreparedLinear

    weight, dtype = torch.randn(3072, 768), getattr(torch, precision)
    rows = torch.randn(1024, 768).to(dtype)
    products = [partial(PreparedLinear(weight, None, dtype, pack), rows) for pack in (False, True)]
    return 2 * 1024 * 768 * 3072 / min(best_of(20, product) for product in products)


def share_of_rate(work: Callable[[], object], seconds: float, precision: str) -> float:
    import torch

    from sam_peft.evaluation.cost import flop_counter

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the counter does not see what workers do
    with flop_counter() as counter:
        work()
    torch.set_num_threads(threads)
    return counter.get_total_flops() / seconds / product_rate(precision)
