"""The convolution's two gradients: float products, with the quantizer folded in at either end."""

from math import gcd

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastbin.kernels import layout, rules
from fastbin.kernels.launch import ceil_div, launch
from fastbin.kernels.layout import allocate, view
from fastbin.kernels.quantize import kept_arguments, rule_options, straight_through
from fastbin.kernels.tiles import PROGRAMS_TO_FILL_A_CARD, input_gradient_tiles, weight_gradient_tiles
from fastbin.kernels.window import (
    dot_precision,
    filter_matrix,
    own_columns,
    plan_window,
    split_depth,
    split_pixels,
    tapped_pixels,
)


@triton.jit
def _phase_taps(
    position: tl.tensor, TAPS: tl.constexpr, STRIDE: tl.constexpr, DILATION: tl.constexpr, STEP: tl.constexpr
) -> tl.tuple:
    """The first tap that reaches inputs at this padded position modulo the stride, and how many do."""
    first = 0
    if STRIDE > 1:
        candidates = tl.arange(0, triton.next_power_of_2(STEP))
        first = tl.min(tl.where((position - candidates * DILATION) % STRIDE == 0, candidates, TAPS))
    return first, (TAPS - first + STEP - 1) // STEP


@triton.jit(do_not_specialize=["images", "height", "width", "out_height", "out_width"])
def _input_gradient(
    filters: tl.tensor,
    upstream: tl.tuple,
    kept_input: tl.tuple,
    passes: tl.tensor,
    grid: tl.tensor,
    addend: tl.tuple,
    gradient: tl.tuple,
    learned: tl.tensor,
    images: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    WINDOW: tl.constexpr,
    STEP_Y: tl.constexpr,
    STEP_X: tl.constexpr,
    PRECISION: tl.constexpr,
    RULE: tl.constexpr,
    IS_SIGN: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    # A tile holds input pixels of one phase of the stride. They share their taps, so none multiplies a hole.
    PHASES: tl.constexpr = WINDOW.stride_y * WINDOW.stride_x
    row_tile, group, first_column = own_columns(tl.program_id(0), WINDOW.groups, WINDOW.inputs, BLOCK_COLUMNS)
    phase_y, phase_x = row_tile % PHASES // WINDOW.stride_x, row_tile % WINDOW.stride_x
    places = (row_tile // PHASES * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    phase_height, phase_width = tl.cdiv(height, WINDOW.stride_y), tl.cdiv(width, WINDOW.stride_x)
    image, y, x = split_pixels(places, phase_height, phase_width)
    y, x = y * WINDOW.stride_y + phase_y, x * WINDOW.stride_x + phase_x
    if PHASES == 1:
        rows, row_valid = places, places < images * height * width
    else:
        rows, row_valid = (image * height + y) * width + x, (image < images) & (y < height) & (x < width)
    columns = (first_column + tl.arange(0, BLOCK_COLUMNS))[None, :]
    column_valid = columns < WINDOW.inputs
    first_y, taps_y = _phase_taps(phase_y + WINDOW.top, WINDOW.height, WINDOW.stride_y, WINDOW.dilation_y, STEP_Y)
    first_x, taps_x = _phase_taps(phase_x + WINDOW.left, WINDOW.width, WINDOW.stride_x, WINDOW.dilation_x, STEP_X)
    # A phase may have no taps. Pipelining hoists a division out of the loop, so it must never be by 0.
    row_taps = tl.maximum(taps_x, 1)

    accumulator = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for step in range(tl.cdiv(taps_y * taps_x * WINDOW.outputs, BLOCK_DEPTH)):
        taps, outputs = split_depth(step * BLOCK_DEPTH, WINDOW.outputs, BLOCK_DEPTH)
        outputs += group * WINDOW.outputs
        tap_y, tap_x = first_y + taps // row_taps * STEP_Y, first_x + taps % row_taps * STEP_X
        tap_valid = taps < taps_y * taps_x
        valid = row_valid & tap_valid[None, :]
        if WINDOW.pointwise:
            pixels = rows
        else:
            out_y = (y + WINDOW.top - tap_y[None, :] * WINDOW.dilation_y) // WINDOW.stride_y
            out_x = (x + WINDOW.left - tap_x[None, :] * WINDOW.dilation_x) // WINDOW.stride_x
            valid = valid & (out_y >= 0) & (out_y < out_height) & (out_x >= 0) & (out_x < out_width)
            pixels = (image * out_height + out_y) * out_width + out_x
        patch = tl.load(layout.locate(upstream, pixels, outputs[None, :]), valid, 0)
        filter_rows = ((outputs * WINDOW.height + tap_y) * WINDOW.width + tap_x).to(tl.int64)
        block = tl.load(filters + filter_rows[:, None] * WINDOW.inputs + columns, tap_valid[:, None] & column_valid, 0)
        accumulator = tl.dot(patch, block, accumulator, input_precision=PRECISION)

    channels = group * WINDOW.inputs + columns
    result = straight_through(
        accumulator, kept_input, passes, grid, learned,
        row_tile, PHASES * tl.cdiv(images * phase_height * phase_width, BLOCK_ROWS), rows, row_valid,
        group * WINDOW.inputs + first_column, channels, column_valid, WINDOW.groups * WINDOW.inputs,
        RULE, IS_SIGN, PER_CHANNEL, WINDOW.groups == 1 or WINDOW.inputs % 8 == 0,
    )  # fmt: skip
    if addend is not None:
        result += layout.read(addend, rows, channels, row_valid & column_valid)
    layout.write(gradient, rows, channels, row_valid & column_valid, result)


@triton.jit(do_not_specialize=["row_count", "steps", "height", "width", "out_height", "out_width"])
def _weight_gradient(
    grid: tl.tensor,
    source: tl.tuple,
    upstream: tl.tuple,
    partials: tl.tensor,
    row_count: tl.tensor,
    steps: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    WINDOW: tl.constexpr,
    PRECISION: tl.constexpr,
    RULE: tl.constexpr,
    IS_SIGN: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    DEPTH: tl.constexpr = WINDOW.height * WINDOW.width * WINDOW.inputs
    depth_tile, group, first_column = own_columns(tl.program_id(0), WINDOW.groups, WINDOW.outputs, BLOCK_COLUMNS)
    columns = (first_column + tl.arange(0, BLOCK_COLUMNS))[None, :]
    outputs, column_valid = group * WINDOW.outputs + columns, columns < WINDOW.outputs
    taps, channels = split_depth(depth_tile * BLOCK_DEPTH, WINDOW.inputs, BLOCK_DEPTH)
    channels = (group * WINDOW.inputs + channels)[None, :]
    settings = rules.read_grid(grid, channels, channels >= 0, PER_CHANNEL)

    accumulator = tl.zeros((BLOCK_DEPTH, BLOCK_COLUMNS), tl.float32)
    for step in range(steps):
        rows = ((tl.program_id(1) * steps + step) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
        pixels, valid = tapped_pixels(rows, taps[None, :], height, width, out_height, out_width, WINDOW)
        valid = valid & (rows < row_count)
        patch = tl.load(layout.locate(source, pixels, channels), valid, 0)
        if patch.dtype == tl.int8:
            levels = rules.to_levels(patch, settings[1])
        else:
            levels, _, _ = rules.quantize(patch.to(tl.float32), settings, RULE, IS_SIGN)
        if patch.dtype != tl.int8 or not IS_SIGN:
            levels = tl.where(valid, levels, 0.0)
        block = tl.load(layout.locate(upstream, rows, outputs), (rows < row_count) & column_valid, 0)
        accumulator = tl.dot(tl.trans(levels.to(block.dtype)), block, accumulator, input_precision=PRECISION)

    depths = (depth_tile * BLOCK_DEPTH + tl.arange(0, BLOCK_DEPTH))[:, None]
    offsets = (tl.program_id(1) * (WINDOW.groups * WINDOW.outputs) + outputs).to(tl.int64) * DEPTH + depths
    scale = tl.trans(settings[0]) if PER_CHANNEL else settings[0]
    tl.store(partials + offsets, accumulator * scale, (depths < DEPTH) & column_valid)


def input_gradient(
    upstream: Tensor, weight: Tensor, kept: Tensor, grid: Tensor, rule: str, addend: Tensor | None,
    geometry: list[int], shape: list[int], dtype: torch.dtype, channels_last: bool, learns: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    window, merged = plan_window(list(weight.shape), geometry)
    images, channels, height, width = shape
    phases = window.stride_y * window.stride_x
    phase_rows = images * ceil_div(height, window.stride_y) * ceil_div(width, window.stride_x)
    heavy_epilogue = kept.is_floating_point() or not (channels_last or height * width == 1)
    tiles = input_gradient_tiles(window, phases * phase_rows, upstream.element_size(), heavy_epilogue)
    row_tiles = phases * ceil_div(phase_rows, tiles["BLOCK_ROWS"])
    gradient = allocate(upstream, shape, dtype, channels_last)
    learned = grid.new_empty((channels, row_tiles)) if learns else None
    launch(
        _input_gradient, (row_tiles * window.groups * ceil_div(window.inputs, tiles["BLOCK_COLUMNS"]),),
        filter_matrix(weight, window, merged), view(upstream), *kept_arguments(kept), grid, view(addend),
        view(gradient), learned, images, height, width, *upstream.shape[2:], WINDOW=window,
        STEP_Y=window.stride_y // gcd(window.stride_y, window.dilation_y),
        STEP_X=window.stride_x // gcd(window.stride_x, window.dilation_x),
        PRECISION=dot_precision(window), **rule_options(grid, rule), **tiles,
    )  # fmt: skip
    return gradient, grid.new_empty(0) if learned is None else learned.sum(1)


def weight_gradient(
    upstream: Tensor, source: Tensor, grid: Tensor, rule: str, geometry: list[int], shape: list[int]
) -> Tensor:
    window, merged = plan_window(shape, geometry)
    rows, outputs = layout.matrix_shape(upstream)
    source = source.contiguous(memory_format=torch.channels_last)
    tiles = weight_gradient_tiles(window, upstream.element_size(), source.element_size())
    column_tiles = window.groups * ceil_div(window.outputs, tiles["BLOCK_COLUMNS"])
    programs = ceil_div(window.depth, tiles["BLOCK_DEPTH"]) * column_tiles
    # The pixels are split among programs, and their parts summed in a fixed order: no float atomics.
    row_tiles = ceil_div(rows, tiles["BLOCK_ROWS"])
    steps = max(8, ceil_div(row_tiles, max(1, 4 * PROGRAMS_TO_FILL_A_CARD // programs)))
    splits = ceil_div(row_tiles, steps)
    partials = grid.new_empty((splits, outputs, window.height, window.width, window.inputs))
    launch(
        _weight_gradient, (programs, splits), grid, view(source), view(upstream), partials,
        rows, steps, *source.shape[2:], *upstream.shape[2:],
        WINDOW=window, PRECISION=dot_precision(window), **rule_options(grid, rule), **tiles,
    )  # fmt: skip
    filters = partials.sum(0)
    if merged > 1:
        blocks = filters.unflatten(3, (merged, -1)).unflatten(0, (window.groups, merged, -1))
        filters = blocks.diagonal(dim1=1, dim2=5).movedim(-1, 1).flatten(0, 2).contiguous()
    return filters.to(upstream.dtype).permute(0, 3, 1, 2)
