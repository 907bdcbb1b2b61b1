"""The encoder's linear layers with their adapters, and the prepared weights that they keep."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sam_peft.models.sam.precision import INTEGERS
from sam_peft.models.sam.products import PreparedLinear, is_recording, product_dtype


def changes_weights(adapter: object) -> bool:
    """Whether an adapter, or its class, is a `WeightAdapter`."""
    return getattr(adapter, "merges_into_weight", False)


class FrozenLayers:
    """Runs linear layers through weights that are prepared once; `pack` is `PreparedLinear`'s."""

    def __init__(self, pack: bool) -> None:
        self.pack = pack
        self._kept: dict[tuple[nn.Linear, bool, bool], tuple[PreparedLinear, list[Tensor]]] = {}

    def __call__(
        self, layer: nn.Linear, x: Tensor, adapters: Sequence[nn.Module], training: bool
    ) -> Tensor:
        """`layer(x)` as `adapters` change it, in their order."""
        predicting = not (training or torch.is_grad_enabled())
        # A CUDA graph would outlive the copies of the weights that are kept here.
        graphed = x.is_cuda and not is_recording() and torch.cuda.is_current_stream_capturing()
        if layer.weight.requires_grad or is_recording() or graphed:
            value = layer(x)
        elif predicting and x.is_cpu and all(map(changes_weights, adapters)):
            return self._prepared(layer, x, INTEGERS.get(), adapters)(x)
        else:
            # Training through integers loses accuracy that predicting through them does not.
            value = self._prepared(layer, x, predicting and INTEGERS.get(), ())(x)
        for adapter in adapters:
            value = adapter(value, x)
        return value

    def _prepared(
        self, layer: nn.Linear, x: Tensor, integers: bool, merged: Sequence[Any]
    ) -> PreparedLinear:
        key, dtype = (layer, integers, bool(merged)), product_dtype(x)
        # Optimisers and weight averages write to parameters unnoticed, so values are compared.
        # A GPU would have to wait for that, which is why it merges nothing.
        changes = [adapter.factors() for adapter in merged]
        values = [factor for change in changes for factor in change]
        if key in self._kept:
            prepared, then = self._kept[key]
            fits = (prepared.dtype, prepared.device) == (dtype, x.device)
            if fits and all(map(torch.equal, values, then)):
                return prepared
        weight = layer.weight
        with torch.autocast("cpu", enabled=False):
            for up, down in changes:
                weight = torch.addmm(weight, up.to(weight), down.to(weight))
        prepared = PreparedLinear(weight, layer.bias, dtype, self.pack, integers)
        if merged:
            del prepared.weight  # a whole copy, which only a gradient would need
        self._kept[key] = prepared, [value.clone() for value in values]
        return prepared

    def clear(self) -> None:
        self._kept.clear()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": {}}  # oneDNN's tensors cannot be copied
