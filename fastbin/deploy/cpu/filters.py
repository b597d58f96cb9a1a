"""A convolution's weights in the order that the kernels read, and the sums that make its borders exact."""

from typing import NamedTuple

import numpy as np
from einops import rearrange

from fastbin.deploy.cpu.buffers import CHANNELS_IN_A_WORD, aligned_copy
from fastbin.deploy.cpu.graph import Convolve
from fastbin.kernels.cpu.inference.heads import Product
from fastbin.kernels.cpu.inference.stages import Rounding, Threshold
from fastbin.kernels.cpu.target import BYTE_OFFSET, VNNI, X86


def is_depthwise(conv: Convolve) -> bool:
    return 1 < conv.window.geometry.groups == len(conv.weights) == conv.source.channels


def product_of(conv: Convolve) -> Product:
    if conv.rule is None:
        return "floats"
    is_binary = isinstance(conv.rule, Threshold) and conv.window.geometry.groups == 1
    return "bits" if is_binary and conv.is_of_signs else "bytes"


def byte_offset(rule: Rounding | Threshold) -> int:
    """What is added to a level to make it a byte. The lowest level becomes the lowest byte."""
    return BYTE_OFFSET - 128 - int(rule.low)


def has_small_products(conv: Convolve) -> bool:
    """Whether any two add up to an int16, on a CPU where that matters."""
    if VNNI or not X86 or conv.rule is None:
        return False
    return 2 * int(conv.rule.high - conv.rule.low) * max(int(conv.weights.max()), -int(conv.weights.min())) < 2**15


class Filters(NamedTuple):
    words: np.ndarray
    """[blocks, taps * words of a pixel, lanes]."""
    group_starts: np.ndarray | None
    """The first word of a pixel that each block reads."""
    tap_sums: np.ndarray | None
    """[taps, outputs]: the sum of each filter's integer weights at each pixel of the window."""


def _filled(array: np.ndarray, axis: int, multiple: int) -> np.ndarray:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return np.pad(array, widths) if widths[axis][1] else array


def _ungrouped(weights: np.ndarray, groups: int, lanes: int, per_word: int) -> tuple[np.ndarray, np.ndarray]:
    """Filters over the channels that any filter of their block reads, and each block's first word."""
    outputs, taps, inputs = weights.shape
    first_read = np.arange(outputs) // (outputs // groups) * inputs
    starts = first_read[::lanes] // per_word
    span = (first_read - np.repeat(starts, lanes)[:outputs] * per_word).max() + inputs
    span = -(-span // per_word)
    starts = np.minimum(starts, -(-groups * inputs // per_word) - span)  # so that no block reads past a pixel
    channels = (first_read - np.repeat(starts, lanes)[:outputs] * per_word)[:, None] + np.arange(inputs)
    spread = np.zeros((outputs, taps, span * per_word), weights.dtype)
    np.put_along_axis(spread, channels[:, None], weights, axis=2)
    return spread, starts.astype(np.int32)


def pack_filters(conv: Convolve, product: Product, lanes: int) -> Filters:
    weights, starts = rearrange(conv.weights, "o i h w -> o (h w) i"), None
    tap_sums = None if product == "floats" else weights.sum(2, dtype=np.int32).T
    per_word, groups = CHANNELS_IN_A_WORD[product], conv.window.geometry.groups
    if groups > 1 and not is_depthwise(conv):
        weights, starts = _ungrouped(weights, groups, lanes, per_word)
    weights = np.ascontiguousarray(_filled(weights, 2, per_word))
    if product == "bits":
        weights = np.packbits(weights > 0, axis=2, bitorder="little")
    words = _filled(weights if product == "floats" else weights.view(np.int32), 0, lanes)
    return Filters(aligned_copy(rearrange(words, "(b l) t w -> b (t w) l", l=lanes)), starts, tap_sums)


class Borders(NamedTuple):
    """Which pixels of their windows the output pixels find inside the image."""

    spans: np.ndarray
    """[tiles, 2]: the first row of the window that any pixel of a tile finds, and the end of those rows."""
    kinds: np.ndarray
    """[tiles, rows]: each pixel's index into the next two."""
    inside: np.ndarray
    """[kinds, taps], true or false."""
    visited: np.ndarray
    """[kinds, taps]: what lies in the tile's span."""


def _reach(size: int, outputs: int, taps: int, stride: int, dilation: int, before: int) -> tuple[np.ndarray, ...]:
    """Along one axis: the distinct patterns of taps inside the image, and each output's pattern."""
    places = np.arange(outputs)[:, None] * stride + np.arange(taps) * dilation - before
    patterns, which = np.unique((places >= 0) & (places < size), axis=0, return_inverse=True)
    return patterns, which.ravel()


def borders(conv: Convolve, size: tuple[int, int], pixels: np.ndarray) -> Borders:
    """`pixels` is [tiles, rows], and numbers those of an output of this height and width."""
    (height, width, geometry), source = conv.window, conv.source
    down, of_row = _reach(source.height, size[0], height, geometry.stride_y, geometry.dilation_y, geometry.top)
    across, of_column = _reach(source.width, size[1], width, geometry.stride_x, geometry.dilation_x, geometry.left)
    of_row, of_column = of_row[pixels // size[1]], of_column[pixels % size[1]]
    found = down[of_row].any(1)
    first, end = found.argmax(1), height - found[:, ::-1].argmax(1)
    ranges = len(down), len(across), height, height + 1
    keys = np.ravel_multi_index((of_row, of_column, first[:, None], end[:, None]), ranges)
    distinct, kinds = np.unique(keys, return_inverse=True)
    row, column, kind_first, kind_end = np.unravel_index(distinct, ranges)
    inside = (down[row][:, :, None] & across[column][:, None]).reshape(len(distinct), -1)
    tap_rows = np.arange(height * width) // width
    visited = (tap_rows >= kind_first[:, None]) & (tap_rows < kind_end[:, None])
    return Borders(np.stack([first, end], 1), kinds.reshape(pixels.shape), inside, visited)


def starting_sums(conv: Convolve, product: Product, tap_sums: np.ndarray, edges: Borders) -> np.ndarray:
    """[kinds, outputs]: what turns the kernel's count into the sum of level times weight over the taps inside."""
    assert conv.rule is not None
    inside = edges.inside.astype(np.float64)
    if product == "bytes":
        return (-byte_offset(conv.rule) * inside @ tap_sums).astype(np.int64).astype(np.int32)
    # A level is middle + half * sign. The border's clear bits differ from each weight of +1.
    middle, half = (conv.rule.high + conv.rule.low) / 2, (conv.rule.high - conv.rule.low) / 2
    channels, outside = conv.source.channels, edges.visited & ~edges.inside
    return (inside @ (middle * tap_sums + half * channels) + half * outside @ (tap_sums + channels)).astype(np.float32)
