"""A whole unit at inference: convolution, BatchNorm, shortcut, activation and the next layer's codes."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastbin.ops.backend import dual_op, uses_kernels
from fastbin.ops.conv import convolve_codes
from fastbin.ops.epilogue import Epilogue
from fastbin.ops.geometry import Geometry
from fastbin.ops.norm import Activation, check_unit, normalize_forward
from fastbin.ops.quantize import Encoded
from fastbin.ops.rules import ZERO

_PADDING_CODES = 128


class Filters(NamedTuple):
    """A layer's constants. A weight is scale * (code - zero)."""

    codes: Tensor
    """int8, [outputs, inputs, height, width]."""
    scale: Tensor
    zero: Tensor | None
    bias: Tensor | None
    padding: Tensor | None
    corrections: Tensor | None
    """With `padding`, the `zero_point_terms` of an input that has a zero point."""


class OutputFormat(NamedTuple):
    """How a unit writes its values."""

    dtype: torch.dtype
    channels_last: bool
    with_values: bool = True
    """False if the next layer's codes are all that is read."""


def zero_point_terms(weight_codes: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    """The codes that stand for padding, and each filter's sum times the input's zero point."""
    zero = grid[0, ZERO].to(torch.int32)
    return zero.to(torch.int8).repeat(_PADDING_CODES), zero * weight_codes.sum((1, 2, 3), dtype=torch.int32)


@dual_op("inference")
def unit_forward(
    codes: Tensor, scale: Tensor, grid: Tensor | None, padding: Tensor | None, corrections: Tensor | None,
    weight_codes: Tensor, weight_scale: Tensor, weight_zero: Tensor | None, bias: Tensor | None,
    geometry: list[int], size: list[int], dtype: torch.dtype, channels_last: bool,
    statistics: Tensor | None, norm_weight: Tensor | None, norm_bias: Tensor | None,
    shortcut: Tensor | None, gate: Tensor | None, slope: Tensor | None, offset: Tensor | None,
    low: float, high: float, curve: str, next_grid: Tensor | None, next_rule: str, with_values: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """`run_unit` with its records spelt out, as an operator's schema needs. What is not asked for is empty."""
    out, _ = convolve_codes(
        uses_kernels(scale), codes, scale, grid, weight_codes, weight_scale, weight_zero, bias,
        geometry, size, dtype, channels_last, False,
    )  # fmt: skip
    if statistics is None or norm_weight is None or norm_bias is None:
        return out, scale.new_empty(0), scale.new_empty(0)
    out, _, next_codes, _, next_scale, _ = normalize_forward(
        False, out, statistics, norm_weight, norm_bias, shortcut, gate, slope, offset, low, high,
        curve, False, next_grid, next_rule, False, False,
    )  # fmt: skip
    return out if with_values else scale.new_empty(0), next_codes, next_scale


def run_unit(
    x: Encoded, filters: Filters, geometry: Geometry, epilogue: Epilogue | None, output: OutputFormat
) -> tuple[Tensor | None, Encoded | None]:
    """Convolve the codes x, [N, C, H, W], with the filters, and apply the epilogue if there is one.

    Returns the values, unless `output` does without them, and the codes, if the epilogue has an encoding.
    """
    size = geometry.output_size(x.codes.shape, filters.codes.shape)
    activation, encoding = (Activation(), None) if epilogue is None else (epilogue.activation, epilogue.encoding)
    if epilogue is not None:
        check_unit((x.codes.shape[0], len(filters.codes), *size), len(epilogue.weight), epilogue.shortcut)
    values, codes, scale = unit_forward(
        uses_kernels(filters.scale),
        codes=x.codes,
        scale=x.scale,
        grid=None if filters.corrections is None else x.encoding.grid,
        padding=filters.padding,
        corrections=filters.corrections,
        weight_codes=filters.codes,
        weight_scale=filters.scale,
        weight_zero=filters.zero,
        bias=filters.bias,
        geometry=list(geometry),
        size=size,
        dtype=output.dtype,
        channels_last=output.channels_last,
        statistics=None if epilogue is None else epilogue.statistics,
        norm_weight=None if epilogue is None else epilogue.weight,
        norm_bias=None if epilogue is None else epilogue.bias,
        shortcut=None if epilogue is None else epilogue.shortcut,
        gate=None if epilogue is None else epilogue.gate,
        slope=activation.slope,
        offset=activation.offset,
        low=activation.low,
        high=activation.high,
        curve=activation.curve,
        next_grid=None if encoding is None else encoding.grid,
        next_rule="" if encoding is None else encoding.rule,
        with_values=output.with_values,
    )
    if encoding is None:
        return values, None
    unused = scale.new_empty(0)
    return values if output.with_values else None, Encoded(encoding, codes, passes=unused, scale=scale, observed=unused)
