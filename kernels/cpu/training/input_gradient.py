"""The gradient of a convolution's input, for weights that are each filter's scale times a sign.

A task makes the tables of a band of the upstream gradient, one for every eight filters of a pixel, and the weights'
signs index them.
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from numba.core.types import float32, int32
from torch import Tensor

from fastbin.kernels.cpu import vectors as v
from fastbin.kernels.cpu.control import when
from fastbin.kernels.cpu.tracing import Memory, Value
from fastbin.kernels.cpu.training import tables
from fastbin.kernels.cpu.training.launch import Variable, span, traced
from fastbin.kernels.cpu.training.layout import WIDTH, Spot, allocate, dense, write_floats
from fastbin.kernels.cpu.training.tables import OCTET, PAIRS, TILE_ROWS
from fastbin.kernels.cpu.training.window import Axis, axes_of, integers
from fastbin.kernels.launch import ceil_div

_BAND_PIXELS = 256  # enough to repay reading the weights; more would only leave the cache


class _Filters(NamedTuple):
    indices: Any
    """[blocks of inputs, octets of filters, taps, lanes]."""
    patterns: Any
    """[octets of filters, 4, 16]."""
    inputs: Any
    octets: Any
    taps: Any


@traced
def _pack_filters(octet: Value, weight: Memory, filters: _Filters, misfits: Memory, *, lanes: int) -> None:
    starts = [Spot((octet * OCTET + term) * filters.taps, v.scalar(0), filters.inputs) for term in range(OCTET)]
    firsts = [v.splat(v.read(weight, start.row * filters.inputs), WIDTH) for start in starts]
    scales = [v.absolute(v.from_bfloat16(first)) for first in firsts]
    for pair, pattern in enumerate(tables.level_patterns([(-scale, scale) for scale in scales])):
        v.store(filters.patterns, (octet * PAIRS + pair) * WIDTH, pattern)
    differs = Variable(scales[0] != scales[0])
    for tap in span(0, filters.taps):
        for channel in span(0, ceil_div(filters.inputs, lanes) * lanes, WIDTH):
            spots = [start._replace(row=start.row + tap, channel=channel) for start in starts]
            values = [spot.read(weight) for spot in spots]
            for value, scale in zip(values, scales, strict=True):
                differs.value |= (v.absolute(value) != scale) & spots[0].inside
            at = ((channel // lanes * filters.octets + octet) * filters.taps + tap) * lanes + channel % lanes
            v.store(filters.indices, at, tables.make_indices([value > 0.0 for value in values]))
    with when(v.to_bits(differs.value) != 0):
        v.write(misfits, 0, 1)


class _Band(NamedTuple):
    """A task's share: some lines of one image, or several whole ones. A line is `stride` rows of the input."""

    images: Any
    lines: Any
    per_image: Any
    top: Any
    left: Any
    """Where its tables begin in the upstream gradient, from its first line on."""
    height: Any
    width: Any
    plane: Any
    """The tables of one octet of filters: an odd number, to spread the octets over the cache's sets."""
    places: Any
    """For each place in a phase: its first table, and its image, row and column in the band."""
    place_count: Any
    phases: Any
    """For each phase of the stride: its row, its column, and its first and last step."""
    phase_count: Any
    steps: Any


def _phase_taps(axis: Axis) -> list[list[tuple[int, int]]]:
    """For each phase, the taps that reach it, each with its distance to the upstream pixel."""
    lines = ceil_div(axis.inputs, axis.stride)
    reach = [[phase + axis.before - tap * axis.dilation for tap in range(axis.taps)] for phase in range(axis.stride)]
    shifts = [[(tap, at // axis.stride) for tap, at in enumerate(own) if at % axis.stride == 0] for own in reach]
    return [[(tap, shift) for tap, shift in own if -lines < shift < axis.outputs] for own in shifts]


@functools.lru_cache(maxsize=256)
def _plan_band(rows: Axis, columns: Axis, octets: int, lanes: int, images: int) -> _Band | None:
    row_taps, column_taps = _phase_taps(rows), _phase_taps(columns)
    shifts = [[0, *(shift for own in taps for _, shift in own)] for taps in (row_taps, column_taps)]
    (top, left), (bottom, right) = map(min, shifts), map(max, shifts)
    all_lines, line_length = (ceil_div(axis.inputs, axis.stride) for axis in (rows, columns))
    width = line_length + right - left
    room = (tables.STACK_WORDS // (WIDTH * octets) - 1) // width
    most_lines = min(room - (bottom - top), max(_BAND_PIXELS // line_length, 4 * (bottom - top), 1))
    if most_lines < 1:
        return None
    per_image = ceil_div(all_lines, most_lines)
    lines = ceil_div(all_lines, per_image)
    height = lines + bottom - top
    most_images = min(room // height, _BAND_PIXELS // (lines * line_length), ceil_div(images, 4))
    together = max(most_images, 1) if per_image == 1 else 1
    plane = together * height * width | 1
    image, line, column = np.indices((together, lines, line_length)).reshape(3, -1)
    first_table = ((image * height + line - top) * width + column - left) * WIDTH
    places = np.stack([first_table, image, line * rows.stride, column * columns.stride], 1)
    places = np.pad(places, ((0, -len(places) % TILE_ROWS), (0, 0)), "edge")
    phases = []
    steps: list[tuple[int, int]] = []
    for (phase_y, own_rows), (phase_x, own_columns) in itertools.product(enumerate(row_taps), enumerate(column_taps)):
        first = len(steps)
        for octet, (tap_y, down), (tap_x, across) in itertools.product(range(octets), own_rows, own_columns):
            tap = (octet * rows.taps + tap_y) * columns.taps + tap_x
            steps.append(((octet * plane + down * width + across) * WIDTH, tap * lanes))
        phases.append((phase_y, phase_x, first, len(steps)))
    return _Band(
        together, lines, per_image, top, left, height, width, plane,
        integers(places), len(places), integers(phases), len(phases), integers(steps),
    )  # fmt: skip


class _Images(NamedTuple):
    data: Any
    total: Any
    channels: Any
    height: Any
    width: Any

    def holds(self, image: Value, y: Value, x: Value) -> Value:
        return (image < self.total) & (y >= 0) & (y < self.height) & (x >= 0) & (x < self.width)

    def start_of(self, image: Value, y: Value, x: Value) -> Value:
        return ((image * self.height + y) * self.width + x) * self.channels


def _fill_tables(
    own: Memory, upstream: _Images, filters: _Filters, band: _Band, first_image: Value, first_line: Value
) -> None:
    for image in span(0, band.images):
        for y in span(0, band.height):
            for x in span(0, band.width):
                place = first_image + image, first_line + band.top + y, band.left + x
                pixel = v.advance(own, ((image * band.height + y) * band.width + x) * WIDTH)
                with when(upstream.holds(*place)):
                    source = v.pointer(v.advance(upstream.data, upstream.start_of(*place)), int32)
                    for octet in span(0, filters.octets):
                        pairs = [v.read(source, octet * PAIRS + pair) for pair in range(PAIRS)]
                        patterns = [v.load(filters.patterns, (octet * PAIRS + n) * WIDTH, WIDTH) for n in range(PAIRS)]
                        v.store(pixel, octet * band.plane * WIDTH, tables.make_table(pairs, patterns))
                with when(~upstream.holds(*place)):
                    for octet in span(0, filters.octets):
                        v.store(pixel, octet * band.plane * WIDTH, v.zeros(int32, WIDTH))


@traced
def _input_gradient(
    task: Value,
    upstream: _Images,
    filters: _Filters,
    band: _Band,
    stride: Value,
    gradient: _Images,
    *,
    lanes: int,
    whole: bool,
) -> None:
    own = tables.stack_room(int32)
    first_image, first_line = task // band.per_image * band.images, task % band.per_image * band.lines
    _fill_tables(own, upstream, filters, band, first_image, first_line)
    for channel in span(0, gradient.channels, lanes):
        indices = v.advance(filters.indices, channel * filters.octets * filters.taps)
        for phase in span(0, band.phase_count):
            phase_y, phase_x, first, last = (v.read(band.phases, 4 * phase + field) for field in range(4))
            for tile in span(0, band.place_count, TILE_ROWS):
                places = [v.advance(band.places, 4 * (tile + row)) for row in range(TILE_ROWS)]
                starts = [v.advance(own, v.read(place)) for place in places]
                nothing = [v.zeros(float32, lanes)] * TILE_ROWS
                sums = tables.add_lookups(nothing, starts, indices, tables.Steps(band.steps, first, last))
                for place, total in zip(places, sums, strict=True):
                    image, y, x = (v.read(place, field) for field in (1, 2, 3))
                    pixel = first_image + image, first_line * stride + phase_y + y, phase_x + x
                    with when(gradient.holds(*pixel)):
                        at = gradient.start_of(*pixel) + channel
                        write_floats(gradient.data, at, total, None if whole else gradient.channels - channel)


def input_gradient(upstream: Tensor, weight: Tensor, geometry: list[int], shape: list[int]) -> Tensor | None:
    """Channels-last and in bfloat16, like `upstream` and `weight`; None for any convolution that it does not cover."""
    outputs, inputs, *window = weight.shape
    axes = axes_of(geometry, shape[2:], upstream.shape[2:], window)
    if not (tables.AVAILABLE and axes and upstream.dtype == weight.dtype == torch.bfloat16) or outputs % OCTET:
        return None
    octets, taps, lanes = outputs // OCTET, window[0] * window[1], tables.tile_lanes(inputs)
    band = _plan_band(*axes, octets, lanes, shape[0])
    if band is None:
        return None
    indices = torch.empty((ceil_div(inputs, lanes), octets, taps, lanes), dtype=torch.int32, device="cpu")
    filters = _Filters(indices, indices.new_empty((octets, PAIRS, WIDTH)), inputs, octets, taps)
    misfits = indices.new_zeros(1)
    _pack_filters(octets, dense(weight), filters, misfits, lanes=lanes)
    if misfits.item():
        return None
    gradient, bands = allocate(shape, torch.bfloat16), ceil_div(shape[0], band.images) * band.per_image
    given = _Images(dense(upstream), *upstream.shape)
    _input_gradient(
        bands, given, filters, band, axes[0].stride, _Images(gradient, *shape), lanes=lanes, whole=inputs % lanes == 0
    )
    return gradient
