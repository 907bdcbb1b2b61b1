"""The frozen encoder's linear layers, which are most of the work, as a device does them fastest."""

import platform
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# On x86, oneDNN beats the BLAS behind `F.linear` once a weight is kept in oneDNN's own layout.
_OPERATORS = "_linear_pointwise", "_reorder_linear_weight", "_is_mkldnn_bf16_supported"
ONEDNN = platform.machine().lower() in ("x86_64", "amd64") and all(
    hasattr(torch.ops.mkldnn, name) for name in _OPERATORS
)
_ROWS = 196  # the batch for which that layout is chosen; it serves any other as well


def product_dtype(x: Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


class PreparedLinear:
    """A fixed linear map in `dtype`, cast once and not, as autocast would, at every call.

    To `pack` it for oneDNN costs a copy of the weight, and another once a gradient is asked for.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, pack: bool = True
    ) -> None:
        self.source, self.dtype = weight, dtype
        self.bias = None if bias is None else bias.to(dtype)
        self.packed = (pack and ONEDNN and weight.is_cpu) and (
            dtype == torch.float32
            or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
        )
        self.weight = self._prepared(weight)

    def _prepared(self, weight: Tensor) -> Tensor:
        weight = weight.to(self.dtype).contiguous()
        return torch.ops.mkldnn._reorder_linear_weight(weight, _ROWS) if self.packed else weight

    @cached_property
    def transposed(self) -> Tensor:
        return self._prepared(self.source.T)

    def __call__(self, x: Tensor) -> Tensor:
        if self.packed:
            return _PackedProduct.apply(x.to(self.dtype), self)
        return F.linear(x, self.weight, self.bias)


def _packed_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, linear: PreparedLinear) -> Tensor:
        context.linear = linear
        return _packed_product(x, linear.weight, linear.bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _packed_product(gradient, context.linear.transposed, None), None
