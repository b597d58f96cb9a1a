"""The gradient of a convolution's weights, for inputs of two levels.

A table holds one filter's upstream gradient at one pixel of eight images, and those images' inputs index it.
A task owns 16 filters and some of the pixels, so no sum depends on the number of cores.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from numba.core.types import float32, int32
from torch import Tensor

from fastbin.kernels.cpu import vectors as v
from fastbin.kernels.cpu.tracing import Memory, Value
from fastbin.kernels.cpu.training import tables
from fastbin.kernels.cpu.training.launch import span, traced
from fastbin.kernels.cpu.training.layout import WIDTH, Spot, along_row, covers, dense
from fastbin.kernels.cpu.training.tables import OCTET, PAIRS, TILE_ROWS
from fastbin.kernels.cpu.training.window import Axis, axes_of, integers, over_pixels
from fastbin.kernels.launch import ceil_div

_CHUNK = 48  # places whose tables stay in the L1 cache
_ENOUGH_TASKS, _FEWEST_TASK_CHUNKS = 32, 8
_PACKED_PIXELS = 64


class TwoLevels(NamedTuple):
    """An input stands for scale * `high` from its `threshold` on, and for scale * `low` below it."""

    low: Any
    high: Any
    scale: Any
    threshold: Any
    """One for each channel."""


class _Inputs(NamedTuple):
    indices: Any
    """[blocks of channels, octets of images, pixels, lanes]."""
    images: Any
    octets: Any
    pixels: Any
    channels: Any


@traced
def _pack_inputs(task: Value, source: Memory, threshold: Memory, inputs: _Inputs, *, lanes: int, whole: bool) -> None:
    runs = ceil_div(inputs.pixels, _PACKED_PIXELS)
    octet, first = task // runs, task % runs * _PACKED_PIXELS
    # An image past the batch has no gradient, so any may stand in for it.
    starts = [v.minimum(octet * OCTET + term, inputs.images - 1) * inputs.pixels for term in range(OCTET)]
    for pixel in span(first, v.minimum(first + _PACKED_PIXELS, inputs.pixels)):
        for channel in span(0, ceil_div(inputs.channels, lanes) * lanes, WIDTH):
            spots = [Spot(start + pixel, channel, inputs.channels, whole) for start in starts]
            least = spots[0].of_channels(threshold)
            at = ((channel // lanes * inputs.octets + octet) * inputs.pixels + pixel) * lanes + channel % lanes
            v.store(inputs.indices, at, tables.make_indices([spot.read(source) >= least for spot in spots]))


class _Chunks(NamedTuple):
    """A place is an output pixel of an octet of images. The chunks of places repeat with every `octets` octets."""

    octets: Any
    total: Any
    places: Any
    """For each place its octet and pixel."""
    bounds: Any
    """Each chunk's first place, and then the end."""
    step_bounds: Any
    """The first step of each chunk's taps, and then the end."""
    steps: Any


@functools.lru_cache(maxsize=256)
def _plan_chunks(rows: Axis, columns: Axis, lanes: int, all_octets: int) -> _Chunks:
    pixels = rows.outputs * columns.outputs
    octets = ceil_div(all_octets, ceil_div(all_octets, max(_CHUNK // pixels, 1)))
    tapped = over_pixels(rows.tapped() * columns.inputs, columns.tapped(), np.add)
    inside = over_pixels(rows.inside(), columns.inside(), np.logical_and)
    octet, pixel = np.indices((octets, pixels)).reshape(2, -1)
    bounds = np.linspace(0, len(pixel), ceil_div(len(pixel), _CHUNK) + 1).round().astype(int)
    place, tap = np.nonzero(inside[pixel])
    chunk = np.searchsorted(bounds, place, "right") - 1
    sums = chunk * inside.shape[1] + tap
    in_indices = octet[place] * rows.inputs * columns.inputs + tapped[pixel[place], tap]
    steps = np.stack([(place - bounds[chunk]) * TILE_ROWS * WIDTH, in_indices * lanes], 1)
    step_bounds = np.cumsum([0, *np.bincount(sums, minlength=(len(bounds) - 1) * inside.shape[1])])
    return _Chunks(
        octets, len(bounds) - 1, integers(np.stack([octet, pixel], 1)), integers(bounds), integers(step_bounds),
        integers(steps[np.argsort(sums, kind="stable")]),
    )  # fmt: skip


class _Upstream(NamedTuple):
    data: Any
    pixels: Any
    filters: Any


def _pair_images(
    pairs: Memory,
    upstream: _Upstream,
    images: Value,
    first_filter: Value,
    first_octet: Value,
    places: Memory,
    count: Value,
) -> None:
    """[places, 4, 16 filters], each lane the gradients of two images."""
    for place in span(0, count):
        octet, pixel = first_octet + v.read(places, 2 * place), v.read(places, 2 * place + 1)
        terms = []
        for image in (octet * OCTET + term for term in range(OCTET)):
            at = (v.minimum(image, images - 1) * upstream.pixels + pixel) * upstream.filters + first_filter
            terms.append(v.load(upstream.data, at, WIDTH, v.select(image < images, upstream.filters - first_filter, 0)))
        for pair in range(PAIRS):
            v.store(pairs, (place * PAIRS + pair) * WIDTH, tables.paired(*terms[2 * pair : 2 * pair + 2]))


@traced
def _weight_gradient(
    task: Value, upstream: _Upstream, inputs: _Inputs, levels: TwoLevels, chunks: _Chunks, taps: Value, splits: Value,
    gradient: Memory, *, lanes: int,
) -> None:  # fmt: skip
    blocks = ceil_div(upstream.filters, WIDTH)
    split, first_filter = task // blocks, task % blocks * WIDTH
    filters, width = v.minimum(upstream.filters - first_filter, WIDTH), ceil_div(inputs.channels, lanes) * lanes
    sums = tables.stack_room(float32)  # [2 halves of the filters, blocks of channels, taps, 8, lanes]
    pairs, own = tables.stack_room(int32, _CHUNK * PAIRS * WIDTH), tables.stack_room(int32, _CHUNK * TILE_ROWS * WIDTH)

    def tile_of(half: Value, channel: Value, tap: Value) -> Memory:
        return v.advance(sums, (half * width + channel * TILE_ROWS) * taps + tap * TILE_ROWS * lanes)

    for at in span(0, WIDTH * taps * width, WIDTH):
        v.store(sums, at, v.zeros(float32, WIDTH))
    total = inputs.octets // chunks.octets * chunks.total
    for number in span(split * total // splits, (split + 1) * total // splits):
        first_octet, chunk = number // chunks.total * chunks.octets, number % chunks.total
        first = v.read(chunks.bounds, chunk)
        count, places = v.read(chunks.bounds, chunk + 1) - first, v.advance(chunks.places, 2 * first)
        _pair_images(pairs, upstream, inputs.images, first_filter, first_octet, places, count)
        for half in span(0, filters, TILE_ROWS):
            patterns = tables.level_patterns([(levels.low, levels.high)] * OCTET)
            for place in span(0, count):
                for row in range(TILE_ROWS):
                    terms = [v.read(pairs, (place * PAIRS + pair) * WIDTH + half + row) for pair in range(PAIRS)]
                    v.store(own, (place * TILE_ROWS + row) * WIDTH, tables.make_table(terms, patterns))
            starts = [v.advance(own, row * WIDTH) for row in range(TILE_ROWS)]
            for channel in span(0, width, lanes):
                indices = v.advance(inputs.indices, (channel * inputs.octets + first_octet * lanes) * inputs.pixels)
                for tap in span(0, taps):
                    bounds = (v.read(chunks.step_bounds, chunk * taps + tap + end) for end in (0, 1))
                    tile, steps = tile_of(half, channel, tap), tables.Steps(chunks.steps, *bounds)
                    before = [v.load(tile, row * lanes, lanes) for row in range(TILE_ROWS)]
                    v.store_rows(tile, 0, lanes, v.stack(tables.add_lookups(before, starts, indices, steps)))
    for line in span(0, filters):
        for tap in span(0, taps):
            for spot in along_row((split * upstream.filters + first_filter + line) * taps + tap, inputs.channels):
                tile = tile_of(line - line % TILE_ROWS, spot.channel - spot.channel % lanes, tap)
                at = line % TILE_ROWS * lanes + spot.channel % lanes
                spot.write(gradient, v.load(tile, at, WIDTH) * levels.scale)


def weight_gradient(
    upstream: Tensor, source: Tensor, levels: TwoLevels, geometry: list[int], shape: list[int]
) -> Tensor | None:
    """Channels-last and in bfloat16, like `upstream`; None for any convolution that it does not cover."""
    filters, channels, *window = shape
    axes, lanes = axes_of(geometry, source.shape[2:], upstream.shape[2:], window), tables.tile_lanes(channels)
    taps, blocks = window[0] * window[1], ceil_div(channels, lanes)
    if not (tables.AVAILABLE and axes and upstream.dtype == torch.bfloat16):
        return None
    if WIDTH * taps * blocks * lanes > tables.STACK_WORDS or not (source.dtype == torch.int8 or covers(source)):
        return None
    images, pixels = source.shape[0], source.shape[2] * source.shape[3]
    chunks = _plan_chunks(*axes, lanes, ceil_div(images, OCTET))
    periods = ceil_div(images, OCTET * chunks.octets)
    indices = torch.empty((blocks, periods * chunks.octets, pixels, lanes), dtype=torch.int32, device="cpu")
    inputs = _Inputs(indices, images, indices.shape[1], pixels, channels)
    _pack_inputs(
        inputs.octets * ceil_div(pixels, _PACKED_PIXELS),
        dense(source),
        levels.threshold,
        inputs,
        lanes=lanes,
        whole=channels % lanes == 0,
    )
    owners = ceil_div(filters, WIDTH)
    splits = max(min(_ENOUGH_TASKS // owners, periods * chunks.total // _FEWEST_TASK_CHUNKS), 1)
    parts = torch.empty(
        (splits, filters, *window, channels), dtype=torch.float32 if splits > 1 else torch.bfloat16, device="cpu"
    )
    given = _Upstream(dense(upstream), upstream.shape[2] * upstream.shape[3], filters)
    _weight_gradient(owners * splits, given, inputs, levels, chunks, taps, splits, parts, lanes=lanes)
    return (parts.sum(0).bfloat16() if splits > 1 else parts[0]).permute(0, 3, 1, 2)
