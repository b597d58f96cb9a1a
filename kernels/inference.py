"""A whole unit in one kernel. With frozen statistics, all that follows a convolution fits in its epilogue."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastbin.kernels import layout, rules
from fastbin.kernels.conv import RUN_TIME_SIZES, Filters, accumulate_tile
from fastbin.kernels.launch import launch
from fastbin.kernels.layout import allocate, or_empty, view
from fastbin.kernels.norm import normalize_tile
from fastbin.kernels.quantize import rule_options
from fastbin.kernels.window import filter_matrix, plan_window

_ROUNDING = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@triton.jit(do_not_specialize=RUN_TIME_SIZES)
def _run_unit(
    codes: tl.tensor,
    padding: tl.tensor,
    corrections: tl.tensor,
    filters: tl.tensor,
    filter_zero: tl.tensor,
    row_count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    scale: tl.tensor,
    filter_scales: tl.tensor,
    bias: tl.tensor,
    statistics: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    shortcut: tl.tuple,
    gate: tl.tensor,
    slope: tl.tensor,
    offset: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    out: tl.tuple,
    grid: tl.tensor,
    next_codes: tl.tuple,
    next_scale: tl.tensor,
    DTYPE: tl.constexpr,
    CURVE: tl.constexpr,
    RULE: tl.constexpr,
    IS_SIGN: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    total, _, rows, outputs, column_valid = accumulate_tile(
        codes, padding, corrections, filters, filter_zero, row_count, height, width, out_height, out_width,
        WINDOW, BLOCK_ROWS, BLOCK_COLUMNS, BLOCK_DEPTH,
    )  # fmt: skip
    inside = (rows < row_count) & column_valid
    total *= tl.load(scale) * tl.load(filter_scales + outputs, column_valid, 0)
    if bias is not None:
        total += tl.load(bias + outputs, column_valid, 0).to(tl.float32)
    if statistics is not None:
        # Training stores the convolution's output, and then the unit's. Round where it does.
        total, _active = normalize_tile(
            total.to(DTYPE).to(tl.float32), statistics, norm_weight, norm_bias, shortcut, gate, slope, offset,
            low, high, rows, outputs, inside, WINDOW.groups * WINDOW.outputs, CURVE,
        )  # fmt: skip
    if out is not None:
        layout.write(out, rows, outputs, inside, total)
    if grid is not None:
        settings = rules.read_grid(grid, outputs, column_valid, PER_CHANNEL)
        levels, _passes, _steps = rules.quantize(total.to(DTYPE).to(tl.float32), settings, RULE, IS_SIGN)
        tl.store(layout.locate(next_codes, rows, outputs), rules.to_codes(levels, settings[1]), inside)
        # The weights are finite, so a NaN can only have come in, and the input's scale then carries it.
        tl.store(next_scale, tl.load(grid) + 0 * tl.load(scale), tl.program_id(0) == 0)


def unit_forward(
    codes: Tensor, scale: Tensor, grid: Tensor | None, padding: Tensor | None, corrections: Tensor | None,
    weight_codes: Tensor, weight_scale: Tensor, weight_zero: Tensor | None, bias: Tensor | None,
    geometry: list[int], size: list[int], dtype: torch.dtype, channels_last: bool,
    statistics: Tensor | None, norm_weight: Tensor | None, norm_bias: Tensor | None,
    shortcut: Tensor | None, gate: Tensor | None, slope: Tensor | None, offset: Tensor | None,
    low: float, high: float, curve: str, next_grid: Tensor | None, next_rule: str, with_values: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    window, merged = plan_window(list(weight_codes.shape), geometry, may_merge=weight_zero is None)
    filters = Filters(window, padding, corrections, filter_matrix(weight_codes, window, merged), weight_zero)
    _, programs, arguments, options = filters.plan(codes, size)
    shape = (codes.shape[0], weight_codes.shape[0], *size)
    out = allocate(codes, shape, dtype, channels_last) if with_values else None
    next_codes = None if next_grid is None else allocate(codes, shape, torch.int8, channels_last=True)
    next_scale = None if next_grid is None else next_grid.new_empty(1)
    options |= {"DTYPE": _ROUNDING[dtype], "CURVE": curve, **rule_options(next_grid, next_rule)}
    launch(
        _run_unit, (programs,), *arguments, scale, weight_scale, bias, statistics, norm_weight, norm_bias,
        view(shortcut), gate, slope, offset, low, high, view(out), next_grid, view(next_codes), next_scale,
        **options,
    )  # fmt: skip
    return or_empty(out, scale), or_empty(next_codes, scale), or_empty(next_scale, scale)
