"""Learning rates for each kind of part, and the schedule that they follow."""

import math
from typing import Any

from mmengine.optim import OptimWrapper, _ParamScheduler
from torch import nn

from sam_peft.errors import UserError
from sam_peft.registry import (
    OPTIM_WRAPPER_CONSTRUCTORS,
    OPTIM_WRAPPERS,
    OPTIMIZERS,
    PARAM_SCHEDULERS,
)


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class RateGroups:
    """Builds an optimiser with one group for each rate, where MMEngine makes one for each tensor.

    `paramwise_cfg` maps a module's name, such as `lora` or `decoder`, to its learning rate. The
    innermost name on a parameter's path decides; with none, the optimiser's own rate holds.
    Recipes share their rates, so a name need decide nothing unless the wrapper's config lists it
    in `required`.
    """

    def __init__(self, optim_wrapper_cfg: dict[str, Any], paramwise_cfg: dict | None = None):
        self.config, self.rates = dict(optim_wrapper_cfg), paramwise_cfg or {}

    def _decider(self, path: list[str]) -> str:
        return next((name for name in reversed(path) if name in self.rates), "")

    def __call__(self, model: nn.Module) -> OptimWrapper:
        paths = [path.split(".") for path, _ in model.named_parameters()]
        for name in self.config.pop("required", ()):
            deciding = {self._decider(path) for path in paths if name in path}
            if not deciding:
                raise UserError(f"paramwise_cfg: the model has no module named {name}.")
            if name not in deciding:
                parts = ", ".join(sorted(deciding))
                raise UserError(
                    f"paramwise_cfg: all parts of {name} have their own rates: {parts}."
                )
        optimizer = dict(self.config.pop("optimizer"))
        groups: dict[float, list[nn.Parameter]] = {}
        for path, parameter in model.named_parameters():
            if parameter.requires_grad:
                rate = self.rates.get(self._decider(path.split(".")), optimizer["lr"])
                groups.setdefault(rate, []).append(parameter)
        groups = groups or {optimizer["lr"]: []}  # the original SAM has nothing to train
        optimizer["params"] = [{"params": group, "lr": rate} for rate, group in groups.items()]
        built = OPTIMIZERS.build(optimizer)
        return OPTIM_WRAPPERS.build({"type": "OptimWrapper", **self.config, "optimizer": built})


@PARAM_SCHEDULERS.register_module()
class WarmCosine(_ParamScheduler):
    """A linear rise over the share `warmup` of the run, then half a cosine down to `floor`.

    The rate depends on the step and the run's length alone, so it follows `max_iters`, also when
    a resumed run is made longer.
    """

    def __init__(
        self,
        optimizer: Any,
        warmup: float = 0.05,
        start_factor: float = 0.01,
        floor: float = 1e-6,
        by_epoch: bool = False,
        **arguments: Any,
    ) -> None:
        self.warmup, self.start_factor, self.floor = warmup, start_factor, floor
        super().__init__(optimizer, "lr", by_epoch=by_epoch, **arguments)

    def _get_value(self) -> list[float]:
        done = min(1.0, self.last_step / (self.end - self.begin))
        if done < self.warmup:
            factor = self.start_factor + (1 - self.start_factor) * done / self.warmup
            return [rate * factor for rate in self.base_values]
        factor = (1 + math.cos(math.pi * (done - self.warmup) / (1 - self.warmup))) / 2
        return [self.floor + (rate - self.floor) * factor for rate in self.base_values]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_step = self._global_step = state_dict["_global_step"]
        for group, rate in zip(self.optimizer.param_groups, self._get_value(), strict=True):
            group["lr"] = rate
