"""The built-in quantization rules, as register arithmetic. `fastbin.ops.rules` describes them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastbin.kernels.cpu import vectors as v
from fastbin.kernels.cpu.tracing import Memory, Value
from fastbin.kernels.cpu.training.layout import WIDTH, Spot

SIGNS = ("sign_identity", "sign_clip", "sign_poly", "sign_shifted", "sign_ede", "sign_rbnn")
RULES = (*SIGNS, "round", "round_closed", "round_open", "round_lsq", "round_pact")


def covers_rule(rule: str, grid: Tensor, channels: int) -> bool:
    """Whether the rule is built in, and its grid fits a tensor of this many channels."""
    fits = grid.shape[0] in (1, channels) and grid.shape[1] == len(Settings._fields)
    return rule in RULES and fits and grid.dtype == torch.float32 and grid.is_cpu


class Settings(NamedTuple):
    """A grid's columns."""

    scale: Any
    zero: Any
    low: Any
    high: Any
    sharpness: Any
    gain: Any
    shift: Any


class Grid(NamedTuple):
    """A grid as a kernel's argument: its one row, or else its transpose."""

    shared: Any
    by_channel: Any

    @classmethod
    def of(cls, grid: Tensor) -> "Grid":
        return cls(grid.contiguous(), None) if grid.shape[0] == 1 else cls(None, grid.T.contiguous())


class GridReader:
    """Make it ahead of the loops, so that a shared row is read once. What goes unused is compiled away."""

    def __init__(self, grid: Grid) -> None:
        self._columns: Memory | None = grid.by_channel
        if grid.shared is not None:
            self._shared = Settings(*(v.splat(v.read(grid.shared, n), WIDTH) for n in range(len(Settings._fields))))

    def at(self, spot: Spot) -> Settings:
        if self._columns is None:
            return self._shared
        return Settings(*(spot.of_channels(self._columns, n) for n in range(len(Settings._fields))))


def sign(x: Value) -> Value:
    return v.select(x >= 0.0, 1.0, -1.0)


def through_surrogate(upstream: Value, x: Value, sharpness: Any, gain: Any, rule: str) -> Value:
    magnitude = v.absolute(x)
    if rule == "sign_identity":
        return upstream
    if rule == "sign_clip":
        return v.select(magnitude <= 1.0, upstream, 0.0)
    if rule == "sign_ede":
        decay = v.exp(magnitude * (-2.0 * sharpness))
        decay = v.select(decay < 1e-30, 0.0, decay)  # a subnormal product would stall some CPUs
        return upstream * (decay * (4.0 * gain * sharpness) / ((1.0 + decay) * (1.0 + decay)))
    if rule == "sign_rbnn":
        return upstream * v.maximum(gain * sharpness * (math.sqrt(2) - sharpness * magnitude), 0.0)
    assert rule in ("sign_poly", "sign_shifted")
    return upstream * v.maximum(2.0 - 2.0 * magnitude, 0.0)


class Quantized(NamedTuple):
    levels: Value
    """The codes less the zero point, as floats."""
    passes: Value
    steps: Value
    """x over the scale, or under a sign plus the shift."""


def quantize(x: Value, grid: Settings, rule: str) -> Quantized:
    if rule in SIGNS:
        steps = x + grid.shift if rule == "sign_shifted" else x
        return Quantized(sign(steps), v.absolute(steps) <= (1.0 if rule == "sign_clip" else math.inf), steps)
    steps, lowest, highest = x * (1.0 / grid.scale), grid.low - grid.zero, grid.high - grid.zero
    # In this order of operands a NaN becomes the lowest level, so that it converts to a code.
    clamped = v.minimum(highest, v.maximum(lowest, steps))
    levels = v.round_even(clamped)
    if rule == "round":
        passes = levels == v.round_even(steps)
    elif rule in ("round_closed", "round_pact"):
        passes = clamped == steps
    else:
        passes = (steps > lowest) & (steps < highest)
    takes_sign = grid.high - grid.low == 2.0  # the bounds are -1 and 1
    return Quantized(v.select(takes_sign, sign(x), levels), passes, steps)


def gradients_from_input(upstream: Value, x: Value, grid: Settings, rule: str) -> tuple[Value, Value]:
    """The gradient of x, and each element's share of the gradient of a learned scale or shift."""
    levels, passes, steps = quantize(x, grid, rule)
    if rule in SIGNS:
        gradient = through_surrogate(upstream, steps, grid.sharpness, grid.gain, rule)
        return gradient, gradient
    if rule == "round_lsq":
        slope = levels - v.select(passes, steps, 0.0)
    else:
        slope = v.select((steps >= grid.high - grid.zero) | (steps < grid.low - grid.zero), levels, 0.0)
    return v.select(passes, upstream, 0.0), upstream * slope
