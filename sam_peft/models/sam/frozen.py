"""Keeping the frozen base out of a module's saved state, and checking what is loaded instead."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sam_peft.errors import UserError
from sam_peft.models.sam.weights import SAMWeights


def leave_out_frozen(model: nn.Module, weights: SAMWeights) -> None:
    """From now on `model` saves the identity of its base `weights` in place of frozen tensors."""
    identity = list(bytes.fromhex(weights.identity))
    model.register_buffer("base_identity", torch.tensor(identity, dtype=torch.uint8))
    model.register_state_dict_post_hook(_drop_frozen)
    model.register_load_state_dict_pre_hook(partial(_complete, weights.source))


def _frozen_tensors(model: nn.Module, prefix: str) -> dict[str, Tensor]:
    """Frozen parameters, and the buffers of modules that hold nothing but frozen ones."""
    frozen: dict[str, Tensor] = {}
    for path, module in model.named_modules(prefix=prefix.rstrip(".")):
        parameters = dict(module.named_parameters(path))
        if (
            parameters
            and not any(p.requires_grad for p in parameters.values())
            and module is not model
        ):
            frozen |= module.state_dict(prefix=f"{path}.")
        frozen |= {n: p for n, p in module.named_parameters(path, False) if not p.requires_grad}
    return frozen


def _drop_frozen(model: nn.Module, state: dict, prefix: str, metadata: dict) -> None:
    for name in _frozen_tensors(model, prefix):
        del state[name]


def _complete(source: str, model: nn.Module, state: dict, prefix: str, *arguments: Any) -> None:
    """Refuse a state that is not this model's, which MMEngine would only warn of."""
    own = model.state_dict(prefix=prefix)
    identity = f"{prefix}base_identity"
    if not torch.equal(state.get(identity, own[identity]).cpu(), own[identity].cpu()):
        raise UserError(
            f"{source}: not the base weights that this adapter was "
            "trained on. Give those with --weights."
        )
    wrong = [k for k, v in own.items() if k not in state or state[k].shape != v.shape]
    known = own.keys() | {name for name, _ in model.named_parameters(prefix.rstrip("."))}
    wrong += [name for name in state if name.startswith(prefix) and name not in known]
    if wrong:
        raise UserError(
            f"The checkpoint is of another model than the config: {len(wrong)} tensors are "
            f"missing, extra or of another shape, such as {wrong[0]}."
        )
    for name, tensor in _frozen_tensors(model, prefix).items():
        state.setdefault(name, tensor)
