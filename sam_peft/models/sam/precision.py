"""The precision that a device computes fastest in."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache

import torch

from sam_peft.errors import UserError
from sam_peft.models.sam.products import is_recording

PRECISIONS = "auto", "float32", "bfloat16", "int8"
INTEGERS = ContextVar("INTEGERS", default=False)


@cache
def _has_fast_bfloat16(device: str) -> bool:
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # Without these instructions bfloat16 is several times slower than float32.
    in_use = device == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return in_use and torch.cpu._is_avx512_bf16_supported()


def check_precision(precision: str) -> str:
    if precision not in PRECISIONS:
        raise UserError(f"The precision is one of {', '.join(PRECISIONS)}, not {precision}.")
    return precision


def autocast(device: torch.device, precision: str) -> AbstractContextManager:
    """Compute in one of `PRECISIONS`.

    `int8` is for the frozen encoder's linear layers, on x86 and to predict only; it leaves
    all else to `auto`. That takes bfloat16 where it is fast, and otherwise float32 with `int8`.
    """
    free = check_precision(precision) in ("auto", "int8")
    low = _has_fast_bfloat16(device.type) if free else precision == "bfloat16"
    integers = precision == "int8" or (free and not low)
    floats = torch.autocast(device.type, torch.bfloat16, enabled=low)
    return floats if is_recording() else _with_integers(floats, integers)


@contextmanager
def _with_integers(floats: torch.autocast, integers: bool) -> Iterator[None]:
    outer = INTEGERS.set(integers)
    try:
        with floats:
            yield
    finally:
        INTEGERS.reset(outer)
