"""What makes a tile of floats: a convolution, a pool or a plain read."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from numba.core.types import float32, int32

from fastbin.kernels.cpu import vectors as v
from fastbin.kernels.cpu.control import accumulate, when
from fastbin.kernels.cpu.inference.tiles import Pixels, Tile
from fastbin.kernels.cpu.target import WORD_POPCOUNT
from fastbin.kernels.cpu.tracing import Memory, Value

Product = Literal["bits", "bytes", "floats"]
"""What a 32-bit word of the input and of a filter holds: 32 channels, 4 or 1."""

_LARGEST_INPUT = 1e30
_TILES_TO_PREFETCH = 4
_WORDS_IN_A_RUN = 255 // 8


def _multiply_add(product: Product, sums: Value, inputs: Value, filters: Value, are_small: bool) -> Value:
    if product == "bits":
        return sums + (v.popcount if WORD_POPCOUNT else v.popcount_bytes)(inputs ^ filters)
    return v.dot_bytes(sums, inputs, filters, are_small) if product == "bytes" else v.fma(inputs, filters, sums)


def _count_in_bytes(first: Value, last: Value, zeros: Value, add_word: Callable) -> Value:
    """Counts stay in bytes for as many words as those can hold."""

    def add_run(run: Value, sums: Value) -> Value:
        start = first + run * _WORDS_IN_A_RUN
        return sums + v.sum_bytes(accumulate(start, v.minimum(start + _WORDS_IN_A_RUN, last), zeros, add_word))

    return accumulate(0, (last - first + _WORDS_IN_A_RUN - 1) // _WORDS_IN_A_RUN, zeros, add_run)


def _first_sums(tile: Tile, product: Product, starts: Pixels | None) -> Value:
    if product == "bytes" and starts is not None:
        return tile.load(starts)
    return v.zeros(float32 if product == "floats" else int32, tile.lanes, tile.rows)


class Convolution(NamedTuple):
    """Exact sums over each pixel's window, for filters that read many channels."""

    product: Product
    source: Pixels
    """Words, with a border of zero words. The positions are those of each window's corner."""
    words: Any
    """int32 [depth]: how far from the corner each word of a window lies."""
    depth: Any
    spans: Any
    """int32 [tiles, 2]: the words that a tile needs. Those before and after lie in the border for all its pixels."""
    filters: Any
    """[blocks, depth, lanes] words."""
    group_starts: Any
    """int32 [blocks]: the first word of a pixel that each block of filters reads. None without groups."""
    starts: Pixels | None
    """What a sum starts from, by the pixel's kind of border: it undoes the zero point and the border's words."""
    per_mismatch: Any
    """For bits, what a pair that differs adds to the sum."""
    are_small: bool
    """For bytes, as `dot_bytes` takes it."""
    prefetches: bool
    """Whether to fetch the next block's filters meanwhile, a part in each tile."""

    def make(self, tile: Tile) -> Value:
        corners = tile.places(self.source, 0 if self.group_starts is None else v.read(self.group_starts, tile.block))
        filters = v.advance(self.filters, tile.block * self.depth * tile.lanes)
        share = tile.lanes // _TILES_TO_PREFETCH
        coming = v.advance(filters, self.depth * (tile.lanes + tile.number % _TILES_TO_PREFETCH * share))

        def add_word(word: Value, sums: Value) -> Value:
            if self.prefetches:
                v.prefetch(coming, word * share)
            distance = v.read(self.words, word)
            inputs = v.stack([v.splat(v.read(corner, distance), 1) for corner in corners])
            weights = v.load(filters, word * tile.lanes, tile.lanes)
            return _multiply_add(self.product, sums, inputs, weights, self.are_small)

        first, last = (v.scalar(v.read(self.spans, 2 * tile.number + end)) for end in (0, 1))
        add_all = _count_in_bytes if self.product == "bits" and not WORD_POPCOUNT else accumulate
        sums = v.convert(add_all(first, last, _first_sums(tile, self.product, self.starts), add_word), float32)
        if self.product == "bits" and self.starts is not None:
            return v.fma(sums, self.per_mismatch, tile.load(self.starts))
        return sums


def _window(tile: Tile, corners: list[Memory], distance: Value) -> Value:
    return v.stack([v.load(corner, distance, tile.lanes) for corner in corners])


class Depthwise(NamedTuple):
    """The same for filters that each read their own channel. A filter's word holds one weight."""

    product: Product
    source: Pixels
    taps: Any
    """int32 [depth]: how many elements from the corner each pixel of a window lies."""
    depth: Any
    filters: Any
    starts: Pixels | None

    def make(self, tile: Tile) -> Value:
        corners = tile.places(self.source, tile.channel)
        filters = v.advance(self.filters, tile.block * self.depth * tile.lanes)

        def add_tap(tap: Value, sums: Value) -> Value:
            inputs = v.convert(_window(tile, corners, v.read(self.taps, tap)), sums.dtype)
            weights = v.load(filters, tap * tile.lanes, tile.lanes)
            return _multiply_add(self.product, sums, inputs, weights, are_small=True)

        return v.convert(accumulate(0, self.depth, _first_sums(tile, self.product, self.starts), add_tap), float32)


class Pool(NamedTuple):
    """The largest float of each window, or with `divisors`, one for each pixel, the sum over those."""

    source: Pixels
    taps: Any
    depth: Any
    divisors: Any

    def make(self, tile: Tile) -> Value:
        corners = tile.places(self.source, tile.channel)

        def add_tap(tap: Value, pooled: Value) -> Value:
            inputs = _window(tile, corners, v.read(self.taps, tap))
            return v.maximum(pooled, inputs) if self.divisors is None else pooled + inputs

        pooled = accumulate(1, self.depth, _window(tile, corners, v.read(self.taps)), add_tap)
        return pooled if self.divisors is None else pooled / tile.per_pixel(self.divisors)


class Read(NamedTuple):
    """Floats that an earlier step wrote."""

    source: Pixels

    def make(self, tile: Tile) -> Value:
        return tile.load(self.source)


class Import(NamedTuple):
    """The caller's floats. Codes cannot carry a NaN, so one that is or might become one sets `alarm`."""

    source: Pixels
    channels: Any
    """None if they fill whole tiles."""
    alarm: Any

    def make(self, tile: Tile) -> Value:
        values = tile.load(self.source, None if self.channels is None else self.channels - tile.channel)
        with when(v.any_true(~(v.absolute(values) < _LARGEST_INPUT))):
            v.write(self.alarm, 0, 1)
        return values
