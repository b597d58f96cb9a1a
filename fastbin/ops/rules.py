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
_MINUS_ONE = torch.tensor(-1.0, device="cpu")


def checked_rule(rule: str) -> str:
    if rule not in RULES:
        raise unknown_choice("rule", rule, RULES)
    return rule


def is_sign(rule: str) -> bool:
    return rule.startswith("sign")


def has_zero_point(rule: str) -> bool:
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
    positive = compare(torch.ge, x.detach(), 0)
    return torch.add(_MINUS_ONE, positive, alpha=2, out=positive) if host.is_readable(x) else 2 * positive - 1


def _bounded(x: Tensor, low: Any, high: Any) -> Tensor:
    """With tensors for bounds, `clamp` is several times slower on a CPU than two passes."""
    return x.maximum(low).minimum(high) if isinstance(low, Tensor) else x.clamp(low, high)


def through_surrogate(upstream: Tensor, x: Tensor, sharpness: Any, gain: Any, rule: str) -> Tensor:
    """`upstream` times what stands in for the derivative of sign at x."""
    if rule == "sign_identity":
        return upstream
    if rule == "sign_clip":
        return x.abs().le_(1).mul_(upstream)
    if rule == "sign_ede":
        # 1 - tanh(u)^2 = 4 s (1 - s) with s = sigmoid(2 u), which a CPU computes ten times as fast.
        logistic = (x * (2 * sharpness)).sigmoid_()
        return torch.ops.aten.sigmoid_backward(upstream, logistic).mul_(4 * gain * sharpness)
    if rule == "sign_rbnn":
        return x.abs().mul_(-sharpness).add_(math.sqrt(2)).relu_().mul_(gain * sharpness).mul_(upstream)
    if rule in ("sign_poly", "sign_shifted"):
        return x.abs().mul_(-2).add_(2).relu_().mul_(upstream)
    raise unknown_choice("sign rule", rule, filter(is_sign, RULES))


def quantize(x: Tensor, grid: Columns, rule: str, with_passes: bool) -> tuple[Tensor, Tensor | None]:
    """The codes of x, and if asked for 1 where the gradient passes and 0 elsewhere, both as floats."""
    if is_sign(rule):
        x = widened(x) + grid.shift if rule == "sign_shifted" else x
        limit = 1 if rule == "sign_clip" else math.inf
        return sign(x), x.abs().le_(limit) if with_passes else None
    scale, zero, low, high = grid.scale, grid.zero, grid.low, grid.high
    steps, passes = in_steps(widened(x), scale), None
    if rule == "round":
        rounded = steps.round_().add_(zero)
        codes = _bounded(rounded, low, high)
        passes = rounded.eq_(codes) if with_passes else None
    else:
        codes = _bounded(steps, low - zero, high - zero)
        if with_passes and rule in ("round_closed", "round_pact"):
            passes = steps.eq_(codes)
        elif with_passes:
            passes = compare(torch.gt, steps, low - zero).mul_(compare(torch.lt, steps, high - zero))
        codes = codes.round_().add_(zero)
    return host.choose(grid.takes_sign, lambda: sign(x).to(codes.dtype), codes), passes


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
    codes, passes = quantize(x, grid, rule, with_passes=True)
    assert passes is not None
    zero, steps = grid.zero, in_steps(x, grid.scale)
    if rule == "round_lsq":
        slope = codes.sub_(zero).sub_(steps.mul_(passes).nan_to_num_())
    else:
        above = compare(torch.ge, steps, grid.high - zero)
        slope = codes.sub_(zero).mul_(above.add_(compare(torch.lt, steps, grid.low - zero)))
    return upstream * passes, slope.mul_(upstream)
