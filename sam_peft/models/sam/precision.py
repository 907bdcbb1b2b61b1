"""The precision that a device computes fastest in."""

from functools import cache

import torch

from sam_peft.errors import UserError


@cache
def _has_fast_bfloat16(device: str) -> bool:
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # Without these instructions bfloat16 is several times slower than float32.
    return device == "cpu" and torch.cpu._is_avx512_bf16_supported()


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """`precision` is `float32`, `bfloat16`, or `auto` for whichever is faster on the device."""
    if precision not in ("auto", "float32", "bfloat16"):
        raise UserError(f"The precision is auto, float32 or bfloat16, not {precision}.")
    low = _has_fast_bfloat16(device.type) if precision == "auto" else precision == "bfloat16"
    return torch.autocast(device.type, torch.bfloat16, enabled=low)
