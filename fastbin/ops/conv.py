"""Quantized convolution: exact integer accumulators forward, float products backward.

A matmul is the 1x1 case over [rows, features, 1, 1].
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastbin.ops import rules
from fastbin.ops.accumulate import scaled_accumulators
from fastbin.ops.backend import dual_op, product_kernels, refuse_second_derivative
from fastbin.ops.geometry import Geometry, in_layout, is_channels_last
from fastbin.ops.quantize import Encoded, encode_backward, grid_gradient
from fastbin.ops.rules import KEEPS_INPUT, LEARNED_COLUMN, SCALE
from fastbin.ops.weights import QuantizedWeight, check_filter_length


@dual_op("conv", measured=True)
def convolve_codes(
    codes: Tensor, scale: Tensor, grid: Tensor | None, weight_codes: Tensor, weight_scale: Tensor,
    weight_zero: Tensor | None, bias: Tensor | None, geometry: list[int], size: list[int], dtype: torch.dtype,
    channels_last: bool, with_moments: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The convolution of two sets of codes, of height and width `size`, and parts of its batch statistics.

    `grid` gives the input's zero point. Without it that is 0, and the codes are -1, 0 or 1. The parts are
    for `batch_statistics`, whose reference does without them.
    """
    out = scaled_accumulators(codes, grid, weight_codes, weight_zero, scale * weight_scale, Geometry(*geometry))
    if bias is not None:
        out += bias[:, None, None]
    return in_layout(out, dtype, channels_last), scale.new_empty(0)


@dual_op("conv_backward", measured=True)
def input_gradient(
    upstream: Tensor, weight: Tensor, kept: Tensor, grid: Tensor, rule: str, addend: Tensor | None,
    geometry: list[int], shape: list[int], dtype: torch.dtype, channels_last: bool, learns: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`encode_backward` of the gradient of the quantized input, plus `addend`."""
    gradient = Geometry(*geometry).input_gradient(upstream, weight, shape)
    gradient, learned = encode_backward(False, gradient, kept, grid, rule, learns)
    gradient = in_layout(gradient, dtype, channels_last)
    return gradient if addend is None else in_layout(gradient + addend, dtype, channels_last), learned


@dual_op("conv_backward", measured=True)
def weight_gradient(
    upstream: Tensor, source: Tensor, grid: Tensor, rule: str, geometry: list[int], shape: list[int]
) -> Tensor:
    """The gradient of the quantized weights. `source` is the input's codes, or the input to make them from."""
    columns = rules.columns(grid)
    codes = rules.quantize(source, columns, rule, False)[0] if source.is_floating_point() else source
    if rules.is_sign(rule):
        gradient = Geometry(*geometry).weight_gradient(upstream, codes.to(upstream.dtype), shape) * grid[0, SCALE]
    else:
        values = (codes.to(grid.dtype) - columns.zero) * columns.scale
        gradient = Geometry(*geometry).weight_gradient(upstream, values.to(upstream.dtype), shape)
    return in_layout(gradient, upstream.dtype, channels_last=True)


class Convolved(NamedTuple):
    """What `quantized_conv2d` returns. `output` is `[N, outputs, height, width]`."""

    output: Tensor
    moments: Tensor | None
    """Parts of the output's batch statistics."""
    input: Tensor
    """The input again. Use it for a shortcut, and backward adds that gradient without a pass of its own."""


class _Options(NamedTuple):
    geometry: Geometry
    channels_last: bool
    with_moments: bool
    with_input: bool


class _QuantizedConv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, grid: Tensor, value: Tensor, bias: Tensor | None,
        encoded: Encoded, weight: QuantizedWeight, options: _Options,
    ) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
        rule, geometry = encoded.encoding.rule, options.geometry
        ctx.kernels, ctx.rule, ctx.geometry = product_kernels(x), rule, list(geometry)
        ctx.input = list(x.shape), x.dtype, is_channels_last(x)
        out, moments = convolve_codes(
            ctx.kernels, encoded.codes, encoded.scale, grid if rules.has_zero_point(rule) else None,
            weight.codes, weight.scale, weight.zero, bias, ctx.geometry, geometry.output_size(x.shape, value.shape),
            value.dtype, options.channels_last, options.with_moments,
        )  # fmt: skip
        source, kept = (x, x) if rule in KEEPS_INPUT else (encoded.codes, encoded.passes)
        ctx.save_for_backward(source, kept, grid, value)
        ctx.mark_non_differentiable(moments)
        ctx.set_materialize_grads(False)
        return out, moments, x.view_as(x) if options.with_input else None

    @staticmethod
    def backward(  # type: ignore[override]
        ctx: Any, upstream: Tensor | None, _: Tensor | None, addend: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        if upstream is None:
            return addend, None, None, None, None, None, None
        source, kept, grid, value = ctx.saved_tensors
        for_input, for_grid, for_weight, for_bias = ctx.needs_input_grad[:4]
        learns = for_grid and ctx.rule in LEARNED_COLUMN
        if ctx.kernels:  # they read it once for each tap, and only this layout loads in whole vectors
            upstream = upstream.contiguous(memory_format=torch.channels_last)
        of_input = of_grid = of_weight = of_bias = None
        if for_input or learns:
            shape, dtype, channels_last = ctx.input
            of_input, learned = input_gradient(
                ctx.kernels, upstream, value, kept, grid, ctx.rule, addend, ctx.geometry,
                shape, dtype, channels_last, learns,
            )  # fmt: skip
            of_grid = grid_gradient(learned, grid, ctx.rule) if learns else None
        if for_weight:
            of_weight = weight_gradient(ctx.kernels, upstream, source, grid, ctx.rule, ctx.geometry, list(value.shape))
        if for_bias:
            of_bias = upstream.sum((0, 2, 3), dtype=grid.dtype)
        return of_input, of_grid, of_weight, of_bias, None, None, None


def quantized_conv2d(
    x: Tensor,
    encoded: Encoded,
    weight: QuantizedWeight,
    bias: Tensor | None,
    geometry: Geometry,
    *,
    channels_last: bool = False,
    with_moments: bool = False,
    with_input: bool = False,
) -> Convolved:
    """Convolve `encoded`, the codes of x, with the weight's codes. Gradients go to x and to `weight.value`.

    Padding stands for the value 0. The output has the dtype of `weight.value`, and is channels-last if
    x is or if that is asked for.
    """
    check_filter_length(weight.codes)
    with_input = with_input and x.requires_grad and torch.is_grad_enabled()
    options = _Options(geometry, channels_last or is_channels_last(x), with_moments, with_input)
    out, moments, same = _QuantizedConv.apply(x, encoded.encoding.grid, weight.value, bias, encoded, weight, options)
    return Convolved(out, moments if with_moments else None, same if with_input else x)
