"""Where each feature lies in a thread's workspace, as floats, bytes or bits."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastbin.deploy.cpu.graph import Feature, Window
from fastbin.kernels.cpu.inference.heads import Product
from fastbin.kernels.cpu.inference.steps import Place

CHANNELS_IN_A_WORD: dict[Product, int] = {"bits": 32, "bytes": 4, "floats": 1}
SLACK = 512
"""Bytes after any array that a tile's unused lanes may read."""
_LINE = 64


def aligned(shape: Any, dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line, with slack behind them."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _LINE + SLACK, np.uint8)
    start = -memory.ctypes.data % _LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned(array.shape, array.dtype)
    copy[...] = array
    return copy


@dataclass(eq=False)
class Buffer:
    """One feature in one form, channels-last, inside a border that is never written. Distances are in bytes."""

    feature: Feature
    form: Product
    rule: Any
    fill: float
    border: tuple[int, ...] = (0, 0, 0, 0)
    """Top, left, bottom and right."""
    last_read: int = 0
    channels: int = 0
    """With those that fill up its writer's last tile."""
    is_planar: bool = False
    """Channels-first, as a caller's images usually are."""
    offset: int = 0

    def widen(self, window: Window) -> None:
        geometry = window.geometry
        self.border = tuple(map(max, self.border, (geometry.top, geometry.left, geometry.bottom, geometry.right)))

    @property
    def extent(self) -> tuple[int, int]:
        top, left, bottom, right = self.border
        return top + self.feature.height + bottom, left + self.feature.width + right

    @property
    def pixel_step(self) -> int:
        return 4 if self.is_planar else 4 * -(-self.channels // CHANNELS_IN_A_WORD[self.form])

    @property
    def row_step(self) -> int:
        return self.pixel_step * self.extent[1]

    @property
    def word_step(self) -> int:
        return self.row_step * self.extent[0] if self.is_planar else 4

    @property
    def size(self) -> int:
        return self.row_step * self.extent[0] * (self.channels if self.is_planar else 1)

    @property
    def layout(self) -> Hashable:
        """Buffers may share memory that holds a border, or bits which are never set, only if this is equal."""
        if not any(self.border) and self.form != "bits":
            return None
        return self.form, self.fill, self.border, self.extent, self.channels, self.is_planar

    def place(self, dtype: Any) -> Place:
        return Place(0, self.offset, dtype)

    def corners(self, window: Window, height: int, width: int) -> np.ndarray:
        """[height, width]: where the window of each output pixel starts."""
        geometry, (top, left, _, _) = window.geometry, self.border
        rows = (np.arange(height) * geometry.stride_y + top - geometry.top) * self.row_step
        return rows[:, None] + (np.arange(width) * geometry.stride_x + left - geometry.left) * self.pixel_step

    def taps(self, window: Window) -> np.ndarray:
        """How far from its start each pixel of a window lies, row by row."""
        rows = np.arange(window.height) * window.geometry.dilation_y * self.row_step
        return (rows[:, None] + np.arange(window.width) * window.geometry.dilation_x * self.pixel_step).ravel()


def allocate(buffers: Iterable[Buffer], may_overwrite: dict[Buffer, Buffer]) -> int:
    """Give each buffer its offset, and return the workspace's size. They come in the order in which they are written.

    A buffer takes over the memory that was read last, which is the likeliest to be in the cache.
    """
    regions: list[tuple[Buffer, int]] = []  # the latest buffer in each, and its size
    end = 0
    for buffer in buffers:
        free = [
            (latest, size)
            for latest, size in regions
            if (latest.last_read < buffer.feature.chain.order or latest is may_overwrite.get(buffer))
            and latest.layout == buffer.layout
            and size >= buffer.size
        ]
        if free:
            region = max(free, key=lambda region: (region[0].last_read, -region[1]))
            buffer.offset, regions[regions.index(region)] = region[0].offset, (buffer, region[1])
        else:
            buffer.offset, end = end, end + -(-buffer.size // _LINE) * _LINE
            regions.append((buffer, buffer.size))
    return end + SLACK
