"""Batch statistics. Each tile gives a count, mean and M2 per channel, merged in a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastbin.kernels import layout
from fastbin.kernels.launch import ceil_div, launch, tile
from fastbin.kernels.layout import view


@triton.jit
def write_moments(
    moments: tl.tensor,
    values: tl.tensor,
    row_tile: tl.tensor,
    row_count: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    channel_valid: tl.tensor,
    channel_count: tl.tensor,
) -> None:
    BLOCK_ROWS: tl.constexpr = values.shape[0]
    row_tiles = tl.cdiv(row_count, BLOCK_ROWS)
    count = tl.minimum(row_count - row_tile * BLOCK_ROWS, BLOCK_ROWS).to(tl.float32)
    mean = tl.sum(tl.where(rows < row_count, values, 0.0), 0, keep_dims=True) / count
    centred = tl.where(rows < row_count, values - mean, 0.0)
    squares = tl.sum(centred * centred, 0, keep_dims=True)
    layout.write_partial(moments, 0, row_tile, row_tiles, channels, channel_count, channel_valid, count)
    layout.write_partial(moments, 1, row_tile, row_tiles, channels, channel_count, channel_valid, mean)
    layout.write_partial(moments, 2, row_tile, row_tiles, channels, channel_count, channel_valid, squares)


@triton.jit(do_not_specialize=["row_count"])
def _tile_moments(
    moments: tl.tensor,
    x: tl.tuple,
    row_count: tl.tensor,
    channel_count: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    row_tile, _, rows, channels, inside = layout.own_tile(row_count, channel_count, BLOCK_ROWS, BLOCK_CHANNELS)
    values = layout.read(x, rows, channels, inside)
    write_moments(moments, values, row_tile, row_count, rows, channels, channels < channel_count, channel_count)


@triton.jit(do_not_specialize=["row_tiles"])
def _merge_moments(
    moments: tl.tensor,
    statistics: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    batches: tl.tensor,
    row_tiles: tl.tensor,
    momentum: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    channel, channel_count = tl.program_id(0), tl.num_programs(0)
    plane = channel_count.to(tl.int64) * row_tiles
    own = moments + channel.to(tl.int64) * row_tiles
    # Measured from the first tile's mean, the squares below lose nothing to cancellation.
    origin = tl.load(own + plane)
    counts, sums, squares = (
        tl.zeros((BLOCK,), tl.float32),
        tl.zeros((BLOCK,), tl.float32),
        tl.zeros((BLOCK,), tl.float32),
    )
    for start in range(0, row_tiles, BLOCK):
        tiles = start + tl.arange(0, BLOCK)
        count = tl.load(own + tiles, tiles < row_tiles, 0)
        offset = tl.load(own + plane + tiles, tiles < row_tiles, 0) - origin
        counts += count
        sums += count * offset
        squares += tl.load(own + 2 * plane + tiles, tiles < row_tiles, 0) + count * offset * offset
    total = tl.sum(counts)
    shift = tl.sum(sums) / total
    mean, variance = origin + shift, tl.abs(tl.sum(squares) / total - shift * shift)
    tl.store(statistics + channel, mean)
    tl.store(statistics + channel_count + channel, tl.rsqrt(variance + eps))
    if batches is not None:
        old_mean, old_variance = tl.load(running_mean + channel), tl.load(running_var + channel)
        tl.store(running_mean + channel, old_mean + momentum * (mean - old_mean))
        tl.store(running_var + channel, old_variance + momentum * (variance * total / (total - 1) - old_variance))
        if channel == 0:
            tl.store(batches, tl.load(batches) + 1)


def tile_moments(x: Tensor, block_rows: int) -> Tensor:
    """The parts that a convolution with tiles of this many rows would have written for its output x."""
    rows, channels = layout.matrix_shape(x)
    row_tiles, block_channels = ceil_div(rows, block_rows), tile(channels, 8, 64)
    moments = x.new_empty((3, channels, row_tiles), dtype=torch.float32)
    programs = row_tiles * ceil_div(channels, block_channels)
    blocks = {"BLOCK_ROWS": block_rows, "BLOCK_CHANNELS": block_channels, "num_warps": 8}
    launch(_tile_moments, (programs,), moments, view(x), *layout.extent(x), **blocks)
    return moments


def batch_statistics(
    x: Tensor, moments: Tensor | None, running_mean: Tensor | None, running_var: Tensor | None, batches: Tensor | None,
    momentum: float, eps: float,
) -> Tensor:  # fmt: skip
    channels = x.shape[1]
    if moments is None:
        row_tiles, programs, blocks = layout.elementwise_tiles(x, 2 * layout.TILE_ELEMENTS)
        moments = x.new_empty((3, channels, row_tiles), dtype=torch.float32)
        launch(_tile_moments, (programs,), moments, view(x), *layout.extent(x), **blocks)
    statistics = moments.new_empty((2, channels))
    launch(
        _merge_moments, (channels,), moments, statistics, running_mean, running_var, batches,
        moments.shape[2], momentum, eps, BLOCK=1024,
    )  # fmt: skip
    return statistics
