"""The three products of a convolution with one filter for each channel, in float32 registers."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numba.core.types import float32
from torch import Tensor

from fastbin.kernels.cpu import vectors as v
from fastbin.kernels.cpu.target import LANES
from fastbin.kernels.cpu.tracing import Memory, Value
from fastbin.kernels.cpu.training.launch import Variable, span, traced
from fastbin.kernels.cpu.training.layout import (
    FLOATS,
    WIDTH,
    allocate,
    covers,
    covers_channels,
    dense,
    read_floats,
    write_floats,
)
from fastbin.kernels.cpu.training.window import Axis, axes_of, integers
from fastbin.kernels.launch import ceil_div

_MOST_TAPS = 2**24 // (255 * 128)  # for float32 to hold the sum of codes exactly
_TASK_ELEMENTS = 1 << 15


class _Pairs(NamedTuple):
    """For each position along one direction, pairs of numbers, from `bounds[position]` to the next bound."""

    bounds: Any
    pairs: Any
    total: Any

    def of(self, position: Value) -> Iterator[tuple[Value, Value]]:
        for at in span(v.read(self.bounds, position), v.read(self.bounds, position + 1)):
            yield v.read(self.pairs, 2 * at), v.read(self.pairs, 2 * at + 1)


@functools.lru_cache(maxsize=512)
def _pairs(axis: Axis, by: str) -> _Pairs:
    """By "output" or "input": its taps, and the position at their other end. By "tap": its outputs and inputs."""
    outputs, taps = np.nonzero(axis.inside())
    inputs = axis.tapped()[outputs, taps]
    key, count, pairs = {
        "output": (outputs, axis.outputs, (taps, inputs)),
        "input": (inputs, axis.inputs, (taps, outputs)),
        "tap": (taps, axis.taps, (outputs, inputs)),
    }[by]
    bounds = np.cumsum([0, *np.bincount(key, minlength=count)])
    return _Pairs(integers(bounds), integers(np.stack(pairs, 1)[np.argsort(key, kind="stable")]), count)


class _Images(NamedTuple):
    data: Any
    channels: Any
    height: Any
    width: Any
    zero: Any = None

    def read(self, image: Value, y: Value, x: Value, channel: Value, lanes: int, whole: bool) -> Value:
        at = ((image * self.height + y) * self.width + x) * self.channels + channel
        values = read_floats(self.data, at, None if whole else self.channels - channel, lanes)
        return values if self.zero is None else values - self.zero


@traced
def _gather(
    line: Value, source: _Images, rows: _Pairs, columns: _Pairs, weights: Memory, window_width: Value,
    factor: Memory | None, bias: Memory | None, out: Memory, *, lanes: int, whole: bool,
) -> None:  # fmt: skip
    image, y, channels = line // rows.total, line % rows.total, source.channels
    for x in span(0, columns.total):
        for channel in span(0, channels, lanes):
            total, count = Variable(v.zeros(float32, lanes)), None if whole else channels - channel
            for tap_y, source_y in rows.of(y):
                for tap_x, source_x in columns.of(x):
                    weight = v.load(weights, (tap_y * window_width + tap_x) * channels + channel, lanes, count)
                    total.value = v.fma(
                        source.read(image, source_y, source_x, channel, lanes, whole), weight, total.value
                    )
            if factor is not None:
                total.value *= read_floats(factor, channel, count, lanes)
            if bias is not None:
                total.value += read_floats(bias, channel, count, lanes)
            write_floats(out, (line * columns.total + x) * channels + channel, total.value, count)


@traced
def _weight_gradient(
    task: Value, upstream: _Images, source: _Images, rows: _Pairs, columns: _Pairs, images: Value, task_images: Value,
    partials: Memory, *, lanes: int, whole: bool,
) -> None:  # fmt: skip
    share, tap_y, channels = task // rows.total, task % rows.total, source.channels
    for tap_x in span(0, columns.total):
        for channel in span(0, channels, lanes):
            total = Variable(v.zeros(float32, lanes))
            for image in span(share * task_images, v.minimum((share + 1) * task_images, images)):
                for y, source_y in rows.of(tap_y):
                    for x, source_x in columns.of(tap_x):
                        value = source.read(image, source_y, source_x, channel, lanes, whole)
                        total.value = v.fma(upstream.read(image, y, x, channel, lanes, whole), value, total.value)
            v.store(partials, (task * columns.total + tap_x) * channels + channel, total.value, channels - channel)


def _tiles(channels: int) -> dict[str, Any]:
    registers, most = ceil_div(channels, WIDTH), max(4 * LANES // WIDTH, 1)
    lanes = WIDTH * ceil_div(registers, ceil_div(registers, most))
    return {"lanes": lanes, "whole": channels % lanes == 0}


def _axes(geometry: list[int], shape: Any, size: Any, weight_shape: Any) -> tuple[Axis, Axis] | None:
    *others, groups = geometry
    return axes_of([*others, 1], shape[2:], size, weight_shape[2:]) if groups == shape[1] == weight_shape[0] else None


def _by_tap(weight: Tensor) -> Tensor:
    return weight.flatten(1).T.float().contiguous()


def convolve_codes(
    codes: Tensor, zero: float, weight_codes: Tensor, factor: Tensor, bias: Tensor | None, geometry: list[int],
    size: list[int], dtype: torch.dtype,
) -> Tensor | None:  # fmt: skip
    """Each filter's `factor` times the exact sum of (code - zero) * weight code, plus `bias`. None unless depthwise."""
    axes = _axes(geometry, codes.shape, size, weight_codes.shape)
    if axes is None or dtype not in FLOATS or weight_codes[0].numel() > _MOST_TAPS:
        return None
    if not covers_channels(codes.shape[1], factor, bias):
        return None
    out, source = (
        allocate((*codes.shape[:2], *size), dtype),
        _Images(dense(codes), *codes.shape[1:])._replace(zero=float(zero)),
    )
    _gather(
        len(codes) * size[0], source, *(_pairs(axis, "output") for axis in axes), _by_tap(weight_codes), axes[1].taps,
        factor, dense(bias), out, **_tiles(codes.shape[1]),
    )  # fmt: skip
    return out


def input_gradient(upstream: Tensor, weight: Tensor, geometry: list[int], shape: list[int]) -> Tensor | None:
    """Channels-last, in the dtype of `upstream`. None unless depthwise."""
    axes = _axes(geometry, shape, upstream.shape[2:], weight.shape)
    if axes is None or not covers(upstream):
        return None
    gradient, source = allocate(shape, upstream.dtype), _Images(dense(upstream), *upstream.shape[1:])
    _gather(
        shape[0] * shape[2], source, *(_pairs(axis, "input") for axis in axes), _by_tap(weight), axes[1].taps,
        None, None, gradient, **_tiles(shape[1]),
    )  # fmt: skip
    return gradient


def weight_gradient(
    upstream: Tensor, codes: Tensor, zero: float, geometry: list[int], shape: list[int]
) -> Tensor | None:
    """The sum of upstream * (code - zero) for each weight, in float32. None unless depthwise."""
    axes = _axes(geometry, codes.shape, upstream.shape[2:], shape)
    if axes is None or not covers(upstream):
        return None
    images, task_images = len(codes), max(_TASK_ELEMENTS // upstream[0].numel(), 1)
    partials = upstream.new_empty((ceil_div(images, task_images), *shape[2:], shape[0]), dtype=torch.float32)
    _weight_gradient(
        len(partials) * shape[2], _Images(dense(upstream), *upstream.shape[1:]),
        _Images(dense(codes), *codes.shape[1:])._replace(zero=float(zero)), *(_pairs(axis, "tap") for axis in axes),
        images, task_images, partials, **_tiles(shape[0]),
    )  # fmt: skip
    return partials.sum(0).movedim(-1, 0)[:, None]
