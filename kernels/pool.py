"""The stem's 3x3, stride 2 max-pool, taken before BatchNorm. `fastbin.ops.pool` says why that is the same."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastbin.kernels import layout
from fastbin.kernels.launch import ceil_div, launch
from fastbin.kernels.layout import allocate, allocate_like, per_channel, view
from fastbin.kernels.norm import standardized, statistics_term
from fastbin.kernels.window import split_pixels


@triton.jit(do_not_specialize=["height", "width", "row_count"])
def _pool(
    weight: tl.tensor,
    x: tl.tuple,
    pooled: tl.tuple,
    winners: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    row_count: tl.tensor,
    channel_count: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    _, first_channel, rows, channels, inside = layout.own_tile(row_count, channel_count, BLOCK_ROWS, BLOCK_CHANNELS)
    image, out_y, out_x = split_pixels(rows, tl.cdiv(height, 2), tl.cdiv(width, 2))
    gain = per_channel(weight, channels, channel_count)
    direction = tl.where(gain > 0, 1.0, tl.where(gain < 0, -1.0, 0.0))
    best = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    winner = tl.full((BLOCK_ROWS, BLOCK_CHANNELS), -1, tl.int32)
    for tap in tl.static_range(9):
        tap_y, tap_x = 2 * out_y + tap // 3 - 1, 2 * out_x + tap % 3 - 1
        valid = inside & (tap_y >= 0) & (tap_y < height) & (tap_x >= 0) & (tap_x < width)
        value = layout.read(x, (image * height + tap_y) * width + tap_x, channels, valid)
        wins = valid & ((winner < 0) | (value * direction > best * direction) | (value != value))
        best, winner = tl.where(wins, value, best), tl.where(wins, tap, winner)
    layout.write(pooled, rows, channels, inside, best)
    layout.write_bits(winners, rows, rows < row_count, first_channel, channel_count, tl.maximum(winner, 0))


@triton.jit(do_not_specialize=["height", "width", "row_count"])
def _unpool(
    weight: tl.tensor,
    upstream: tl.tuple,
    winners: tl.tensor,
    x: tl.tuple,
    statistics: tl.tensor,
    sums: tl.tensor,
    gradient: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    row_count: tl.tensor,
    channel_count: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    _, first_channel, rows, channels, inside = layout.own_tile(row_count, channel_count, BLOCK_ROWS, BLOCK_CHANNELS)
    image, in_y, in_x = split_pixels(rows, height, width)
    out_height, out_width = tl.cdiv(height, 2), tl.cdiv(width, 2)
    total = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    for corner in tl.static_range(4):  # a pixel lies in at most four windows
        out_y, out_x = in_y // 2 + corner // 2, in_x // 2 + corner % 2
        tap_y, tap_x = in_y + 1 - 2 * out_y, in_x + 1 - 2 * out_x
        valid = (rows < row_count) & (tap_y >= 0) & (tap_x >= 0) & (out_y < out_height) & (out_x < out_width)
        pixels = (image * out_height + out_y) * out_width + out_x
        winner = layout.read_fields(winners, pixels, valid, first_channel, channel_count, BLOCK_CHANNELS) & 15
        total += tl.where(winner == 3 * tap_y + tap_x, layout.read(upstream, pixels, channels, valid & inside), 0.0)
    if sums is not None:
        normal = standardized(layout.read(x, rows, channels, inside), statistics, channels, channel_count)
        factor = per_channel(weight, channels, channel_count) * per_channel(
            statistics + channel_count, channels, channel_count
        )
        total -= factor * statistics_term(normal, sums, row_count, channels, channel_count)
    layout.write(gradient, rows, channels, inside, total)


def pool_extremes(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    images, channels, height, width = x.shape
    pooled = allocate(x, (images, channels, ceil_div(height, 2), ceil_div(width, 2)), x.dtype, x.stride(1) == 1)
    winners = layout.allocate_bits(pooled, torch.int32)
    _, programs, blocks = layout.elementwise_tiles(pooled, layout.TILE_ELEMENTS // 2)
    launch(
        _pool, (programs,), weight, view(x), view(pooled), winners, height, width,
        *layout.extent(pooled), **blocks,
    )  # fmt: skip
    return pooled, winners


def unpool(
    upstream: Tensor, winners: Tensor, x: Tensor, statistics: Tensor, weight: Tensor, sums: Tensor | None
) -> Tensor:
    gradient = allocate_like(x)
    _, programs, blocks = layout.elementwise_tiles(x, layout.TILE_ELEMENTS // 2)
    launch(
        _unpool, (programs,), weight, view(upstream), winners, view(x), statistics, sums, view(gradient),
        *x.shape[2:], *layout.extent(x), **blocks,
    )  # fmt: skip
    return gradient
