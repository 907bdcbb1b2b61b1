"""The frozen encoder's linear layers, which are most of the work, as a device does them fastest."""

import platform
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sam_peft.models.sam.integers import integer_product

# On x86, oneDNN beats the BLAS behind `F.linear` once a weight is kept in oneDNN's own layout.
_OPERATORS = "_linear_pointwise", "_reorder_linear_weight", "_is_mkldnn_bf16_supported"
ONEDNN = platform.machine().lower() in ("x86_64", "amd64") and all(
    hasattr(torch.ops.mkldnn, name) for name in _OPERATORS
)
_ROWS = 196  # the batch for which that layout is chosen; it serves any other as well


def is_recording() -> bool:
    """Whether a graph is being compiled, exported or traced, and so wants plain operations."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def product_dtype(x: Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


class PreparedLinear:
    """A fixed linear map in `dtype`, cast once and not, as autocast would, at every call.

    To `pack` it for oneDNN costs a copy of the weight, and another once a gradient is asked for.
    A packed map can multiply in `integers`; what it returns is still in `dtype`.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        pack: bool = True,
        integers: bool = False,
    ) -> None:
        self.weight, self.device, self.dtype, self.integers = weight, weight.device, dtype, integers
        self.packed = (pack and ONEDNN and weight.is_cpu) and (
            dtype == torch.float32
            or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
        )
        self.product = self._product(weight, None if bias is None else bias.to(dtype))

    def _product(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        if self.packed and self.integers:
            return integer_product(weight.float().contiguous(), bias)
        weight = weight.to(self.dtype).contiguous()
        if not self.packed:
            return lambda x: F.linear(x, weight, bias)
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, _ROWS)
        return lambda x: torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @cached_property
    def transposed(self) -> Callable[[Tensor], Tensor]:
        return self._product(self.weight.T, None)

    def __call__(self, x: Tensor) -> Tensor:
        x = x.to(self.dtype)
        return _PackedProduct.apply(x, self) if self.packed else self.product(x)


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, linear: PreparedLinear) -> Tensor:
        context.linear = linear
        return linear.product(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return context.linear.transposed(gradient), None
