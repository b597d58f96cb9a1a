"""Giving a module more behaviour while it stays an instance of its own class."""

from functools import cache
from typing import Any

from torch import nn


@cache
def _mixed_class(mixin: type, own: type) -> type:
    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (mixin, own), module.__getstate__()  # pickle cannot find the class by its name

    return type(own.__name__, (mixin, own), {"__reduce_ex__": reduce, "__module__": mixin.__module__})


def _blank(mixin: type, own: type) -> Any:
    return object.__new__(_mixed_class(mixin, own))


def mix_in(module: nn.Module, mixin: type) -> None:
    """Make the module an instance of `mixin` too, whose methods come first."""
    module.__class__ = _mixed_class(mixin, type(module))


def own_class(module: nn.Module) -> type:
    """The class that a module had before `mix_in`."""
    return type(module).__bases__[1]
