"""Addressing: kernels see an [N, C, H, W] tensor as a matrix with a row per pixel and a column per channel."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastbin.kernels.launch import ceil_div, tile

TILE_ELEMENTS = 4096


def _known_width(channels: int) -> Any:
    """Triton specialises on multiples of 16 alone, and would move MobileNet's 24, 40 or 72 channels one by one."""
    return tl.constexpr(channels) if channels % 16 == 8 else channels


def view(tensor: Tensor | None) -> Any:
    """Describe a tensor to a kernel. Channels-last, contiguous and expanded tensors are not copied."""
    if tensor is None:
        return None
    images, _, height, width = tensor.shape
    if height > 1 and width > 1 and tensor.stride(2) != width * tensor.stride(3):
        tensor = tensor.contiguous(memory_format=torch.channels_last)
    pixels, pixel_stride = height * width, tensor.stride(3 if width > 1 else 2)
    # With evenly spaced rows, one pixel per image lets the compiler drop the division.
    if pixels == 1 or images == 1 or tensor.stride(0) == pixels * pixel_stride:
        return tensor, 1, _known_width(tensor.stride(0) if pixels == 1 else pixel_stride), 0, tensor.stride(1)
    return tensor, pixels, tensor.stride(0), pixel_stride, tensor.stride(1)


def allocate(like: Tensor, shape: Any, dtype: torch.dtype, channels_last: bool) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=layout)


def allocate_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return allocate(tensor, tensor.shape, dtype or tensor.dtype, tensor.stride(1) == 1)


def allocate_bits(tensor: Tensor, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Room for `write_bits`: a row per pixel, with an element for every eight channels."""
    rows, channels = matrix_shape(tensor)
    return tensor.new_empty((rows, ceil_div(channels, 8)), dtype=dtype)


def or_empty(tensor: Tensor | None, like: Tensor) -> Tensor:
    """Ops cannot return None, so an output that was not asked for is empty."""
    return like.new_empty(0) if tensor is None else tensor


def matrix_shape(tensor: Tensor) -> tuple[int, int]:
    images, channels, height, width = tensor.shape
    return images * height * width, channels


def extent(tensor: Tensor) -> tuple[int, Any]:
    """`matrix_shape`, as a kernel's arguments."""
    rows, channels = matrix_shape(tensor)
    return rows, _known_width(channels)


def elementwise_tiles(tensor: Tensor, elements: int = TILE_ELEMENTS) -> tuple[int, int, dict[str, int]]:
    """The number of row tiles, the number of programs and the tile's shape, for a pass over a tensor."""
    rows, channels = matrix_shape(tensor)
    block_channels = tile(channels, 8, 128 if rows > 1 else elements)
    block_rows = elements // block_channels
    row_tiles = ceil_div(rows, block_rows)
    blocks = {
        "BLOCK_ROWS": block_rows,
        "BLOCK_CHANNELS": block_channels,
        "num_warps": max(4, elements // 1024),
    }
    return row_tiles, row_tiles * ceil_div(channels, block_channels), blocks


@triton.jit
def own_tile(
    row_count: tl.tensor, channel_count: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr
) -> tl.tuple:
    """This program's row tile, first channel, rows (a column), channels (a row) and bounds mask."""
    channel_tiles = tl.cdiv(channel_count, BLOCK_CHANNELS)
    row_tile = tl.program_id(0) // channel_tiles
    first_channel = tl.program_id(0) % channel_tiles * BLOCK_CHANNELS
    rows = (row_tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    # Eight channels a thread for every dtype: wider int8 stores would cost a trip through shared memory.
    channels = tl.max_contiguous(first_channel + tl.arange(0, BLOCK_CHANNELS), 8)[None, :]
    return row_tile, first_channel, rows, channels, (rows < row_count) & (channels < channel_count)


@triton.jit
def locate(tensor: tl.tuple, rows: tl.tensor, channels: tl.tensor) -> tl.tensor:
    """Pointers into a `view`. Offsets are 64-bit: a tensor may hold more than 2^31 elements."""
    images, pixels = (rows // tensor[1]).to(tl.int64), (rows % tensor[1]).to(tl.int64)
    return tensor[0] + (images * tensor[2] + pixels * tensor[3]) + channels.to(tl.int64) * tensor[4]


@triton.jit
def read(tensor: tl.tuple, rows: tl.tensor, channels: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(locate(tensor, rows, channels), inside, 0).to(tl.float32)


@triton.jit
def write(tensor: tl.tuple, rows: tl.tensor, channels: tl.tensor, inside: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Store `values`, and return them as rounded to the tensor's dtype."""
    rounded = values.to(tensor[0].dtype.element_ty)
    tl.store(locate(tensor, rows, channels), rounded, inside)
    return rounded.to(tl.float32)


@triton.jit
def per_channel(vector: tl.tensor, channels: tl.tensor, channel_count: tl.tensor) -> tl.tensor:
    return tl.load(vector + channels, channels < channel_count, 0).to(tl.float32)


@triton.jit
def write_partial(
    partials: tl.tensor,
    plane: tl.tensor,
    row_tile: tl.tensor,
    row_tiles: tl.tensor,
    channels: tl.tensor,
    channel_count: tl.tensor,
    valid: tl.tensor,
    values: tl.tensor,
) -> None:
    """Store one tile's per-channel result in a [planes, channels, row tiles] tensor."""
    offsets = (channels + plane * channel_count).to(tl.int64) * row_tiles + row_tile
    tl.store(partials + offsets, values, valid)


@triton.jit
def _octets(
    fields: tl.tensor,
    rows: tl.tensor,
    row_valid: tl.tensor,
    first_channel: tl.tensor,
    channel_count: tl.tensor,
    BLOCK_CHANNELS: tl.constexpr,
) -> tl.tuple:
    """Pointers to the elements that hold eight channels each, their mask, and each channel's shift."""
    WIDTH: tl.constexpr = fields.dtype.element_ty.primitive_bitwidth // 8
    row_length = tl.cdiv(channel_count, 8)
    columns = (first_channel // 8 + tl.arange(0, BLOCK_CHANNELS // 8))[None, :]
    shifts = (tl.arange(0, 8) * WIDTH)[None, None, :]
    return fields + rows.to(tl.int64) * row_length + columns, row_valid & (columns < row_length), shifts


@triton.jit
def write_bits(
    fields: tl.tensor,
    rows: tl.tensor,
    row_valid: tl.tensor,
    first_channel: tl.tensor,
    channel_count: tl.tensor,
    values: tl.tensor,
) -> None:
    """Store one bit for each value in uint8 `fields`, or four in int32 ones."""
    ROWS: tl.constexpr = values.shape[0]
    CHANNELS: tl.constexpr = values.shape[1]
    pointers, valid, shifts = _octets(fields, rows, row_valid, first_channel, channel_count, CHANNELS)
    packed = tl.sum(tl.reshape(values.to(tl.int32), (ROWS, CHANNELS // 8, 8)) << shifts, 2)
    tl.store(pointers, packed.to(fields.dtype.element_ty), valid)


@triton.jit
def read_fields(
    fields: tl.tensor,
    rows: tl.tensor,
    row_valid: tl.tensor,
    first_channel: tl.tensor,
    channel_count: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """What `write_bits` stored, each value in the lowest bits of an int32."""
    pointers, valid, shifts = _octets(fields, rows, row_valid, first_channel, channel_count, CHANNELS)
    return tl.reshape(tl.load(pointers, valid, 0).to(tl.int32)[:, :, None] >> shifts, (rows.shape[0], CHANNELS))


@triton.jit
def read_bits(
    bits: tl.tensor,
    rows: tl.tensor,
    row_valid: tl.tensor,
    first_channel: tl.tensor,
    channels: tl.tensor,
    channel_count: tl.tensor,
    BYTE_ALIGNED: tl.constexpr,
) -> tl.tensor:
    if BYTE_ALIGNED:
        shifted = read_fields(bits, rows, row_valid, first_channel, channel_count, channels.shape[1])
    else:
        pointers = bits + rows.to(tl.int64) * tl.cdiv(channel_count, 8) + channels // 8
        shifted = tl.load(pointers, row_valid & (channels < channel_count), 0).to(tl.int32) >> (channels % 8)
    return (shifted & 1) != 0
