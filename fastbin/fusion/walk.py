"""The walk over blocks and their units. It gives the results of calling the modules one by one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastbin.fusion.epilogue import Tail, after_convolution, uses_batch, within_convolution
from fastbin.fusion.parts import (
    EngineLayer,
    FoldedNorm,
    is_fusable_conv,
    is_fusable_norm,
    own_activation,
    repays_fusing,
)
from fastbin.fusion.stem import is_pooled_stem, run_pooled_stem
from fastbin.fusion.unit import Flow, Shortcut, Step, Unit, reads_input
from fastbin.layers.fusing import may_bypass
from fastbin.layers.tracing import TracedWhole, run_traceably
from fastbin.ops.conv import Convolved
from fastbin.ops.quantize import Encoding

Link = list[Unit] | nn.Module
"""A block's units, or a module that must be called."""


class Block(TracedWhole):
    """A module that is a chain of units."""

    traced_whole = False

    @property
    def opens(self) -> bool:
        """Whether the walk may run its units without calling it."""
        return True

    def units(self) -> list[Unit]:
        """Its units as they are now. This is called on every pass, so parts may be replaced at any time."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return run_traceably(self._run_units, x)

    def _run_units(self, x: Tensor) -> Tensor:
        return run_block(Flow(x), self.units()).value


class Stage(nn.Sequential):
    """Blocks in a row, each of which makes the codes of the next."""

    def forward(self, input: Tensor) -> Tensor:
        return run_modules(self, lambda: links(self), input)


def links(modules: Iterable[nn.Module]) -> list[Link]:
    """Modules that run in a row, with their stages and blocks opened up unless these have hooks."""
    found: list[Link] = []
    for module in modules:
        if isinstance(module, Block) and may_bypass(module) and module.opens:
            found.append(module.units())
        elif isinstance(module, Stage) and may_bypass(module):
            found += links(module)
        else:
            found.append(module)
    return found


def described_units(model: nn.Module) -> Iterator[Unit]:
    """Every unit in the model: those of its blocks, of their shortcuts, and of a ResNet's stem."""
    module: Any
    for module in model.modules():
        if hasattr(module, "stem_unit"):
            yield module.stem_unit()
        for unit in module.units() if isinstance(module, Block) else ():
            yield unit
            if unit.shortcut is not None:
                yield from (step for step in unit.shortcut.steps if isinstance(step, Unit))


def run_modules(owner: nn.Module, chain: Callable[[], list[Link]], x: Tensor) -> Tensor:
    """Run a chain of `owner`'s modules on x, channels-last inside unless a hook could tell: the kernels prefer it."""

    def run(x: Tensor) -> Tensor:
        inside = (module for module in owner.modules() if module is not owner)
        if not repays_fusing(x) or x.dim() != 4 or x.stride(1) == 1 or not all(map(may_bypass, inside)):
            return run_chain(x, chain())
        return run_chain(x.clone(memory_format=torch.channels_last), chain()).contiguous()

    return run_traceably(run, x)


def run_chain(x: Tensor, chain: Sequence[Link]) -> Tensor:
    flow = Flow(x)
    for link, following in zip(chain, [*chain[1:], None], strict=False):
        if isinstance(link, list):
            flow = run_block(flow, link, following if isinstance(following, list) else ())
        else:
            flow = Flow(link(flow.value))
    return flow.value


def run_block(flow: Flow, units: Sequence[Unit], following: Sequence[Unit] = ()) -> Flow:
    """Run a block's units. The result has codes for the block `following`, if that can take them."""
    entry, rounding = flow, _shortcut_rounding(flow, units)
    for index, unit in enumerate(units):
        next_block, next_index = (units, index + 1) if index + 1 < len(units) else (following, 0)
        consumer = next_block[next_index] if next_block else None
        if unit.after and is_pooled_stem(unit, flow):
            flow = run_pooled_stem(flow.value, unit, None if consumer is None else consumer.conv)
            continue
        fed = None if consumer is None or unit.after else consumer.conv
        if isinstance(unit.conv, EngineLayer) and _takes_one_pass(unit):
            shortcut = _shortcut(unit.shortcut, flow, entry, rounding)
            with_values = consumer is None or not _takes_codes_alone(consumer) or reads_input(next_block, next_index)
            flow = within_convolution(_tail(unit, shortcut, fed), unit.conv, flow, with_values)
        else:
            convolved = _convolve(flow, unit, reads_input(units, index))
            flow = Flow(convolved.input)  # through this one, backward adds a shortcut's gradient for free
            entry = flow if index == 0 else entry
            flow = _finish(convolved, unit, _shortcut(unit.shortcut, flow, entry, rounding), fed)
        if unit.after:
            flow = Flow(_through(unit.after, flow.value))
    return flow


def _through(steps: Sequence[Step | Unit], x: Tensor) -> Tensor:
    for step in steps:
        x = run_block(Flow(x), [step]).value if isinstance(step, Unit) else step(x)
    return x


def _shortcut_rounding(flow: Flow, units: Sequence[Unit]) -> Encoding | None:
    """It is read before the first layer runs, which moves the range."""
    for unit in units:
        quantizer = None if unit.shortcut is None else unit.shortcut.quantizer
        if quantizer is not None and quantizer.enabled:
            return quantizer.encoding(quantizer.prepare(flow.value)) if flow.encoded is None else flow.encoded.encoding
    return None


def _shortcut(shortcut: Shortcut | None, own: Flow, entry: Flow, rounding: Encoding | None) -> Tensor | None:
    if shortcut is None:
        return None
    x = (own if shortcut.source == "unit" else entry).value
    if rounding is not None and shortcut.quantizer is not None:
        x = shortcut.quantizer.requantize(x, rounding)
    return _through(shortcut.steps, x)


def _is_one_tail(unit: Unit) -> bool:
    """Whether one epilogue covers a fusable norm, the sum and the activation."""
    if unit.before_sum:
        return False
    return own_activation(unit.norm) is None or (unit.shortcut is None and unit.activation is None)


def _takes_one_pass(unit: Unit) -> bool:
    conv = unit.conv
    can_take = isinstance(conv, EngineLayer) and conv.takes_epilogue and is_fusable_conv(conv)
    is_fixed = is_fusable_norm(unit.norm) and not uses_batch(unit.norm)
    return can_take and is_fixed and not unit.before_norm and _is_one_tail(unit)


def _takes_codes_alone(unit: Unit) -> bool:
    return _takes_one_pass(unit) and not unit.conv.taps


def _tail(unit: Unit, shortcut: Tensor | None, consumer: nn.Module | None) -> Tail:
    norm: Any = unit.norm
    inner, gate = own_activation(norm), None if unit.shortcut is None else unit.shortcut.gate
    return Tail(norm, unit.activation if inner is None else inner, shortcut, gate, consumer)


def _convolve(flow: Flow, unit: Unit, for_shortcut: bool) -> Convolved:
    conv: Any = unit.conv
    if not is_fusable_conv(conv):
        return Convolved(conv(flow.value), None, flow.value)
    with_moments = uses_batch(unit.norm) and not unit.before_norm and is_fusable_norm(unit.norm)
    return conv.convolve(flow.value, flow.encoded, with_moments, for_shortcut)


def _finish(convolved: Convolved, unit: Unit, shortcut: Tensor | None, consumer: nn.Module | None) -> Flow:
    x = _through(unit.before_norm, convolved.output)
    # BatchNorm itself says why it cannot train on one value a channel.
    fuses_norm = is_fusable_norm(unit.norm) and (x.numel() > x.shape[1] or isinstance(unit.norm, FoldedNorm))
    if fuses_norm and _is_one_tail(unit):
        return after_convolution(_tail(unit, shortcut, consumer), x, convolved.moments)
    if fuses_norm:
        x = after_convolution(_tail(Unit(unit.conv, unit.norm), None, None), x, convolved.moments).value
    else:
        x = unit.norm(x)
    x = _through(unit.before_sum, x)
    if shortcut is not None:
        gate = None if unit.shortcut is None else unit.shortcut.gate
        x = (x + (shortcut if gate is None else shortcut * gate[:, None, None])).to(x.dtype)
    return Flow(x if unit.activation is None else unit.activation(x))
