"""Telling ranges where a model's forward pass begins and ends."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fastbin.quantizers.ranged import RangedInput
from fastbin.quantizers.running_range import RunningRange, is_uniform


def _is_blank(inputs: Any) -> Tensor | None:
    """Whether each tensor of floats or bytes is uniform. None if there is no such tensor."""
    tensors = [x for x in tree_leaves(inputs) if isinstance(x, Tensor) and x.numel() > 1]
    data = [x for x in tensors if x.is_floating_point() or x.dtype == torch.uint8]
    return torch.stack([is_uniform(x).to(data[0].device) for x in data]).all() if data else None


class _PassHooks:
    def __init__(self, ranges: list[RunningRange]) -> None:
        self.ranges = ranges

    def open(self, _: nn.Module, *inputs: Any) -> None:
        is_blank = _is_blank(inputs) if any(running.looks_ahead for running in self.ranges) else None
        for running in self.ranges:
            running.open_pass(self, is_blank)

    def close(self, *_: Any) -> None:
        for running in self.ranges:
            running.close_pass(self)


def is_pass_hook(hook: object) -> bool:
    return isinstance(getattr(hook, "__self__", None), _PassHooks)


def track_passes(model: nn.Module) -> None:
    """Let a layer that one call of `model` runs several times take the range of all those runs together.

    Conversion does this. A model that is assembled by hand needs it only under torch.compile or checkpointing.
    """
    stop_tracking_passes(model)
    if ranges := [module.range for module in model.modules() if isinstance(module, RangedInput)]:
        hooks = _PassHooks(ranges)
        model.register_forward_pre_hook(hooks.open, with_kwargs=True)
        model.register_forward_hook(hooks.close, always_call=True)


def stop_tracking_passes(model: nn.Module) -> None:
    for hooks in (model._forward_pre_hooks, model._forward_hooks):
        for key in [key for key, hook in hooks.items() if is_pass_hook(hook)]:
            del hooks[key]
            model._forward_pre_hooks_with_kwargs.pop(key, None)
            model._forward_hooks_always_called.pop(key, None)
