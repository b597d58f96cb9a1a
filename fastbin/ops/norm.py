"""The second half of the fused unit: BatchNorm, shortcut, activation and the next layer's codes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastbin.errors import FastbinError
from fastbin.ops.backend import AUTO, dual_op, refuse_second_derivative, uses_kernels, widened
from fastbin.ops.bits import apply_mask, compare, pack_mask
from fastbin.ops.geometry import Geometry
from fastbin.ops.pool import pool_extremes, unpool
from fastbin.ops.quantize import Encoded, Encoding, encode
from fastbin.ops.rules import KEEPS_INPUT

_EXACT_BOUNDS = (-1.0, 0.0, 1.0, 6.0, math.inf)  # in every dtype, so that a clamped value equals its bound


class Activation(NamedTuple):
    """A clamp to [low, high]; with `slope`, a PReLU to which `offset` is added; or the `curve` silu or hardswish."""

    low: float = -math.inf
    high: float = math.inf
    slope: Tensor | None = None
    offset: Tensor | None = None
    curve: str = ""


class Stem(NamedTuple):
    """The float convolution that made x. Backward runs it again rather than keep its large output."""

    images: Tensor
    weight: Tensor
    geometry: Geometry


@dual_op("moments", mutates=("running_mean", "running_var", "batches"))
def batch_statistics(
    x: Tensor, moments: Tensor | None, running_mean: Tensor | None, running_var: Tensor | None, batches: Tensor | None,
    momentum: float, eps: float,
) -> Tensor:  # fmt: skip
    """Each channel's mean and inverse deviation. Moves the running statistics, if given, as BatchNorm does."""
    if x.is_cpu and not torch.compiler.is_compiling():
        # Many times faster there than var_mean. Float32 buffers make it answer in float32.
        spare = widened(x.new_zeros(x.shape[1]))
        mean, variance = torch.batch_norm_update_stats(x, spare, spare.clone(), 0.0)
    else:
        variance, mean = torch.var_mean(widened(x), (0, 2, 3), correction=0)
    if running_mean is not None and running_var is not None and batches is not None:
        count = x.numel() // x.shape[1]
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.lerp_((variance * (count / (count - 1))).to(running_var.dtype), momentum)
        batches += 1
    return torch.stack([mean, (variance + eps).rsqrt()])


def _before_activation(
    x: Tensor, statistics: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, gate: Tensor | None
) -> Tensor:
    mean, inverse_deviation = statistics
    factor = weight * inverse_deviation
    total = torch.batch_norm(x, factor, bias.to(mean.dtype), mean, torch.ones_like(mean), False, 0.0, 0.0, False)
    if shortcut is None:
        return total
    return total.add_(shortcut) if gate is None else total.addcmul_(shortcut, gate[:, None, None])


@dual_op("norm")
def normalize_forward(
    x: Tensor, statistics: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, gate: Tensor | None,
    slope: Tensor | None, offset: Tensor | None, low: float, high: float, curve: str, mark_active: bool,
    grid: Tensor | None, rule: str, mask: bool, observe: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The output, bits for where the activation has slope 1, and with a grid what `encode` gives."""
    out = _before_activation(x, statistics, weight, bias, shortcut, gate)
    active = x.new_empty(0)
    if slope is not None and offset is not None:
        active = pack_mask(compare(torch.gt, out, 0)) if mark_active else active
        out = F.prelu(out, slope.to(out.dtype)).add_(offset[:, None, None])
    elif curve:
        out = getattr(F, curve)(out, inplace=True)
    elif low > -math.inf or high < math.inf:
        if mark_active:
            above = compare(torch.gt, out, low)
            active = pack_mask(above if high == math.inf else above.mul_(compare(torch.lt, out, high)))
        out = out.clamp_(low, high)
    if grid is None:
        return out, active, x.new_empty(0), x.new_empty(0), x.new_empty(0), x.new_empty(0)
    return out, active, *encode(False, out, grid, rule, mask, observe, False)


@dual_op("norm")
def normalize_backward(
    upstream: Tensor, x: Tensor, statistics: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None,
    gate: Tensor | None, slope: Tensor | None, active: Tensor | None, curve: str, from_batch: bool, for_shortcut: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Gradients of x, of the shortcut, and in rows of bias, weight, then slope and offset, then gate."""
    mean, inverse_deviation = statistics
    inner = upstream if active is None else apply_mask(upstream, active)
    products = []
    if curve:
        total = _before_activation(x, statistics, weight, bias, shortcut, gate)
        inner = getattr(torch.ops.aten, f"{curve}_backward")(upstream, total)
    if slope is not None:
        inner = inner.addcmul_(upstream - inner, slope[:, None, None])
        total = _before_activation(x, statistics, weight, bias, shortcut, gate)
        products = [total.clamp_(max=0).mul_(upstream), upstream]
    if gate is not None and shortcut is not None:
        products.append(inner * shortcut)
    gradient, weight_sum, bias_sum = torch.ops.aten.native_batch_norm_backward(
        inner,
        x,
        weight.to(mean.dtype),
        mean,
        inverse_deviation**-2,
        mean,
        inverse_deviation,
        from_batch,
        0.0,
        [True] * 3,
    )
    sums = torch.stack([bias_sum, weight_sum, *(terms.sum((0, 2, 3), dtype=mean.dtype) for terms in products)])
    if not for_shortcut:
        return gradient, x.new_empty(0), sums
    return gradient, inner if gate is None else (inner * gate[:, None, None]).to(x.dtype), sums


class _ParameterSums(NamedTuple):
    """The rows of `normalize_backward`'s sums."""

    bias: Tensor
    weight: Tensor
    slope: Tensor | None
    offset: Tensor | None
    gate: Tensor | None

    @classmethod
    def of(cls, sums: Tensor, has_slope: bool, has_gate: bool) -> "_ParameterSums":
        bias, weight, *others = sums.unbind()
        gate = others.pop() if has_gate else None
        slope, offset = others if has_slope else (None, None)
        return cls(bias, weight, slope, offset, gate)


class _Options(NamedTuple):
    low: float
    high: float
    curve: str
    from_batch: bool
    mark_active: bool
    mask: bool


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, gate: Tensor | None,
        slope: Tensor | None, offset: Tensor | None, statistics: Tensor,
        options: _Options, encoding: Encoding | None, stem: Stem | None,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        ctx.kernels, ctx.from_batch, ctx.curve = uses_kernels(x), options.from_batch, options.curve
        ctx.has_shortcut, ctx.stem_geometry = shortcut is not None, stem and stem.geometry
        for_stem: tuple[Tensor, ...] = ()
        if stem is not None:
            dense, (x, winners) = x, pool_extremes(ctx.kernels, x, weight)
            # A CPU has memory to spare, and no time to run the convolution again.
            for_stem = (winners, dense) if ctx.kernels == AUTO and x.is_cpu else (winners, stem.images, stem.weight)
        grid, rule, observe = (None, "", False) if encoding is None else encoding
        # If the next layer keeps the output anyway, the reference reads the clamp off it: packing bits is slow.
        exact = options.low in _EXACT_BOUNDS and options.high in _EXACT_BOUNDS
        reads_output = options.mark_active and exact and slope is None and rule in KEEPS_INPUT and not ctx.kernels
        ctx.bounds = (options.low, options.high) if reads_output else None
        out, active, *encoded = normalize_forward(
            ctx.kernels, x, statistics, weight, bias, shortcut, gate, slope, offset, options.low, options.high,
            options.curve, options.mark_active and not reads_output, grid, rule, options.mask, observe,
        )  # fmt: skip
        kept_shortcut = shortcut if gate is not None or slope is not None or options.curve else None
        kept_active = out if reads_output else active if options.mark_active else None
        ctx.save_for_backward(x, statistics, weight, bias, kept_shortcut, gate, slope, kept_active, *for_stem)
        ctx.mark_non_differentiable(*encoded)
        ctx.set_materialize_grads(False)
        return out, *encoded

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        refuse_second_derivative()
        if upstream is None:
            return (None,) * 11
        x, statistics, weight, bias, shortcut, gate, slope, active, *for_stem = ctx.saved_tensors
        if ctx.bounds is not None:
            upstream, active = torch.ops.aten.hardtanh_backward(upstream, active, *ctx.bounds), None
        unchanged, is_stem = active is None and gate is None and not ctx.curve, len(for_stem) > 0
        gradient, of_shortcut, sums = normalize_backward(
            ctx.kernels, upstream, x, statistics, weight, bias, shortcut, gate, slope, active, ctx.curve,
            ctx.from_batch and not is_stem, ctx.has_shortcut and not unchanged,
        )  # fmt: skip
        if is_stem:
            winners, *kept = for_stem
            dense = kept[0] if len(kept) == 1 else ctx.stem_geometry.convolve(*kept)
            gradient = unpool(
                ctx.kernels, gradient, winners, dense, statistics, weight, sums if ctx.from_batch else None
            )
        of = _ParameterSums.of(sums, has_slope=slope is not None, has_gate=gate is not None)
        return (
            gradient,
            of.weight,
            of.bias,
            (upstream if unchanged else of_shortcut) if ctx.has_shortcut else None,
            of.gate,
            of.slope,
            of.offset,
            None, None, None, None,
        )  # fmt: skip


def check_unit(shape: Sequence[int], channels: int, shortcut: Tensor | None) -> None:
    """The kernels take a convolution's output of this shape, its BatchNorm and its shortcut to fit together."""
    if channels != shape[1]:
        raise FastbinError(f"A BatchNorm of {channels} channels cannot take the input {tuple(shape)}.")
    if shortcut is not None and tuple(shortcut.shape) != tuple(shape):
        raise FastbinError(f"The shortcut {tuple(shortcut.shape)} does not fit its branch {tuple(shape)}.")


def normalize(
    x: Tensor,
    statistics: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    from_batch: bool,
    activation: Activation,
    shortcut: Tensor | None = None,
    gate: Tensor | None = None,
    encoding: Encoding | None = None,
    stem: Stem | None = None,
) -> tuple[Tensor, Encoded | None]:
    """activation(BatchNorm(x) + gate * shortcut), and its codes if an encoding is given.

    `statistics` holds the mean and the inverse deviation, and `from_batch` says that they are those of x.
    With `stem`, the result is max-pooled.
    """
    low, high, slope, offset, curve = activation
    mark_active = torch.is_grad_enabled() and (slope is not None or low > -math.inf or high < math.inf)
    options = _Options(low, high, curve, from_batch, mark_active, encoding is not None and encoding.needs_mask)
    out, *encoded = _Normalize.apply(
        x, weight, bias, shortcut, gate, slope, offset, statistics, options, encoding, stem
    )
    return out, None if encoding is None else Encoded(encoding, *encoded)
