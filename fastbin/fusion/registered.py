"""Blocks from outside the package."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from fastbin.errors import FastbinError
from fastbin.fusion.unit import Shortcut, Source, Unit
from fastbin.fusion.walk import Block
from fastbin.layers.mixing import own_class

Kind = TypeVar("Kind", bound=nn.Module)
_DESCRIPTIONS: dict[type, Callable[[Any], Sequence[Unit]]] = {}


def register_block(kind: type[Kind], units: Callable[[Kind], Sequence[Unit]]) -> None:
    """Have `quantize` treat a class of blocks as it does a ResNet's: fused, and in the scheme's block form.

    Args:
        kind: A module whose `forward` takes one [N, C, H, W] tensor. Subclasses need a call of their own.
        units: Lists a block's `Unit`s, each of which feeds the next. It is called on every pass. `quantize`
            refuses a block whose units do not give the results of its `forward`.
    """
    if not (isinstance(kind, type) and issubclass(kind, nn.Module) and callable(units)):
        raise FastbinError("register_block takes a subclass of nn.Module, and a function that lists its units.")
    if len(inspect.signature(kind.forward).parameters) != 2:
        raise FastbinError(f"A block takes one tensor, and the forward of {kind.__name__} has other arguments.")
    _DESCRIPTIONS[kind] = units


def is_registered(module: nn.Module) -> bool:
    """Whether this is a block of a registered class that has not been converted yet."""
    return type(module) in _DESCRIPTIONS


def registered_units(block: nn.Module) -> list[Unit]:
    """The units as their author described them, before any block form."""
    kind = own_class(block)
    if kind not in _DESCRIPTIONS:
        raise FastbinError(f"This model runs {kind.__name__} as a registered block. Call fastbin.register_block first.")
    return list(_DESCRIPTIONS[kind](block))


class RegisteredBlock(Block):
    """Mixed into a block's own class. A block form adds `formed_act{i}` and `formed_gate{i}` for unit i."""

    skips: tuple[Source | None, ...] = ()
    """Where each unit's shortcut starts, if the form has changed that."""

    def units(self) -> list[Unit]:
        units = registered_units(self)
        shortcuts = [unit.shortcut for unit in units]
        around = next((each for each in shortcuts if each is not None and each.source == "block"), None)
        for index, (own, skip) in enumerate(zip(shortcuts, self.skips, strict=False)):
            if skip != (own and own.source):
                shortcuts[index] = around if skip == "block" else Shortcut("unit")
        formed = []
        for number, (unit, shortcut) in enumerate(zip(units, shortcuts, strict=True), start=1):
            if shortcut is not None and f"formed_gate{number}" in self._parameters:
                shortcut = shortcut._replace(gate=getattr(self, f"formed_gate{number}"))
            activation = self._modules.get(f"formed_act{number}", unit.activation)
            formed.append(unit._replace(activation=activation, shortcut=shortcut))
        return formed

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        """The argument keeps whatever name its own class gave it."""
        return super().forward(*args, *kwargs.values())
