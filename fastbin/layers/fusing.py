"""When a fused unit may do a module's work without calling the module."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

_fusing = True


@contextmanager
def unfused() -> Iterator[None]:
    """Call every module on its own, as a tracer or a test needs."""
    global _fusing
    previous, _fusing = _fusing, False
    try:
        yield
    finally:
        _fusing = previous


def may_bypass(module: nn.Module) -> bool:
    """True if fusing is on and the module has no hook and no replaced `forward`, which only a call would run."""
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    hooked = hooked or _global_forward_hooks or _global_forward_pre_hooks  # inline: this runs for every part of a unit
    return _fusing and not hooked and "forward" not in module.__dict__


def is_fusing() -> bool:
    """False inside `unfused`, and while there is a hook on all modules."""
    return _fusing and not (_global_forward_hooks or _global_forward_pre_hooks)
