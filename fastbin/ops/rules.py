"""The quantization rules: how a value becomes a code, and which gradient passes back.

Every rule yields int8 codes with value = scale * (code - zero). Its numbers live in a *grid*, a device
tensor with one row per tensor or per channel, so they can change without a new kernel or graph.
Unsigned codes are stored less 2^(bits-1). A rounding grid whose bounds are -1 and 1 takes the sign.

| Rule | Gradient of x | Also learns |
|---|---|---|
| sign_identity | 1 | |
| sign_clip | 1 where abs(x) <= 1 | |
| sign_poly | max(0, 2 - 2 abs(x)) | |
| sign_shifted | as sign_poly, of x + shift | shift |
| sign_ede | k t (1 - tanh(t x)^2), with sharpness t and gain k | |
| sign_rbnn | max(0, k t (sqrt(2) - t abs(x))) | |
| round | 1 where the rounded code is within the bounds | |
| round_closed | 1 where x is within the bounds | |
| round_open | 1 where x is strictly within the bounds; the zero point is 0 | |
| round_lsq | 1 where x is strictly within the bounds | scale, from every element |
| round_pact | as round_closed | scale, from the clipped elements |
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastbin.errors import unknown_choice
from fastbin.ops import host
from fastbin.ops.backend import widened
from fastbin.ops.bits import compare

SCALE, ZERO, LOW, HIGH, SHARPNESS, GAIN, SHIFT = range(7)
SMALLEST_SCALE = 1e-8
LEARNED_COLUMN = {"sign_shifted": SHIFT, "round_lsq": SCALE, "round_pact": SCALE}
KEEPS_INPUT = ("sign_poly", "sign_shifted", "sign_ede", "sign_rbnn", "round_lsq", "round_pact")
"""Backward needs the input under these rules. Under the others one bit per element is enough."""
RULES = (*KEEPS_INPUT, "sign_identity", "sign_clip", "round", "round_closed", "round_open")


def checked_rule(rule: str) -> str:
    """The rule, or an error if there is none of that name."""
    if rule not in RULES:
        raise unknown_choice("rule", rule, RULES)
    return rule


def is_sign(rule: str) -> bool:
    """Whether the rule's codes are -1 and 1, whatever the grid's bounds."""
    return rule.startswith("sign")


def has_zero_point(rule: str) -> bool:
    """Whether a code other than 0 may stand for the value 0."""
    return not is_sign(rule) and rule != "round_open"


def make_grid(
    scale: Tensor,
    zero: Tensor | float = 0.0,
    low: Tensor | float = -1.0,
    high: Tensor | float = 1.0,
    sharpness: Tensor | float = 1.0,
    gain: Tensor | float = 1.0,
    shift: Tensor | float = 0.0,
) -> Tensor:
    """A grid with a row for each element of `scale`. The defaults are those of a sign."""
    scale = scale.reshape(-1)
    columns = [
        column.to(scale.dtype).expand_as(scale) if isinstance(column, Tensor) else torch.full_like(scale, column)
        for column in (zero, low, high, sharpness, gain, shift)
    ]
    return torch.stack([scale, *columns], dim=1)


class Columns(NamedTuple):
    """A grid's columns: numbers, or tensors that broadcast over [N, C, H, W]."""

    scale: Any
    zero: Any
    low: Any
    high: Any
    sharpness: Any
    gain: Any
    shift: Any

    @property
    def takes_sign(self) -> Any:
        """Whether the bounds are -1 and 1, for which a rounding rule takes the sign and never gives 0."""
        return self.high - self.low == 2


def columns(grid: Tensor) -> Columns:
    """Numbers where there is one row and reading it is free: each op on a tiny tensor costs microseconds."""
    if host.is_readable(grid) and grid.shape[0] == 1 and (row := grid.tolist()[0])[SCALE] != 0:
        return Columns(*row)
    if host.is_readable(grid) and not grid.requires_grad and bool((grid[:, ZERO:] == grid[0, ZERO:]).all()):
        return Columns(grid[:, SCALE, None, None].contiguous(), *grid[0, ZERO:].tolist())  # a scale for each channel
    return Columns(*grid[:, :, None, None].unbind(1))


def in_steps(x: Tensor, scale: Any) -> Tensor:
    """x over the scale. Every backend multiplies by the same rounded reciprocal, and so gets the same codes."""
    return x * (1 / scale)


def sign(x: Tensor) -> Tensor:
    """+1 for x >= 0, so also for 0 and -0, and -1 otherwise."""
    return 2 * compare(torch.ge, x.detach(), 0) - 1


def through_surrogate(upstream: Tensor, x: Tensor, sharpness: Any, gain: Any, rule: str) -> Tensor:
    """`upstream` times what stands in for the derivative of sign at x."""
    if rule == "sign_identity":
        return upstream
    if rule == "sign_clip":
        return upstream * (x.abs() <= 1)
    if rule in ("sign_poly", "sign_shifted"):
        return upstream * (2 - 2 * x.abs()).relu()
    if rule == "sign_ede":
        return upstream * (gain * sharpness) * (1 - (sharpness * x).tanh().square())
    if rule == "sign_rbnn":
        return upstream * (gain * sharpness) * (math.sqrt(2) - sharpness * x.abs()).relu()
    raise unknown_choice("sign rule", rule, filter(is_sign, RULES))


def _passes(steps: Tensor, grid: Columns, rule: str) -> Tensor:
    """Where a rounding rule lets the gradient through, for inputs in steps of the scale."""
    lowest, highest = grid.low - grid.zero, grid.high - grid.zero
    if rule in ("round_open", "round_lsq"):
        return (steps > lowest) & (steps < highest)
    tested = steps.round() if rule == "round" else steps
    return (tested >= lowest) & (tested <= highest)


def quantize(x: Tensor, grid: Columns, rule: str, with_passes: bool) -> tuple[Tensor, Tensor | None]:
    """The codes of x as floats, and if asked for a mask of where the gradient passes. Both have its shape."""
    if is_sign(rule):
        x = widened(x) + grid.shift if rule == "sign_shifted" else x
        return sign(x), x.abs() <= (1 if rule == "sign_clip" else math.inf) if with_passes else None
    steps = in_steps(widened(x), grid.scale)
    codes = (steps.round() + grid.zero).clamp(grid.low, grid.high)
    codes = host.choose(grid.takes_sign, lambda: sign(x).to(steps.dtype), codes)
    return codes, _passes(steps, grid, rule) if with_passes else None


def dequantize_(codes: Tensor, grid: Columns) -> Tensor:
    """Turn codes, held as floats, into their values."""
    if isinstance(grid.zero, Tensor) or grid.zero != 0:
        codes = codes.sub_(grid.zero)
    return codes.mul_(grid.scale) if isinstance(grid.scale, Tensor) or grid.scale != 1 else codes


def values_of(x: Tensor, grid: Tensor, rule: str) -> Tensor:
    """x, [N, C, H, W], quantized and dequantized with no gradient."""
    return dequantize_(quantize(x.detach(), columns(grid), rule, with_passes=False)[0], columns(grid))


def gradients_from_input(upstream: Tensor, x: Tensor, grid: Columns, rule: str) -> tuple[Tensor, Tensor]:
    """The gradient of x, and each element's share of the gradient of a learned scale or shift."""
    if is_sign(rule):
        x = x + grid.shift if rule == "sign_shifted" else x
        gradient = through_surrogate(upstream, x, grid.sharpness, grid.gain, rule)
        return gradient, gradient
    codes, _ = quantize(x, grid, rule, with_passes=False)
    levels, steps = codes - grid.zero, in_steps(x, grid.scale)
    passes = _passes(steps, grid, rule)
    if rule == "round_lsq":
        slope = levels - steps.where(passes, 0)
    else:
        slope = levels * ((steps >= grid.high - grid.zero) | (steps < grid.low - grid.zero))
    return upstream * passes, upstream * slope
