"""A whole unit at inference: convolution, BatchNorm, shortcut, activation and the next layer's codes."""

import torch
from torch import Tensor

from fastbin.ops.backend import dual_op
from fastbin.ops.conv import convolve_codes
from fastbin.ops.norm import normalize_forward
from fastbin.ops.rules import ZERO

_PADDING_CODES = 128


def zero_point_terms(weight_codes: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    """The codes that stand for padding, and each filter's sum times the input's zero point."""
    zero = grid[0, ZERO].to(torch.int32)
    return zero.to(torch.int8).repeat(_PADDING_CODES), zero * weight_codes.sum((1, 2, 3), dtype=torch.int32)


@dual_op("inference")
def run_unit(
    codes: Tensor, scale: Tensor, grid: Tensor | None, padding: Tensor | None, corrections: Tensor | None,
    weight_codes: Tensor, weight_scale: Tensor, weight_zero: Tensor | None, bias: Tensor | None,
    geometry: list[int], size: list[int], dtype: torch.dtype, channels_last: bool,
    statistics: Tensor | None, norm_weight: Tensor | None, norm_bias: Tensor | None,
    shortcut: Tensor | None, gate: Tensor | None, slope: Tensor | None, offset: Tensor | None,
    low: float, high: float, curve: str, next_grid: Tensor | None, next_rule: str, with_values: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """`convolve_codes`, and given `statistics` also `normalize_forward`: values, codes and their scale.

    `padding` and `corrections` are the `zero_point_terms` of `grid`. What is not asked for is empty.
    """
    out, _ = convolve_codes(
        False, codes, scale, grid, weight_codes, weight_scale, weight_zero, bias,
        geometry, size, dtype, channels_last, False,
    )  # fmt: skip
    if statistics is None or norm_weight is None or norm_bias is None:
        return out, scale.new_empty(0), scale.new_empty(0)
    out, _, next_codes, _, next_scale, _ = normalize_forward(
        False, out, statistics, norm_weight, norm_bias, shortcut, gate, slope, offset, low, high,
        curve, False, next_grid, next_rule, False, False,
    )  # fmt: skip
    return out if with_values else scale.new_empty(0), next_codes, next_scale
