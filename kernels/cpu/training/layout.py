"""Addressing: a channels-last tensor is a matrix with a row per pixel, walked 16 channels at a time."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from numba.core.types import float32, uint8, uint16, uint64
from torch import Tensor

from fastbin.kernels.cpu import vectors as v
from fastbin.kernels.cpu.control import when
from fastbin.kernels.cpu.target import AVX512
from fastbin.kernels.cpu.tracing import Memory, Value, builder
from fastbin.kernels.cpu.training.launch import Variable, span
from fastbin.kernels.launch import ceil_div

WIDTH = 16
FLOATS = (torch.float32, torch.bfloat16)
_TASK_ELEMENTS = 1 << 15
_STRIP_ELEMENTS, _FEWEST_STRIP_ROWS = 1 << 10, 4
_FEWEST_TASK_ROWS = 16  # so that a task's partial sums are small beside its rows


def read_floats(memory: Memory, at: Any, count: Any = None, lanes: int = WIDTH) -> Value:
    """float32 from float32, bfloat16 or codes. Lanes past `count` are 0."""
    stored = v.load(memory, at, lanes, count)
    return v.from_bfloat16(stored) if memory.dtype == uint16 else v.convert(stored, float32)


def write_floats(memory: Memory, at: Any, values: Value, count: Any = None) -> Value:
    """Store `values`, and return them as rounded to the memory's type."""
    stored = v.to_bfloat16(values) if memory.dtype == uint16 else values
    v.store(memory, at, stored, count)
    return v.from_bfloat16(stored) if memory.dtype == uint16 else values


class _Strip:
    """A run down some rows of the same channels. What depends on the channels alone is done before and after it."""

    def __init__(self) -> None:
        self._ahead = builder().block
        self.afterwards: list[Callable[[], None]] = []

    def ahead(self, make: Callable[[], Any]) -> Any:
        with builder().goto_block(self._ahead):
            return make()


class Spot(NamedTuple):
    """Up to 16 channels of one row, from `channel` on."""

    row: Any
    channel: Value
    channels: Value
    whole: bool = False
    """Whether the channels are known to be a multiple of 16."""
    strip: _Strip | None = None

    @property
    def lanes_left(self) -> Value | None:
        return None if self.whole else self.channels - self.channel

    @property
    def inside(self) -> Value:
        return v.lane_numbers(WIDTH) < (WIDTH if self.whole else self.lanes_left)

    def read(self, matrix: Memory) -> Value:
        return read_floats(matrix, self.row * self.channels + self.channel, self.lanes_left)

    def write(self, matrix: Memory, values: Value) -> Value:
        return write_floats(matrix, self.row * self.channels + self.channel, values, self.lanes_left)

    def store(self, matrix: Memory, integers: Value) -> None:
        v.store(matrix, self.row * self.channels + self.channel, v.convert(integers, matrix.dtype), self.lanes_left)

    def of_channels(self, table: Memory, row: Any = 0) -> Value:
        """These channels in a row of a table with a column per channel."""
        spot = self._replace(row=row)
        is_straight = self.whole or AVX512  # elsewhere a short read branches
        return self.strip.ahead(lambda: spot.read(table)) if self.strip and is_straight else spot.read(table)

    def _first_byte(self) -> Value:
        return self.row * ((self.channels + 7) >> 3) + (self.channel >> 3)

    def write_bits(self, mask: Memory, truths: Value) -> None:
        """In the format of `fastbin.ops.bits`."""
        word, at = v.to_bits(truths), self._first_byte()
        if self.whole:
            v.write(v.pointer(v.advance(mask, at), uint16), 0, word)
            return
        v.write(mask, at, v.convert(word, uint8))
        with when(self.channels - self.channel > 8):
            v.write(mask, at + 1, v.convert(word >> 8, uint8))

    def read_bits(self, mask: Memory) -> Value:
        at = self._first_byte()
        if self.whole:
            return v.from_bits(v.read(v.pointer(v.advance(mask, at), uint16)), WIDTH)
        low, high = (
            v.convert(v.read(mask, place), uint64)
            for place in (at, v.select(self.channels - self.channel > 8, at + 1, at))
        )
        return v.from_bits(low | high << 8, WIDTH)


def along_row(row: Any, channels: Value, whole: bool = False) -> Iterator[Spot]:
    for channel in span(0, channels, WIDTH):
        yield Spot(row, channel, channels, whole)


class Matrix(NamedTuple):
    """A tensor's rows, shared out among tasks by its shape alone, so that sums do not depend on the cores."""

    rows: Any
    channels: Any
    task_rows: Any
    whole: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Matrix":
        channels = tensor.shape[1]
        return cls(
            tensor.numel() // channels,
            channels,
            max(_TASK_ELEMENTS // channels, _FEWEST_TASK_ROWS),
            channels % WIDTH == 0,
        )

    @property
    def tasks(self) -> Any:
        return ceil_div(self.rows, self.task_rows)

    def own_rows(self, task: Value) -> tuple[Value, Value]:
        return task * self.task_rows, v.minimum((task + 1) * self.task_rows, self.rows)

    def spots(self, task: Value) -> Iterator[Spot]:
        first, last = self.own_rows(task)
        height = v.maximum(_STRIP_ELEMENTS // self.channels, _FEWEST_STRIP_ROWS)
        for top in span(first, last, height):
            for spot in along_row(top, self.channels, self.whole):
                strip = _Strip()
                for row in span(top, v.minimum(top + height, last)):
                    yield spot._replace(row=row, strip=strip)
                for finish in strip.afterwards:
                    finish()


def padded(channels: Any) -> Any:
    return ceil_div(channels, WIDTH) * WIDTH


class ChannelSums:
    """A task's sums for each channel, in a tensor from `allocate`."""

    def __init__(self, partials: Memory, task: Value, planes: int, channels: Value) -> None:
        self._width = padded(channels)
        self._own = v.advance(partials, task * planes * self._width)
        for at in span(0, planes * self._width, WIDTH):
            v.store(self._own, at, v.zeros(float32, WIDTH))

    def get(self, plane: int, spot: Spot) -> Value:
        """The sums as they stood when the spot's strip began."""
        if spot.strip is not None:
            return spot.strip.ahead(lambda: self.get(plane, spot._replace(strip=None)))
        return v.load(self._own, plane * self._width + spot.channel, WIDTH)

    def set(self, plane: int, spot: Spot, sums: Value) -> None:
        v.store(self._own, plane * self._width + spot.channel, sums)

    def add(self, plane: int, spot: Spot, terms: Value) -> None:
        assert spot.strip is not None
        total, alone = spot.strip.ahead(lambda: Variable(v.zeros(float32, WIDTH))), spot._replace(strip=None)
        total.value += terms
        spot.strip.afterwards.append(lambda: self.set(plane, alone, self.get(plane, alone) + total.value))

    @staticmethod
    def allocate(tasks: int, planes: int, channels: int) -> Tensor:
        return torch.empty((tasks, planes, padded(channels)), dtype=torch.float32, device="cpu")

    @staticmethod
    def merged(partials: Tensor, channels: int) -> Tensor:
        """[planes, channels]."""
        return (partials if partials.shape[2] == channels else partials[:, :, :channels]).sum(0)


def covers(*tensors: Tensor | None) -> bool:
    """Whether these are all of a type that the kernels read, and none is empty."""
    return all(tensor is None or (tensor.dtype in FLOATS and tensor.is_cpu and tensor.numel()) for tensor in tensors)


def covers_channels(channels: int, *vectors: Tensor | None) -> bool:
    """`covers`, for vectors that must have a number for each channel: nothing else keeps a kernel within them."""
    return covers(*vectors) and all(vector is None or vector.shape[-1:] == (channels,) for vector in vectors)


def dense(tensor: Any) -> Any:
    """The tensor, if any, as the kernels read it: images channels-last, and all else contiguous."""
    if tensor is None:
        return None
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor.contiguous()


def allocate(shape: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, memory_format=torch.channels_last, device="cpu")


def allocate_bits(matrix: Matrix) -> Tensor:
    return torch.empty((matrix.rows, ceil_div(matrix.channels, 8)), dtype=torch.uint8, device="cpu")


def laid_out_like(result: Tensor, x: Tensor) -> Tensor:
    return result if x.stride(1) == 1 else result.contiguous()
