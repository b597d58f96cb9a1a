"""Implicit-GEMM convolution on int8 tensor cores. A matmul is the 1x1 case, with no index arithmetic left."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastbin.kernels import layout
from fastbin.kernels.launch import ceil_div, launch
from fastbin.kernels.layout import allocate, or_empty, view
from fastbin.kernels.moments import tile_moments, write_moments
from fastbin.kernels.tiles import forward_tiles
from fastbin.kernels.window import (
    Window,
    filter_matrix,
    own_columns,
    plan_window,
    split_depth,
    tapped_pixels,
)

PADDING_BYTES = tl.constexpr(128)
RUN_TIME_SIZES = ["row_count", "height", "width", "out_height", "out_width"]
"""Arguments that no kernel is specialised on, so that a new image size compiles nothing."""


@triton.jit
def _zero_point_terms(
    filters: tl.tensor,
    grid: tl.tensor,
    corrections: tl.tensor,
    padding: tl.tensor,
    depth: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Each filter's sum times the zero point, and a run of zero-point codes for the borders to read."""
    zero = tl.load(grid + 1).to(tl.int32)
    total = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, depth, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        total += tl.load(filters + tl.program_id(0).to(tl.int64) * depth + columns, columns < depth, 0)
    tl.store(corrections + tl.program_id(0), zero * tl.sum(total))
    if tl.program_id(0) == 0:
        tl.store(padding + tl.arange(0, PADDING_BYTES), zero.to(tl.int8))


@triton.jit
def accumulate_tile(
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
    WINDOW: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> tl.tuple:
    """This program's exact sums as floats, its row tile, rows, output channels and which of those exist."""
    DEPTH: tl.constexpr = WINDOW.height * WINDOW.width * WINDOW.inputs
    STEPS: tl.constexpr = (DEPTH + BLOCK_DEPTH - 1) // BLOCK_DEPTH
    row_tile, group, first_column = own_columns(tl.program_id(0), WINDOW.groups, WINDOW.outputs, BLOCK_COLUMNS)
    rows = (row_tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    columns = (first_column + tl.arange(0, BLOCK_COLUMNS))[None, :]
    row_valid, column_valid = rows < row_count, columns < WINDOW.outputs
    outputs = group * WINDOW.outputs + columns
    lanes = tl.arange(0, BLOCK_DEPTH)

    accumulator = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.int32)
    code_sums = tl.zeros((BLOCK_ROWS, 1), tl.int32)
    for step in range(STEPS):
        start = step * BLOCK_DEPTH
        taps, channels = split_depth(start, WINDOW.inputs, BLOCK_DEPTH)
        pixels, valid = tapped_pixels(rows, taps[None, :], height, width, out_height, out_width, WINDOW)
        sources = codes + pixels.to(tl.int64) * (WINDOW.groups * WINDOW.inputs)
        sources += (group * WINDOW.inputs + channels)[None, :]
        if padding is None:
            patch = tl.load(sources, valid & row_valid, 0)
        else:
            # A masked load that fills with anything but 0 cannot be asynchronous. Redirecting it can.
            patch = tl.load(tl.where(valid & row_valid, sources, padding + lanes[None, :]))
        depths = (start + lanes)[:, None]
        block = tl.load(filters + outputs.to(tl.int64) * DEPTH + depths, column_valid & (depths < DEPTH), 0)
        accumulator = tl.dot(patch, block, accumulator, out_dtype=tl.int32)
        if filter_zero is not None:
            code_sums += tl.sum(patch.to(tl.int32), 1, keep_dims=True)

    if padding is not None:
        accumulator -= tl.load(corrections + outputs, column_valid, 0)
        code_sums -= tl.load(padding).to(tl.int32) * (STEPS * BLOCK_DEPTH)
    if filter_zero is None:
        total = accumulator.to(tl.float32)
    else:
        doubled_zero = (2 * tl.load(filter_zero)).to(tl.int64)  # it may be a half-integer
        total = 0.5 * (2 * accumulator.to(tl.int64) - doubled_zero * code_sums).to(tl.float32)
    return total, row_tile, rows, outputs, column_valid


@triton.jit(do_not_specialize=RUN_TIME_SIZES)
def _convolve(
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
    out: tl.tuple,
    moments: tl.tensor,
    WINDOW: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    total, row_tile, rows, outputs, column_valid = accumulate_tile(
        codes, padding, corrections, filters, filter_zero, row_count, height, width, out_height, out_width,
        WINDOW, BLOCK_ROWS, BLOCK_COLUMNS, BLOCK_DEPTH,
    )  # fmt: skip
    total *= tl.load(scale) * tl.load(filter_scales + outputs, column_valid, 0)
    if bias is not None:
        total += tl.load(bias + outputs, column_valid, 0).to(tl.float32)
    stored = layout.write(out, rows, outputs, (rows < row_count) & column_valid, total)
    if moments is not None:
        write_moments(moments, stored, row_tile, row_count, rows, outputs, column_valid, WINDOW.groups * WINDOW.outputs)


class Filters(NamedTuple):
    """A layer's weight codes as `accumulate_tile` reads them. They depend on the input's zero point alone."""

    window: Window
    padding: Tensor | None
    corrections: Tensor | None
    matrix: Tensor
    zero: Tensor | None

    def plan(self, codes: Tensor, size: list[int]) -> tuple[int, int, tuple[Any, ...], dict[str, Any]]:
        """Row tiles, programs, and the arguments and options of `accumulate_tile`, for an output of `size`."""
        window, rows = self.window, codes.shape[0] * size[0] * size[1]
        tiles = forward_tiles(window, rows)
        row_tiles = ceil_div(rows, tiles["BLOCK_ROWS"])
        programs = row_tiles * window.groups * ceil_div(window.outputs, tiles["BLOCK_COLUMNS"])
        dense = codes.contiguous(memory_format=torch.channels_last)
        return (
            row_tiles,
            programs,
            (dense, *self[1:], rows, *codes.shape[2:], *size),
            {"WINDOW": window, **tiles},
        )


def prepare_filters(codes: Tensor, zero: Tensor | None, grid: Tensor | None, geometry: list[int]) -> Filters:
    window, merged = plan_window(list(codes.shape), geometry, may_merge=zero is None)
    matrix = filter_matrix(codes, window, merged)
    if grid is None:
        return Filters(window, None, None, matrix, zero)
    outputs = codes.shape[0]
    padding, corrections = codes.new_empty(PADDING_BYTES.value), codes.new_empty(outputs, dtype=torch.int32)
    launch(_zero_point_terms, (outputs,), matrix, grid, corrections, padding, window.depth, BLOCK=1024)
    return Filters(window, padding, corrections, matrix, zero)


def moments_of(out: Tensor, weight_shape: list[int], geometry: list[int], may_merge: bool) -> Tensor:
    """What `convolve_codes` gives beside `out`, for an output that another route has made."""
    window, _ = plan_window(weight_shape, geometry, may_merge)
    return tile_moments(out, forward_tiles(window, layout.matrix_shape(out)[0])["BLOCK_ROWS"])


def convolve_codes(
    codes: Tensor, scale: Tensor, grid: Tensor | None, weight_codes: Tensor, weight_scale: Tensor,
    weight_zero: Tensor | None, bias: Tensor | None, geometry: list[int], size: list[int], dtype: torch.dtype,
    channels_last: bool, with_moments: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    outputs = weight_codes.shape[0]
    filters = prepare_filters(weight_codes, weight_zero, grid, geometry)
    row_tiles, programs, arguments, options = filters.plan(codes, size)
    out = allocate(codes, (codes.shape[0], outputs, *size), dtype, channels_last)
    moments = scale.new_empty((3, outputs, row_tiles)) if with_moments else None
    launch(
        _convolve,
        (programs,),
        *arguments,
        scale,
        weight_scale.contiguous(),
        bias,
        view(out),
        moments,
        **options,
    )
    return out, or_empty(moments, scale)
