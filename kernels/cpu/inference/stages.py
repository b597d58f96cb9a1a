"""The stages of an epilogue. Each changes a tile of floats or writes it out, rounding as PyTorch's own op does."""

from typing import Any, Literal, NamedTuple

from llvmlite import ir
from numba.core.types import float32, int32, uint8

from fastbin.kernels.cpu import vectors as v
from fastbin.kernels.cpu.inference.tiles import Pixels, Tile
from fastbin.kernels.cpu.tracing import Memory, Value, builder

_ROUNDER = 1.5 * 2**23  # a sum with this keeps the nearest whole number in its low bits


def _operand(tile: Tile, operand: Any) -> Value:
    return tile.load(operand) if isinstance(operand, Pixels) else tile.per_channel(operand)


class Add(NamedTuple):
    """`term` is one number for each channel, or `Pixels`."""

    term: Any

    def apply(self, tile: Tile, x: Value) -> Value:
        return x + _operand(tile, self.term)


class Multiply(NamedTuple):
    """`factor` is one number for each channel, or `Pixels`."""

    factor: Any

    def apply(self, tile: Tile, x: Value) -> Value:
        return x * _operand(tile, self.factor)


class Affine(NamedTuple):
    """BatchNorm."""

    factor: Any
    term: Any

    def apply(self, tile: Tile, x: Value) -> Value:
        return v.fma(x, tile.per_channel(self.factor), tile.per_channel(self.term))


class AddShortcut(NamedTuple):
    source: Any
    """`Pixels`."""
    gate: Any
    """One for each channel, or None."""
    period: Any
    """The source's channels, in whole tiles, if they repeat. Otherwise None."""

    def apply(self, tile: Tile, x: Value) -> Value:
        own = tile if self.period is None else tile._replace(block=tile.block % self.period)
        shortcut = own.load(self.source)
        return x + shortcut if self.gate is None else v.fma(shortcut, tile.per_channel(self.gate), x)


class Clamp(NamedTuple):
    """Either bound may be None."""

    low: Any
    high: Any

    def apply(self, tile: Tile, x: Value) -> Value:
        x = x if self.low is None else v.maximum(x, self.low)
        return x if self.high is None else v.minimum(x, self.high)


class Leak(NamedTuple):
    """PReLU."""

    slope: Any

    def apply(self, tile: Tile, x: Value) -> Value:
        return v.select(x > 0.0, x, x * tile.per_channel(self.slope))


class Curve(NamedTuple):
    name: Literal["hardswish", "hardsigmoid", "silu", "sigmoid"]

    def apply(self, tile: Tile, x: Value) -> Value:
        if self.name in ("silu", "sigmoid"):
            return (x if self.name == "silu" else 1.0) / (1.0 + v.exp(-x))
        ramp = v.minimum(v.maximum(x + 3.0, 0.0), 6.0)
        return (x * ramp if self.name == "hardswish" else ramp) / 6.0


class Rounding(NamedTuple):
    """x times `inverse_scale`, one for all channels or for each, rounded to a whole number from `low` to `high`."""

    inverse_scale: Any
    low: Any
    high: Any

    def _steps(self, tile: Tile, x: Value) -> Value:
        factor = tile.per_channel(self.inverse_scale) if isinstance(self.inverse_scale, Memory) else self.inverse_scale
        return v.minimum(v.maximum(x * factor, self.low), self.high)

    def levels(self, tile: Tile, x: Value) -> Value:
        return v.round_even(self._steps(tile, x))

    def low_bits(self, tile: Tile, x: Value) -> Value:
        return v.reinterpret(self._steps(tile, x) + _ROUNDER, int32)


class Threshold(NamedTuple):
    """`high` where x reaches its channel's threshold, and otherwise `low`."""

    thresholds: Any
    low: Any
    high: Any

    def levels(self, tile: Tile, x: Value) -> Value:
        return v.select(x >= tile.per_channel(self.thresholds), self.high, self.low)

    def low_bits(self, tile: Tile, x: Value) -> Value:
        return v.convert(self.levels(tile, x), int32)


class FakeQuantize(NamedTuple):
    rule: Rounding | Threshold
    scales: Any

    def apply(self, tile: Tile, x: Value) -> Value:
        return v.convert(self.rule.levels(tile, x), float32) * tile.per_channel(self.scales)


class WriteFloats(NamedTuple):
    target: Pixels
    channels: Any
    """None if the target has room for whole tiles."""

    def apply(self, tile: Tile, x: Value) -> Value:
        tile.store(self.target, x, None if self.channels is None else self.channels - tile.channel)
        return x


class WriteBytes(NamedTuple):
    """Each level plus `offset`, as a byte."""

    target: Pixels
    rule: Rounding | Threshold
    offset: Any
    """None for 0."""

    def apply(self, tile: Tile, x: Value) -> Value:
        codes = self.rule.low_bits(tile, x)
        tile.store(self.target, v.convert(codes if self.offset is None else codes + self.offset, uint8))
        return x


class WriteBits(NamedTuple):
    """A set bit where x reaches its channel's threshold. The target is bytes."""

    target: Pixels
    thresholds: Any

    def apply(self, tile: Tile, x: Value) -> Value:
        b, kind, reached = builder(), ir.IntType(tile.lanes), x >= tile.per_channel(self.thresholds)
        for row, place in enumerate(tile.places(self.target, tile.block * (tile.lanes // 8))):
            bits = b.trunc(v.to_bits(v.row(reached, row)).only, kind)
            b.store(bits, b.bitcast(place.pointer, kind.as_pointer()), align=1)
        return x
