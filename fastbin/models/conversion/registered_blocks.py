"""Checking the blocks of `register_block`, and giving them a scheme's block form."""

from itertools import pairwise
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import nn

from fastbin.errors import FastbinError
from fastbin.fusion.registered import RegisteredBlock, is_registered, registered_units
from fastbin.fusion.unit import Flow, Source, Unit
from fastbin.fusion.walk import run_block
from fastbin.layers import unfused
from fastbin.layers.derived import plain_copy
from fastbin.layers.mixing import mix_in
from fastbin.models.conversion.block_forms import formed_activation, unit_gate
from fastbin.models.conversion.probe import Probe
from fastbin.schemes import BlockForm

_SIDE = 16  # of the input on which a block is checked if the model could not be run


def _check(name: str, block: nn.Module, probe: Probe | None) -> None:
    """In both modes, on a copy with random gains: a gain of 0 would hide its branch."""
    title, units = f"The units of {name or 'the model'} ({type(block).__name__})", registered_units(block)
    if not units or not all(isinstance(unit, Unit) and isinstance(unit.conv, nn.Conv2d) for unit in units):
        raise FastbinError(f"{title} must be a list of fastbin.Unit, each with a Conv2d.")
    first: Any = units[0].conv
    seen = probe.uses[first].inputs if probe and first in probe.uses else []
    shape = seen[0][1:] if seen else (first.in_channels, _SIDE, _SIDE)
    twin = plain_copy(block).to("cpu", torch.float64)
    with torch.random.fork_rng(devices=[]), torch.no_grad(), unfused():
        for vector in (parameter for parameter in twin.parameters() if parameter.dim() == 1):
            vector.uniform_(0.5, 1.5)
        x = 3 * torch.randn(4, *shape, dtype=torch.float64, device="cpu")
        for training in (False, True):
            try:
                with torch.random.fork_rng(devices=[]):
                    wanted = twin.train(training).forward(x.clone())
                found = run_block(Flow(x.clone()), registered_units(twin)).value
                torch.testing.assert_close(found, wanted)
            except (AssertionError, RuntimeError, TypeError) as error:
                mode, cause = "training" if training else "evaluation", str(error).splitlines()[0]
                raise FastbinError(f"{title} do not compute what its forward does in {mode}. {cause}") from error


def checked_blocks(model: nn.Module, probe: Probe | None) -> list[str]:
    """The names of the model's registered blocks, each of which is found to be described rightly."""
    blocks = {name: module for name, module in model.named_modules() if is_registered(module)}
    for name, block in blocks.items():
        _check(name, block, probe)
    return list(blocks)


def _ends_in_form(unit: Unit) -> bool:
    """Whether the form decides which values the next layer sees."""
    norm_activates = isinstance(unit.norm, BatchNormAct2d) and type(unit.norm.act) is not nn.Identity
    return not unit.after and not norm_activates


def layers_fed_by_form(model: nn.Module, form: BlockForm) -> set[nn.Module]:
    """The layers of registered blocks whose inputs this form will make fit for a sign."""
    if form.activation == "keep":
        return set()
    units = {block: registered_units(block) for block in model.modules() if is_registered(block)}
    pairs = [pair for own in units.values() for pair in pairwise(own)]
    for stage in (module for module in model.modules() if type(module) is nn.Sequential):
        pairs += [(units[a][-1], units[b][0]) for a, b in pairwise(stage) if a in units and b in units]
    return {unit.conv for before, unit in pairs if _ends_in_form(before)}


def _keeps_shape(unit: Unit) -> bool:
    conv: Any = unit.conv
    left, right, top, bottom = conv._reversed_padding_repeated_twice
    spans = [dilation * (size - 1) for dilation, size in zip(conv.dilation, conv.kernel_size, strict=True)]
    keeps_size = conv.stride == (1, 1) and spans == [top + bottom, left + right]
    return keeps_size and conv.in_channels == conv.out_channels and not (unit.before_norm or unit.before_sum)


def _skips(units: list[Unit]) -> tuple[Source | None, ...]:
    """A shortcut around each convolution that keeps the shape, as in Bi-Real Net."""
    own = [unit.shortcut and unit.shortcut.source for unit in units]
    if own == [None, "block"] and _keeps_shape(units[1]) and not units[0].after:
        return "block", "unit"
    return tuple(source or ("unit" if _keeps_shape(unit) else None) for source, unit in zip(own, units, strict=True))


def form_registered_block(block: Any, form: BlockForm) -> None:
    """Make the block run as its units, in this form. The shortcuts that it has stay under every form."""
    units = registered_units(block)
    mix_in(block, RegisteredBlock)
    if form.shortcut in ("conv", "gated"):
        block.skips = _skips(units)
    unit: Any
    for number, unit in enumerate(block.units(), start=1):
        if unit.activation is not None and form.activation != "keep":
            block.add_module(f"formed_act{number}", formed_activation(form, unit.activation, unit.conv))
            unit.activation.requires_grad_(False)  # a PReLU's slope no longer takes part
        if unit.shortcut is not None and unit.shortcut.gate is None and form.shortcut == "gated":
            block.register_parameter(f"formed_gate{number}", unit_gate(unit.conv))
