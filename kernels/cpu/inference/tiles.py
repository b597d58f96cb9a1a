"""Where a tile of pixels and channels lies in the engine's channels-last buffers."""

from typing import Any, NamedTuple

from fastbin.kernels.cpu import vectors as v
from fastbin.kernels.cpu.tracing import Memory, Value


class Pixels(NamedTuple):
    """A buffer, and for each output pixel the int32 position in it of that pixel's first element.

    The table stands for strides, borders and broadcasting alike. It repeats its last pixel to fill the last tile.
    """

    memory: Any
    positions: Any


class Tile(NamedTuple):
    """The `rows` pixels and `lanes` channels that a kernel is working on."""

    rows: int
    lanes: int
    number: Value
    """Counts tiles along the pixels."""
    block: Value
    """Counts tiles along the channels."""

    @property
    def channel(self) -> Value:
        return self.block * self.lanes

    def per_channel(self, numbers: Memory) -> Value:
        return v.load(numbers, self.channel, self.lanes)

    def per_pixel(self, numbers: Memory) -> Value:
        return v.column(numbers, self.number * self.rows, 1, self.rows)

    def places(self, pixels: Pixels, further: Any) -> list[Memory]:
        """A pointer for each row: `further` elements past the start of its pixel."""
        memory, positions = v.advance(pixels.memory, further), v.advance(pixels.positions, self.number * self.rows)
        return [v.advance(memory, v.read(positions, row)) for row in range(self.rows)]

    def load(self, pixels: Pixels, count: Value | None = None) -> Value:
        return v.stack([v.load(place, 0, self.lanes, count) for place in self.places(pixels, self.channel)])

    def store(self, pixels: Pixels, values: Value, count: Value | None = None) -> None:
        for row, place in enumerate(self.places(pixels, self.channel)):
            v.store(place, 0, v.row(values, row), count)
