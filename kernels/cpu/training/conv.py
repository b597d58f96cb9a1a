"""The forward product of two-level inputs and signs, by XOR and popcount. It is exact, padding included.

With u for an input's bit, 0 in the padding, the sum of u * weight is the number of positive weights less the number
of bits that differ. The input's low level adds a term that depends only on which taps are inside the image.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from numba.core.types import float32, int32, int64
from torch import Tensor

from fastbin.kernels.cpu import vectors as v
from fastbin.kernels.cpu.control import when
from fastbin.kernels.cpu.target import LANES, REGISTERS
from fastbin.kernels.cpu.tracing import Memory, Value
from fastbin.kernels.cpu.training.launch import Variable, span, traced
from fastbin.kernels.cpu.training.layout import (
    FLOATS,
    WIDTH,
    allocate,
    covers_channels,
    dense,
    read_floats,
    write_floats,
)
from fastbin.kernels.cpu.training.window import Axis, axes_of, integers, over_pixels
from fastbin.kernels.launch import ceil_div

_WORD = 32
_TILE_ROWS = 4
_TASK_PIXELS = 256
_BELOW, _LOW = range(2)


class _Filters(NamedTuple):
    words: Any
    """[blocks of filters, taps, words, lanes]."""
    tap_sums: Any
    """[taps, filters], to whole blocks."""
    total: Any
    channels: Any
    taps: Any


@traced
def _pack_filters(block: Value, codes: Memory, filters: _Filters, misfits: Memory, *, lanes: int) -> None:
    words, differs = ceil_div(filters.channels, _WORD), Variable(v.scalar(0))
    for own in span(block * lanes, v.minimum((block + 1) * lanes, filters.total)):
        for tap in span(0, filters.taps):
            positives, negatives = Variable(v.scalar(0)), Variable(v.scalar(0))
            for word in span(0, words):
                at = (own * filters.taps + tap) * filters.channels + word * _WORD
                signs = v.load(codes, at, _WORD, filters.channels - word * _WORD)
                positive, negative = (v.convert(v.to_bits(signs == sign), int64) for sign in (1, -1))
                v.write(filters.words, ((block * filters.taps + tap) * words + word) * lanes + own % lanes, positive)
                positives.value += v.popcount(positive)
                negatives.value += v.popcount(negative)
            differs.value |= (positives.value + negatives.value) ^ filters.channels
            row = tap * ceil_div(filters.total, lanes) * lanes
            v.write(filters.tap_sums, row + own, positives.value - negatives.value)
    with when(differs.value != 0):
        v.write(misfits, 0, 1)


class _Plan(NamedTuple):
    """The bits lie in images with a halo of zeros. A task takes some tiles of a group of images."""

    top: Any
    left: Any
    height: Any
    width: Any
    images: Any
    places: Any
    """For each output pixel of a group: its first word, and its kind of border."""
    place_count: Any
    task_places: Any
    steps: Any
    step_count: Any


@functools.lru_cache(maxsize=256)
def _plan(rows: Axis, columns: Axis, words: int) -> tuple[_Plan, Tensor]:
    """And for each kind of border, 1 for the taps that are inside."""
    height, width = (max(int(axis.tapped().max()) + 1, axis.inputs) + axis.before for axis in (rows, columns))
    tapped = over_pixels((rows.tapped() + rows.before) * width, columns.tapped() + columns.before, np.add) * words
    inside = over_pixels(rows.inside(), columns.inside(), np.logical_and)
    borders, kinds = np.unique(inside, axis=0, return_inverse=True)
    images = max(_TASK_PIXELS // 2 // len(tapped), 1)
    image, pixel = np.indices((images, len(tapped))).reshape(2, -1)
    places = np.stack([image * height * width * words + tapped[pixel, 0], kinds.ravel()[pixel]], 1)
    share = ceil_div(len(places), ceil_div(len(places), _TASK_PIXELS) * _TILE_ROWS) * _TILE_ROWS
    steps = (tapped[0, :, None] + np.arange(words)).ravel()
    plan = _Plan(
        rows.before, columns.before, height, width, images, integers(places), len(places), share,
        integers(steps), len(steps),
    )  # fmt: skip
    return plan, torch.from_numpy(borders).float()


class _Codes(NamedTuple):
    high: Any
    """The code whose bit is set."""
    data: Any
    channels: Any
    height: Any
    width: Any


@traced
def _pack_inputs(image: Value, codes: _Codes, plan: _Plan, bits: Memory, seen: Memory, *, lanes: int) -> None:
    words, found = ceil_div(codes.channels, _WORD), [Variable(v.scalar(0)) for _ in (_BELOW, _LOW)]
    for y in span(0, codes.height):
        for x in span(0, codes.width):
            pixel = ((image * codes.height + y) * codes.width + x) * codes.channels
            padded = ((image * plan.height + y + plan.top) * plan.width + x + plan.left) * words
            for word in span(0, words):
                count = v.scalar(lanes) if lanes else v.minimum(codes.channels - word * _WORD, _WORD)
                own = v.load(codes.data, pixel + word * _WORD, lanes or _WORD, None if lanes else count)
                high, low, below = (
                    v.convert(v.to_bits(own == codes.high - step), int64) & (1 << count) - 1 for step in range(3)
                )
                v.write(bits, padded + word, high)
                found[_LOW].value |= low
                found[_BELOW].value |= below
    for which, flags in enumerate(found):
        with when(flags.value != 0):
            v.write(seen, which, 1)


class _Epilogue(NamedTuple):
    """out = factor * (offset - gap * differing bits) + bias."""

    offsets: Any
    gap: Any
    factor: Any
    bias: Any


@traced
def _convolve(
    task: Value, bits: Memory, filters: _Filters, plan: _Plan, epilogue: _Epilogue, out: Memory, pixels: Value,
    *, lanes: int, whole: bool,
) -> None:  # fmt: skip
    shares, width = ceil_div(plan.place_count, plan.task_places), ceil_div(filters.total, lanes) * lanes
    group, first = task // shares, task % shares * plan.task_places
    last = v.minimum(v.minimum(first + plan.task_places, plan.place_count), pixels - group * plan.place_count)
    own = v.advance(bits, group * plan.images * plan.height * plan.width * ceil_div(filters.channels, _WORD))
    for column in span(0, filters.total, lanes):
        words, count = v.advance(filters.words, column * plan.step_count), None if whole else filters.total - column
        for tile in span(first, last, _TILE_ROWS):
            places = [v.minimum(tile + row, last - 1) for row in range(_TILE_ROWS)]  # a short tile repeats its end
            starts = [v.advance(own, v.read(plan.places, 2 * place)) for place in places]
            differing = [Variable(v.zeros(int32, lanes)) for _ in places]
            for step in span(0, plan.step_count):
                weights, at = v.load(words, step * lanes, lanes), v.read(plan.steps, step)
                for total, start in zip(differing, starts, strict=True):
                    total.value += v.popcount(weights ^ v.read(start, at))
            factor = read_floats(epilogue.factor, column, count, lanes)
            for place, total in zip(places, differing, strict=True):
                offset = v.load(epilogue.offsets, v.read(plan.places, 2 * place + 1) * width + column, lanes)
                result = v.fma(v.convert(total.value, float32), -epilogue.gap, offset) * factor
                if epilogue.bias is not None:
                    result += read_floats(epilogue.bias, column, count, lanes)
                write_floats(out, (group * plan.place_count + place) * filters.total + column, result, count)


def _tile_lanes(filters: int) -> int:
    most = max(REGISTERS // (2 * _TILE_ROWS) * LANES // WIDTH, 1)
    registers = ceil_div(filters, WIDTH)
    return WIDTH * ceil_div(registers, ceil_div(registers, most))


def convolve_bits(
    codes: Tensor, high: int, zero: int, weight_codes: Tensor, factor: Tensor, bias: Tensor | None,
    geometry: list[int], size: list[int], dtype: torch.dtype,
) -> Tensor | None:  # fmt: skip
    """Each filter's `factor` times the sum of (code - zero) * weight code, plus `bias`, channels-last.

    The codes are from `high` - 2 to `high`. The result is None if they take all three values, if the weight codes
    are not -1 and 1, or if the convolution is grouped.
    """
    count, channels, *window = weight_codes.shape
    axes = axes_of(geometry, codes.shape[2:], size, window)
    if axes is None or dtype not in FLOATS or factor.dtype != torch.float32 or not covers_channels(count, factor, bias):
        return None
    taps, words, lanes = window[0] * window[1], ceil_div(channels, _WORD), _tile_lanes(count)
    blocks, (plan, borders) = ceil_div(count, lanes), _plan(*axes, words)
    packed = torch.empty((blocks, taps, words, lanes), dtype=torch.int32, device="cpu")
    filters = _Filters(packed, factor.new_zeros((taps, blocks * lanes)), count, channels, taps)
    misfits, seen = packed.new_zeros(1), packed.new_zeros(2)
    _pack_filters(blocks, dense(weight_codes), filters, misfits, lanes=lanes)
    if misfits.item():
        return None
    images = codes.shape[0]
    whole_lanes = WIDTH if channels == WIDTH else 0 if channels % _WORD else _WORD  # 0 reads under a mask
    bits = packed.new_zeros((images, plan.height, plan.width, words))
    _pack_inputs(images, _Codes(high, dense(codes), *codes.shape[1:]), plan, bits, seen, lanes=whole_lanes)
    has_below, has_low = seen.tolist()
    if has_below and has_low:
        return None
    gap = 2.0 if has_below else 1.0
    shares = borders[:, :, None] * (high - gap - zero) + gap / 2
    offsets = (shares * filters.tap_sums).sum(1) + gap / 2 * taps * channels
    out = allocate((images, count, *size), dtype)
    tasks = ceil_div(images, plan.images) * ceil_div(plan.place_count, plan.task_places)
    epilogue = _Epilogue(offsets, gap, factor, dense(bias))
    _convolve(
        tasks, bits, filters, plan, epilogue, out, images * size[0] * size[1], lanes=lanes, whole=count % lanes == 0
    )
    return out
