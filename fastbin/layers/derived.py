"""Weights that are made from other tensors: by pruning, by weight or spectral norm, or by a parametrization."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

Model = TypeVar("Model", bound=nn.Module)
_MAKERS = (BasePruningMethod, WeightNorm, SpectralNorm)


def _makers(module: nn.Module) -> list[tuple[int, Any]]:
    return [(key, hook) for key, hook in module._forward_pre_hooks.items() if isinstance(hook, _MAKERS)]


def has_derived_weights(model: nn.Module) -> bool:
    return any(parametrize.is_parametrized(module) or _makers(module) for module in model.modules())


def refresh_derived(model: nn.Module) -> None:
    """Make each hook-made weight again. Otherwise it is that of the module's last call."""
    for module in model.modules():
        for _, hook in _makers(module):
            if isinstance(hook, SpectralNorm):  # called as a hook, it would also take a step of its iteration
                setattr(module, hook.name, hook.compute_weight(module, do_power_iteration=False))
            else:
                hook(module, ())


def safe_copy(model: Model) -> Model:
    """`copy.deepcopy`, which by itself refuses a weight that a hook has made with gradients on."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    made = {id(each): each.detach().clone() for each in attributes if isinstance(each, Tensor) and not each.is_leaf}
    return copy.deepcopy(model, made)


def _bake_parametrizations(module: Any) -> None:
    """PyTorch's own removal edits the module's class, which a copy shares with its original."""
    values = {name: getattr(module, name) for name in module.eval().parametrizations}
    module.__class__ = parametrize.type_before_parametrizations(module)
    del module.parametrizations
    for name, value in values.items():
        module.register_parameter(name, nn.Parameter(value.detach().clone()))


def plain_copy(model: Model) -> Model:
    """A deep copy in which each derived weight is an ordinary parameter, with the value it has in evaluation."""
    model = safe_copy(model)
    for module in list(model.modules()):
        if not (parametrize.is_parametrized(module) or _makers(module)):
            continue
        modes = {part: part.training for part in module.modules()}
        with torch.no_grad():
            for key, hook in _makers(module):
                hook.remove(module)
                del module._forward_pre_hooks[key]
            if parametrize.is_parametrized(module):
                _bake_parametrizations(module)
        # The norms leave hooks that look for their own keys.
        for hooks in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
            for key, hook in list(hooks.items()):
                if getattr(hook, "hook", hook).__module__.startswith("torch.nn.utils"):
                    del hooks[key]
        for part, training in modes.items():
            part.training = training
    return model
