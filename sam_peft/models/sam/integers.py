"""A frozen linear layer in 8-bit integers, which x86 multiplies two or three times as fast."""

from collections.abc import Callable

import torch
from torch import Tensor

# Without VNNI a processor adds two products in 16 bits, which 7-bit weights cannot overflow.
_WEIGHT_STEPS = 63
_INPUT_STEPS = 126  # one to spare, since bfloat16 may round the step down
_ZERO = 128  # oneDNN wants unsigned inputs, but torch casts to signed ones far faster


def _steps(rows: Tensor, count: int) -> Tensor:
    """(..., 1): the size of a step, if `count` of them reach each row's largest value."""
    return rows.abs().amax(-1, keepdim=True).clamp_(min=1e-30).div_(count)


def integer_product(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """`F.linear` with these arguments, to about 2%.

    Each token is rounded by its own step, so that neither a large one nor the rest of its batch
    changes another's result.
    """
    steps = _steps(weight, _WEIGHT_STEPS)
    packed = torch.ops.onednn.qlinear_prepack((weight / steps).round().to(torch.int8), None)
    weights = packed, steps[:, 0], torch.zeros(len(weight), dtype=torch.int32)

    def product(x: Tensor) -> Tensor:
        step = _steps(x, _INPUT_STEPS)
        whole = (x / step).round_().to(torch.int8).view(torch.uint8).add_(_ZERO)
        sums = torch.ops.onednn.qlinear_pointwise(
            whole, 1.0, _ZERO, *weights, None, 1.0, 0, x.dtype, "none", [], ""
        )
        return sums.mul_(step) if bias is None else torch.addcmul(bias, sums, step, out=sums)

    return product
