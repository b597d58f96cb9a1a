"""BatchNorm, shortcut, activation and the next layer's codes in one pass, and their backward in two."""

from typing import Any, NamedTuple

from numba.core.types import float32
from torch import Tensor

from fastbin.kernels.cpu import vectors as v
from fastbin.kernels.cpu.tracing import Memory, Value
from fastbin.kernels.cpu.training import rules
from fastbin.kernels.cpu.training.launch import traced
from fastbin.kernels.cpu.training.layout import (
    ChannelSums,
    Matrix,
    Spot,
    allocate,
    allocate_bits,
    covers,
    covers_channels,
    dense,
    laid_out_like,
)
from fastbin.kernels.cpu.training.quantize import CodeOutputs, Encoder
from fastbin.kernels.cpu.training.rules import Grid

MEAN, INVERSE_DEVIATION = range(2)
BIAS_SUM, WEIGHT_SUM = range(2)


class _Unit(NamedTuple):
    """What the sum ahead of the activation is made of, and the PReLU's slope."""

    x: Any
    statistics: Any
    weight: Any
    bias: Any
    shortcut: Any
    gate: Any
    slope: Any

    @property
    def is_covered(self) -> bool:
        vectors = self.statistics, self.weight, self.bias, self.gate, self.slope
        return covers(self.x, self.shortcut) and covers_channels(self.x.shape[1], *vectors)

    def before_activation(self, spot: Spot) -> Value:
        # Rounded as PyTorch's BatchNorm is.
        factor = gain_of(spot, self.statistics, self.weight)
        shift = v.fma(-spot.of_channels(self.statistics, MEAN), factor, spot.of_channels(self.bias))
        total = v.fma(spot.read(self.x), factor, shift)
        if self.shortcut is None:
            return total
        skipped = spot.read(self.shortcut)
        return total + skipped if self.gate is None else v.fma(skipped, spot.of_channels(self.gate), total)


def gain_of(spot: Spot, statistics: Memory, weight: Memory) -> Value:
    return spot.of_channels(weight) * spot.of_channels(statistics, INVERSE_DEVIATION)


def standardized(spot: Spot, x: Memory, statistics: Memory) -> Value:
    return (spot.read(x) - spot.of_channels(statistics, MEAN)) * spot.of_channels(statistics, INVERSE_DEVIATION)


def statistics_term(spot: Spot, normal: Value, sums: Memory, rows: Value) -> Value:
    """What backward takes off each gradient because the batch statistics depend on x."""
    total = v.fma(normal, spot.of_channels(sums, WEIGHT_SUM), spot.of_channels(sums, BIAS_SUM))
    return total * (1.0 / v.convert(rows, float32))


def _curve(x: Value, curve: str) -> tuple[Value, Value]:
    """A smooth activation, rounded as PyTorch's is, and its slope."""
    if curve == "silu":
        divisor = 1.0 + v.exp(-x)
        weight = 1.0 / divisor
        return x / divisor, v.fma(x, weight * (1.0 - weight), weight)
    assert curve == "hardswish"
    ramp = v.minimum(v.maximum(x + 3.0, 0.0), 6.0)
    return x * ramp / 6.0, v.select(v.absolute(x) < 3.0, ramp + x, ramp) * (1 / 6)


@traced
def _normalize(
    task: Value, matrix: Matrix, unit: _Unit, offset: Memory | None, low: Value, high: Value, out: Memory,
    active: Memory | None, grid: Grid | None, codes: CodeOutputs, *, curve: str, rule: str,
) -> None:  # fmt: skip
    encoder = None if grid is None else Encoder(grid, codes, rule)
    for spot in matrix.spots(task):
        total = unit.before_activation(spot)
        if offset is not None:
            is_active = total > 0.0
            result = v.select(is_active, total, total * spot.of_channels(unit.slope)) + spot.of_channels(offset)
        elif curve:
            is_active, result = spot.inside, _curve(total, curve)[0]
        else:
            is_active, result = (total > low) & (total < high), v.minimum(v.maximum(total, low), high)
        if active is not None:
            spot.write_bits(active, is_active & spot.inside)
        stored = spot.write(out, result)
        if encoder is not None:
            encoder.emit(spot, v.select(spot.inside, stored, 0.0))
    if encoder is not None:
        encoder.finish(task, matrix)


def _through_activation(spot: Spot, outer: Value, unit: _Unit, active: Memory | None, curve: str) -> Value:
    if curve:
        return outer * _curve(unit.before_activation(spot), curve)[1]
    if active is None:
        return outer
    return v.select(spot.read_bits(active), outer, 0.0 if unit.slope is None else outer * spot.of_channels(unit.slope))


def _planes(unit: _Unit) -> int:
    return 2 + 2 * (unit.slope is not None) + (unit.gate is not None)


@traced
def _parameter_sums(
    task: Value, matrix: Matrix, upstream: Memory, unit: _Unit, active: Memory | None, partials: Memory, *, curve: str
) -> None:
    sums = ChannelSums(partials, task, _planes(unit), matrix.channels)
    for spot in matrix.spots(task):
        outer = spot.read(upstream)
        inner = _through_activation(spot, outer, unit, active, curve)
        terms = [inner, inner * standardized(spot, unit.x, unit.statistics)]
        if unit.slope is not None:
            terms += [outer * v.minimum(unit.before_activation(spot), 0.0), outer]
        if unit.gate is not None:
            terms.append(inner * spot.read(unit.shortcut))
        for plane, term in enumerate(terms):
            sums.add(plane, spot, term)


@traced
def _normalize_backward(
    task: Value, matrix: Matrix, upstream: Memory, unit: _Unit, active: Memory | None, sums: Memory | None,
    gradient: Memory, of_shortcut: Memory | None, *, curve: str,
) -> None:  # fmt: skip
    for spot in matrix.spots(task):
        inner = _through_activation(spot, spot.read(upstream), unit, active, curve)
        if of_shortcut is not None:
            spot.write(of_shortcut, inner if unit.gate is None else inner * spot.of_channels(unit.gate))
        if sums is not None:
            inner -= statistics_term(spot, standardized(spot, unit.x, unit.statistics), sums, matrix.rows)
        spot.write(gradient, inner * gain_of(spot, unit.statistics, unit.weight))


def normalize_forward(
    x: Tensor, statistics: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, gate: Tensor | None,
    slope: Tensor | None, offset: Tensor | None, low: float, high: float, curve: str, mark_active: bool,
    grid: Tensor | None, rule: str, mask: bool, observe: bool,
) -> tuple[Tensor, ...] | None:  # fmt: skip
    unit = _Unit(*map(dense, (x, statistics, weight, bias, shortcut, gate, slope)))
    if not (unit.is_covered and covers_channels(x.shape[1], offset)):
        return None
    if grid is not None and not rules.covers_rule(rule, grid, x.shape[1]):
        return None
    matrix, out = Matrix.of(x), allocate(x.shape, x.dtype)
    active = allocate_bits(matrix) if mark_active else None
    codes = CodeOutputs(None, None, None, None) if grid is None else CodeOutputs.allocate(x, grid, mask, observe, False)
    _normalize(
        matrix.tasks, matrix, unit, dense(offset), float(low), float(high), out, active,
        None if grid is None else Grid.of(grid), codes, curve=curve, rule=rule,
    )  # fmt: skip
    return laid_out_like(out, x), x.new_empty(0) if active is None else active, *codes.results(x)


def normalize_backward(
    upstream: Tensor, x: Tensor, statistics: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None,
    gate: Tensor | None, slope: Tensor | None, active: Tensor | None, curve: str, from_batch: bool, for_shortcut: bool,
) -> tuple[Tensor, Tensor, Tensor] | None:  # fmt: skip
    unit = _Unit(*map(dense, (x, statistics, weight, bias, shortcut, gate, slope)))
    if not (unit.is_covered and covers(upstream)):
        return None
    matrix, upstream = Matrix.of(x), dense(upstream)
    partials = ChannelSums.allocate(matrix.tasks, _planes(unit), matrix.channels)
    _parameter_sums(matrix.tasks, matrix, upstream, unit, active, partials, curve=curve)
    sums, gradient = ChannelSums.merged(partials, matrix.channels), allocate(x.shape, x.dtype)
    of_shortcut = allocate(x.shape, x.dtype) if for_shortcut else None
    _normalize_backward(
        matrix.tasks, matrix, upstream, unit, active, sums if from_batch else None, gradient, of_shortcut, curve=curve
    )
    return laid_out_like(gradient, x), x.new_empty(0) if of_shortcut is None else laid_out_like(of_shortcut, x), sums
