"""What a model config from a file may ask for: registered parts only, and bounded memory."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sam_peft.datasets.scale import WorkingScale
from sam_peft.errors import UserError
from sam_peft.inference.tiling import Tiling
from sam_peft.models.segmentors.base import Segmentor
from sam_peft.registry import MODELS, SCOPE

MAX_SETTINGS = 2000
MAX_NUMBER = 8192
MAX_TILE = 2048
MAX_BATCH_PIXELS = 4 * 2048**2
MAX_ENLARGEMENT = 16
SPARE_BYTES = 256 << 20  # for parts that are built and not saved
_LEAST_BYTES = 16 << 10  # charged for any tensor, which bounds their number too
_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn}
_FACTORIES |= {torch.arange, torch.linspace, torch.eye}  # type: ignore[arg-type]


def _entries(config: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    yield key, config
    if isinstance(config, Mapping):
        for name, value in config.items():
            yield from _entries(value, name)
    elif isinstance(config, list | tuple):
        for value in config:
            yield from _entries(value, key)


def _part(name: Any) -> Any:
    MODELS.import_from_location()
    return MODELS.module_dict.get(str(name).removeprefix(f"{SCOPE}."))


def config_fault(config: Mapping[str, Any]) -> str | None:
    """Why a model with this config is not loaded from a file, if it is not."""
    settings = {key: value for key, value in config.items() if key != "legend"}
    for count, (key, value) in enumerate(_entries(settings)):
        if count > MAX_SETTINGS:
            return f"it has more than {MAX_SETTINGS} settings"
        # MMEngine imports any dotted name that it is given as a type or a scope.
        if key == "_scope_" or (key == "type" and _part(value) is None):
            return f"{value!r:.80} is not a registered part"
        # Windows opens a connection to look at such a path.
        if isinstance(value, str) and value.replace("\\", "/").startswith(("//", "/??/")):
            return f"{key} is the network path {value!r:.80}"
        if isinstance(value, int | float) and not abs(value) <= MAX_NUMBER:
            return f"{key} is {value}, and the limit is {MAX_NUMBER}"
    kind = _part(config.get("type"))
    if not (isinstance(kind, type) and issubclass(kind, Segmentor)):
        return f"{config.get('type')} is not a whole model"
    tiling = Tiling(**config.get("tiling") or {})
    if tiling.size > MAX_TILE or not 0 < tiling.batch * tiling.size**2 <= MAX_BATCH_PIXELS:
        return f"tiles are at most {MAX_TILE} px wide, and {MAX_BATCH_PIXELS} px in a batch"
    return None


def state_fault(tensors: Mapping[str, Tensor]) -> str | None:
    """Why a model with these tensors is not loaded, if it is not."""
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            return f"{name} holds values that are not finite"
    scale = WorkingScale(*tensors["working_scale"].tolist())
    if not (
        0 < scale.factor <= MAX_ENLARGEMENT and 0 <= scale.side <= MAX_NUMBER and scale.size > 0
    ):
        return f"its {scale} is out of range"
    if "class_sizes" in tensors and not (tensors["class_sizes"] > 0).all():
        return "its class sizes are out of range"
    if not 0 < scale.factor * tensors.get("closer_scale", 1) <= MAX_ENLARGEMENT:
        return "its closer scale is out of range"
    return None


class Allowance(TorchFunctionMode):
    """While it is entered, new tensors may take little more than the file `path` holds."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self.left = path, 2 * path.stat().st_size + SPARE_BYTES

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            real = torch.device(kwargs.get("device") or "cpu").type != "meta"
            shape = func(*args, **kwargs | {"device": "meta"}).shape
            self.left -= max(_LEAST_BYTES, 4 * math.prod(shape) * real)
            if self.left < 0:
                raise UserError(
                    f"{self.path}: refused, because it asks for a far larger model than it holds."
                )
        return func(*args, **kwargs)
