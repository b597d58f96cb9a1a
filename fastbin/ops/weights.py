"""Quantization of a matrix of filters, each row with its own scale."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fastbin.errors import FastbinError
from fastbin.ops import rules
from fastbin.ops.backend import dual_op, refuse_second_derivative, uses_kernels, widened
from fastbin.ops.bits import compare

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
    """value = scale * (codes - zero), with a scale per filter. Only `value` carries a gradient."""

    value: Tensor
    codes: Tensor
    scale: Tensor
    zero: Tensor | None = None
    """One number for the layer, which may be a half-integer. None stands for 0."""


def _balance(w: Tensor, normalize: str, scaling: str) -> tuple[Tensor, Tensor | float, Tensor]:
    """The weights whose sign is taken, the deviation they were divided by, and the scale."""
    deviation: Tensor | float = 1.0
    if normalize != "none":
        w = w - w.mean(1, keepdim=True)
    if normalize == "standardize":
        spread = torch.linalg.vector_norm(w, dim=1, keepdim=True) / max(w.shape[1] - 1, 1) ** 0.5
        deviation = torch.where(spread > _FLAT, spread, 1)
        w = w.div_(deviation)
    magnitude = w.abs().mean(1, keepdim=True)
    if scaling == "mean":
        return w, deviation, magnitude
    scale = torch.where(magnitude > _FLAT, magnitude, 1).log2().round().exp2() if scaling == "power_of_two" else 1
    return w, deviation, scale + 0 * magnitude  # a NaN weight makes every kind of scale NaN


def _round_symmetric(w: Tensor, bits: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Codes, scale, the weights in steps, their magnitudes, and the largest of those."""
    half, size = 2.0 ** (bits.to(w.dtype) - 1), w.abs()
    largest = size.amax(1, keepdim=True).maximum(rules.SMALLEST_SCALE * (half - 0.5))
    # The largest weight is a rounding tie. In this order it is exactly one on every backend.
    steps = (w / largest).mul_(half - 0.5)
    codes, scale = steps.minimum(half - 1).round_(), largest / (half - 0.5)
    if not rules.is_readable(half) or [1] in half.tolist():
        codes = torch.where(half == 1, rules.sign(w), codes)
        scale = torch.where(half == 1, size.mean(1, keepdim=True), scale)
    return codes, scale, steps, size, largest


@dual_op("weights")
def quantize_filters(
    weight: Tensor, settings: Tensor, rule: str, normalize: str, scaling: str, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    if rule == "round":
        codes, scale, *_ = _round_symmetric(widened(weight), settings)
    else:
        balanced, _, scale = _balance(widened(weight), normalize, scaling)
        codes = rules.sign(balanced)
    return (codes * scale).to(dtype), codes.to(torch.int8), scale.flatten()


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
    w, upstream = widened(weight), widened(upstream)
    if rule == "round":
        codes, scale, steps, size, largest = _round_symmetric(w, settings)
        # Only the largest positive weight rounds out of range, and a sign has no range to leave.
        limit = torch.where(settings > 1, 2.0 ** (settings - 1) - 0.5, 1).to(w.dtype)
        gradient = compare(torch.lt, steps, limit).mul_(upstream)
        if scale_gradient:
            extreme = compare(torch.eq, size, largest)
            total = codes.mul_(upstream).addcmul_(gradient, steps, value=-1).sum(1, keepdim=True)
            share = total * (scale / largest) / largest / extreme.sum(1, keepdim=True).clamp(min=1)
            gradient.addcmul_(extreme.mul_(w), share * (settings > 1))
        return gradient.to(weight.dtype)
    balanced, deviation, scale = _balance(w, normalize, scaling)
    gradient = rules.through_surrogate(upstream, balanced, settings[:, :1], settings[:, 1:], rule)
    if normalize == "standardize":
        along = (gradient * balanced).sum(1, keepdim=True) / max(w.shape[1] - 1, 1)
        gradient = gradient.addcmul(balanced, along, value=-1).div_(deviation)
    if normalize != "none":
        gradient = gradient - gradient.mean(1, keepdim=True)
    return (gradient * scale if scale_gradient else gradient).to(weight.dtype)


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
    if (length := filters.shape[1:].numel()) > LONGEST_FILTER:
        raise FastbinError(f"A filter of {length} weights is past the limit of {LONGEST_FILTER}.")


def quantize_weight(filters: Tensor, settings: Tensor, how: FilterRule, dtype: torch.dtype) -> QuantizedWeight:
    """Quantize the rows of `filters`. `settings` has one row for all of them, or one for each."""
    check_filter_length(filters)
    return QuantizedWeight(*_QuantizeFilters.apply(filters, settings, how, dtype))
