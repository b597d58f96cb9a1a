"""Giving a module more behaviour while it stays an instance of its own class."""

from functools import cache
from typing import Any

from torch import nn


@cache
def _mixed_class(own: type, mixins: tuple[type, ...]) -> type:
    """The last of the mixins comes first."""

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (own, mixins), module.__getstate__()  # pickle cannot find the class by its name

    inner = _mixed_class(own, mixins[:-1]) if len(mixins) > 1 else own
    members = {"__reduce_ex__": reduce, "__module__": mixins[-1].__module__, "_mixed": (own, mixins)}
    return type(own.__name__, (mixins[-1], inner), members)


def _blank(own: type, mixins: tuple[type, ...]) -> Any:
    return object.__new__(_mixed_class(own, mixins))


def mix_in(module: nn.Module, mixin: type) -> None:
    """Make the module an instance of `mixin` too, whose methods come first."""
    own: Any
    own, mixins = getattr(type(module), "_mixed", (type(module), ()))
    module.__class__ = _mixed_class(own, (*mixins, mixin))


def own_class(module: nn.Module) -> type:
    """The class that a module had before any `mix_in`."""
    return getattr(type(module), "_mixed", (type(module), ()))[0]
