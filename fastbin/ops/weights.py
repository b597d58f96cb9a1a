"""Quantization of a matrix of filters, each row with its own scale."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fastbin.errors import FastbinError
from fastbin.ops import host, rules
from fastbin.ops.backend import dual_op, refuse_second_derivative, uses_kernels, widened

LONGEST_FILTER = (2**31 - 1) // (255 * 128)
"""With more weights than this in a filter, an int32 accumulator could overflow."""
_FLAT = 1e-7  # a filter that varies less than this is constant, and is not rescaled


class FilterRule(NamedTuple):
    """How each filter is quantized.

    `rule` is a sign rule, whose settings are (sharpness, gain), or "round": symmetric min-max, whose one
    setting is the bit width. With `scale_gradient`, a sign's gradient is multiplied by the scale, and
    min-max passes a gradient through its scale to the largest weight.
    """

    rule: str
    normalize: Literal["none", "center", "standardize"] = "none"
    scaling: Literal["one", "mean", "power_of_two"] = "one"
    scale_gradient: bool = False


class QuantizedWeight(NamedTuple):
    """value = scale * (codes - zero) + offset, with a scale per filter. Only `value` carries a gradient."""

    value: Tensor
    codes: Tensor
    scale: Tensor
    zero: Tensor | None = None
    """One number for the layer, which may be a half-integer. None stands for 0."""
    offset: Tensor | None = None
    """[outputs]. The integer product leaves it out, and its layer adds it."""


def dequantized(codes: Tensor, scale: Tensor, zero: Tensor | None, offset: Tensor | None) -> Tensor:
    """The value of a `QuantizedWeight`'s other fields, [outputs, inputs, height, width]."""
    value = (codes if zero is None else codes - zero) * scale.view(-1, 1, 1, 1)
    return value if offset is None else value + offset.view(-1, 1, 1, 1)


def balance(w: Tensor, normalize: str) -> tuple[Tensor, Tensor | float]:
    """The weights whose sign is taken, and the deviation they were divided by."""
    deviation: Tensor | float = 1.0
    if normalize != "none":
        w = w - w.mean(1, keepdim=True)
    if normalize == "standardize":
        spread = torch.linalg.vector_norm(w, dim=1, keepdim=True) / max(w.shape[1] - 1, 1) ** 0.5
        deviation = torch.where(spread > _FLAT, spread, 1)
        w = w / deviation
    return w, deviation


def sign_scale(balanced: Tensor, scaling: str) -> Tensor:
    """Each filter's scale, [filters, 1]. A NaN weight makes every kind of scale NaN."""
    magnitude = balanced.abs().mean(1, keepdim=True)
    if scaling == "one":
        return 0 * magnitude + 1
    return magnitude if scaling == "mean" else magnitude.masked_fill(magnitude <= _FLAT, 1).log2().round().exp2()


def _largest(w: Tensor, top: Any) -> Tensor:
    """Each filter's largest magnitude, which is to lie `top` steps from 0."""
    return w.abs().amax(1, keepdim=True).clamp(min=rules.SMALLEST_SCALE * top)


def _round_symmetric(w: Tensor, bits: Any) -> tuple[Tensor, Tensor]:
    """The codes as floats, and the scales as [filters, 1]."""
    top = 2.0 ** (bits - 1) - 0.5
    largest = _largest(w, top)
    # The largest weight is a rounding tie. In this order it is exactly one on every backend.
    codes = (w / largest * top).clamp(max=top - 0.5).round()
    codes = host.choose(bits == 1, lambda: rules.sign(w), codes)
    return codes, host.choose(bits == 1, lambda: w.abs().mean(1, keepdim=True), largest / top)


def _round_symmetric_backward(upstream: Tensor, w: Tensor, bits: Any, scale_gradient: bool) -> Tensor:
    top = 2.0 ** (bits - 1) - 0.5
    shares = w / _largest(w, top)
    passes = shares != 1  # only the largest positive weight rounds out of range
    gradient = upstream * passes
    if scale_gradient:
        steps = shares * top
        slopes = torch.where(passes, steps.round() - steps, top - 0.5)  # of each value by the scale
        largest = shares.sign() * (shares.abs() == 1)  # these weights set the scale, and share its gradient
        ties = largest.abs().sum(1, keepdim=True).clamp(min=1)
        gradient = gradient + largest * (slopes * upstream).sum(1, keepdim=True) / (ties * top)
    return host.choose(bits == 1, lambda: upstream, gradient)


@dual_op("weights")
def quantize_filters(
    weight: Tensor, settings: Tensor, rule: str, normalize: str, scaling: str, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """For [filters, length] weights: their values in `dtype`, their int8 codes, and a scale per filter."""
    w = widened(weight)
    if rule == "round":
        (bits,) = host.settings_of(settings, w.dtype)
        levels, scale = _round_symmetric(w, bits)
    else:
        balanced, _ = balance(w, normalize)
        levels, scale = rules.sign(balanced), sign_scale(balanced, scaling)
    codes = levels.to(torch.int8)
    return (levels * scale).to(dtype), codes, scale.flatten()


@dual_op("weights")
def quantize_filters_backward(
    upstream: Tensor,
    weight: Tensor,
    settings: Tensor,
    rule: str,
    normalize: str,
    scaling: str,
    scale_gradient: bool,
) -> Tensor:
    """The gradient of the weights from that of their values. Both are [filters, length]."""
    w, upstream = widened(weight), widened(upstream)
    if rule == "round":
        (bits,) = host.settings_of(settings, w.dtype)
        return _round_symmetric_backward(upstream, w, bits, scale_gradient).to(weight.dtype)
    balanced, deviation = balance(w, normalize)
    sharpness, gain = host.settings_of(settings, w.dtype)
    gradient = rules.through_surrogate(upstream, balanced, sharpness, gain, rule)
    if normalize == "standardize":
        along = (gradient * balanced).sum(1, keepdim=True)
        gradient = (gradient - balanced * along / max(w.shape[1] - 1, 1)) / deviation
    if normalize != "none":
        gradient = gradient - gradient.mean(1, keepdim=True)
    return (gradient * sign_scale(balanced, scaling) if scale_gradient else gradient).to(weight.dtype)


class _QuantizeFilters(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, settings: Tensor, how: FilterRule, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.kernels, ctx.how = uses_kernels(weight), how
        value, codes, scale = quantize_filters(
            ctx.kernels, weight, settings, how.rule, how.normalize, how.scaling, dtype
        )
        ctx.save_for_backward(weight, settings)
        ctx.mark_non_differentiable(codes, scale)
        ctx.set_materialize_grads(False)
        return value, codes, scale

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        refuse_second_derivative()
        if upstream is None:
            return (None,) * 4
        weight, settings = ctx.saved_tensors
        return quantize_filters_backward(ctx.kernels, upstream, weight, settings, *ctx.how), None, None, None


def check_filter_length(filters: Tensor) -> None:
    """Refuse filters, [outputs, ...], whose integer sums could overflow."""
    if (length := filters.shape[1:].numel()) > LONGEST_FILTER:
        raise FastbinError(f"A filter of {length} weights is past the limit of {LONGEST_FILTER}.")


def quantize_weight(filters: Tensor, settings: Tensor, how: FilterRule, dtype: torch.dtype) -> QuantizedWeight:
    """Quantize the rows of `filters`. `settings` has one row for all of them, or one for each."""
    check_filter_length(filters)
    rules.checked_rule(how.rule)
    return QuantizedWeight(*_QuantizeFilters.apply(filters, settings, how, dtype))
