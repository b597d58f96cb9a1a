"""The stem's 3x3, stride 2 max-pool, taken before BatchNorm. `fastbin.ops.pool` says why that is the same."""

import itertools
from typing import Any, NamedTuple

import torch
from numba.core.types import float32, int32
from torch import Tensor

from fastbin.kernels.cpu import vectors as v
from fastbin.kernels.cpu.tracing import Memory, Value
from fastbin.kernels.cpu.training.launch import Variable, span, traced
from fastbin.kernels.cpu.training.layout import (
    WIDTH,
    allocate,
    along_row,
    covers,
    covers_channels,
    dense,
    laid_out_like,
)
from fastbin.kernels.cpu.training.norm import gain_of, standardized, statistics_term
from fastbin.kernels.launch import ceil_div


class _Shape(NamedTuple):
    images: Any
    channels: Any
    height: Any
    width: Any
    whole: bool = False

    @classmethod
    def of(cls, x: Tensor) -> "_Shape":
        images, channels, height, width = x.shape
        return cls(images, channels, height, width, channels % WIDTH == 0)

    @property
    def pooled(self) -> "_Shape":
        return self._replace(height=ceil_div(self.height, 2), width=ceil_div(self.width, 2))

    def pixel(self, image: Value, y: Value, x: Value) -> Value:
        return (image * self.height + y) * self.width + x


@traced
def _pool(line: Value, shape: _Shape, x: Memory, weight: Memory, pooled: Memory, winners: Memory) -> None:
    image, out_y = line // shape.pooled.height, line % shape.pooled.height
    for out_x in span(0, shape.pooled.width):
        # A tap beyond the edge repeats its neighbour, which it cannot beat.
        ys, xs = (
            [v.minimum(v.maximum(2 * centre + tap, 0), size - 1) for tap in (-1, 0, 1)]
            for centre, size in ((out_y, shape.height), (out_x, shape.width))
        )
        for spot in along_row(line * shape.pooled.width + out_x, shape.channels, shape.whole):
            gain = spot.of_channels(weight)
            direction = v.select(gain > 0.0, 1.0, v.select(gain < 0.0, -1.0, 0.0))
            for number, (tap_y, tap_x) in enumerate(itertools.product(ys, xs)):
                value = spot._replace(row=shape.pixel(image, tap_y, tap_x)).read(x)
                tap = v.splat(v.convert(3 * (tap_y + 1 - 2 * out_y) + tap_x + 1 - 2 * out_x, int32), WIDTH)
                if number == 0:
                    best, winner = value, tap
                wins = (value * direction > best * direction) | (value != value)
                best, winner = v.select(wins, value, best), v.select(wins, tap, winner)
            spot.write(pooled, best)
            spot.store(winners, winner)


@traced
def _unpool(
    line: Value, shape: _Shape, upstream: Memory, winners: Memory, x: Memory, statistics: Memory, weight: Memory,
    sums: Memory | None, gradient: Memory,
) -> None:  # fmt: skip
    image, in_y, pooled = line // shape.height, line % shape.height, shape.pooled
    for in_x in span(0, shape.width):
        for spot in along_row(line * shape.width + in_x, shape.channels, shape.whole):
            total = Variable(v.zeros(float32, WIDTH))
            for out_y in span(in_y >> 1, v.minimum(((in_y + 1) >> 1) + 1, pooled.height)):
                for out_x in span(in_x >> 1, v.minimum(((in_x + 1) >> 1) + 1, pooled.width)):
                    window = spot._replace(row=pooled.pixel(image, out_y, out_x))
                    tap = 3 * (in_y + 1 - 2 * out_y) + in_x + 1 - 2 * out_x
                    total.value += v.select(window.read(winners) == tap, window.read(upstream), 0.0)
            if sums is not None:
                term = statistics_term(
                    spot, standardized(spot, x, statistics), sums, shape.images * shape.height * shape.width
                )
                total.value -= gain_of(spot, statistics, weight) * term
            spot.write(gradient, total.value)


def pool_extremes(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor] | None:
    if not (covers(x) and covers_channels(x.shape[1], weight)):
        return None
    shape = _Shape.of(x)
    pooled, winners = allocate(shape.pooled[:4], x.dtype), allocate(shape.pooled[:4], torch.int8)
    _pool(shape.images * shape.pooled.height, shape, dense(x), dense(weight), pooled, winners)
    return laid_out_like(pooled, x), winners


def unpool(
    upstream: Tensor, winners: Tensor, x: Tensor, statistics: Tensor, weight: Tensor, sums: Tensor | None
) -> Tensor | None:
    if not (winners.numel() and covers(upstream, x, statistics, weight, sums)):
        return None
    shape, gradient = _Shape.of(x), allocate(x.shape, x.dtype)
    _unpool(shape.images * shape.height, shape, *map(dense, (upstream, winners, x, statistics, weight, sums)), gradient)
    return laid_out_like(gradient, x)
