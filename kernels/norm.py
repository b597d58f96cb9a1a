"""BatchNorm, shortcut, activation and the next layer's codes in one pass, and their backward in two."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastbin.kernels import layout
from fastbin.kernels.launch import launch
from fastbin.kernels.layout import allocate_bits, allocate_like, or_empty, per_channel, view
from fastbin.kernels.quantize import CodeOutputs, allocate_codes, emit_codes, rule_options


@triton.jit
def standardized(x: tl.tensor, statistics: tl.tensor, channels: tl.tensor, channel_count: tl.tensor) -> tl.tensor:
    mean = per_channel(statistics, channels, channel_count)
    return (x - mean) * per_channel(statistics + channel_count, channels, channel_count)


@triton.jit
def statistics_term(
    normal: tl.tensor, sums: tl.tensor, count: tl.tensor, channels: tl.tensor, channel_count: tl.tensor
) -> tl.tensor:
    """What backward takes off each gradient because the batch statistics depend on x."""
    bias_sum = per_channel(sums, channels, channel_count)
    return (bias_sum + normal * per_channel(sums + channel_count, channels, channel_count)) / count


@triton.jit
def _before_activation(
    normal: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    shortcut: tl.tuple,
    gate: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    channel_count: tl.tensor,
) -> tl.tensor:
    total = normal * per_channel(weight, channels, channel_count) + per_channel(bias, channels, channel_count)
    if shortcut is not None:
        skipped = layout.read(shortcut, rows, channels, inside)
        if gate is not None:
            skipped *= per_channel(gate, channels, channel_count)
        total += skipped
    return total


@triton.jit
def _curve(x: tl.tensor, CURVE: tl.constexpr) -> tl.tuple:
    """A smooth activation and its slope. Each is x times a weight between 0 and 1."""
    if CURVE == "silu":
        weight = tl.sigmoid(x)
        rise = weight * (1 - weight)
    else:
        tl.static_assert(CURVE == "hardswish")
        weight = tl.minimum(tl.maximum(x + 3, 0.0), 6.0) * (1 / 6)
        rise = tl.where(tl.abs(x) < 3, 1 / 6, 0.0)
    return x * weight, weight + x * rise


@triton.jit
def normalize_tile(
    x: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    shortcut: tl.tuple,
    gate: tl.tensor,
    slope: tl.tensor,
    offset: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    channel_count: tl.tensor,
    CURVE: tl.constexpr,
) -> tl.tuple:
    """activation(BatchNorm(x) + gate * shortcut), and where the activation has slope 1."""
    normal = standardized(x, statistics, channels, channel_count)
    total = _before_activation(normal, weight, bias, shortcut, gate, rows, channels, inside, channel_count)
    if slope is not None:
        is_active = total > 0
        result = tl.where(is_active, total, total * per_channel(slope, channels, channel_count))
        result += per_channel(offset, channels, channel_count)
    elif CURVE != "":
        result, _slope = _curve(total, CURVE)
        is_active = inside
    else:
        is_active = (total > low) & (total < high)
        result = tl.minimum(tl.maximum(total, low, tl.PropagateNan.ALL), high, tl.PropagateNan.ALL)
    return result, is_active


@triton.jit(do_not_specialize=["row_count"])
def _normalize(
    statistics: tl.tensor,
    x: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    shortcut: tl.tuple,
    gate: tl.tensor,
    slope: tl.tensor,
    offset: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    out: tl.tuple,
    active: tl.tensor,
    grid: tl.tensor,
    codes: tl.tuple,
    passes: tl.tensor,
    scale: tl.tensor,
    observed: tl.tensor,
    row_count: tl.tensor,
    channel_count: tl.tensor,
    CURVE: tl.constexpr,
    RULE: tl.constexpr,
    IS_SIGN: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    _, first_channel, rows, channels, inside = layout.own_tile(row_count, channel_count, BLOCK_ROWS, BLOCK_CHANNELS)
    result, is_active = normalize_tile(
        layout.read(x, rows, channels, inside), statistics, weight, bias, shortcut, gate, slope, offset,
        low, high, rows, channels, inside, channel_count, CURVE,
    )  # fmt: skip
    if active is not None:
        layout.write_bits(active, rows, rows < row_count, first_channel, channel_count, is_active)
    stored = layout.write(out, rows, channels, inside, result)
    if grid is not None:
        emit_codes(
            tl.where(inside, stored, 0.0), grid, codes, passes, scale, observed,
            rows, first_channel, channels, row_count, channel_count, RULE, IS_SIGN, PER_CHANNEL,
        )  # fmt: skip


@triton.jit
def _through_activation(
    upstream: tl.tensor,
    active: tl.tensor,
    slope: tl.tensor,
    rows: tl.tensor,
    first_channel: tl.tensor,
    channels: tl.tensor,
    row_count: tl.tensor,
    channel_count: tl.tensor,
) -> tl.tensor:
    if active is not None:
        is_active = layout.read_bits(active, rows, rows < row_count, first_channel, channels, channel_count, True)
        if slope is not None:
            upstream = tl.where(is_active, upstream, upstream * per_channel(slope, channels, channel_count))
        else:
            upstream = tl.where(is_active, upstream, 0.0)
    return upstream


@triton.jit
def _write_sum(
    partials: tl.tensor,
    plane: tl.tensor,
    terms: tl.tensor,
    row_tile: tl.tensor,
    row_count: tl.tensor,
    channels: tl.tensor,
    channel_count: tl.tensor,
) -> None:
    row_tiles = tl.cdiv(row_count, terms.shape[0])
    total = tl.sum(terms, 0, keep_dims=True)
    layout.write_partial(partials, plane, row_tile, row_tiles, channels, channel_count, channels < channel_count, total)


@triton.jit(do_not_specialize=["row_count"])
def _parameter_sums(
    statistics: tl.tensor,
    upstream: tl.tuple,
    x: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    shortcut: tl.tuple,
    gate: tl.tensor,
    slope: tl.tensor,
    active: tl.tensor,
    partials: tl.tensor,
    row_count: tl.tensor,
    channel_count: tl.tensor,
    CURVE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    row_tile, first_channel, rows, channels, inside = layout.own_tile(
        row_count, channel_count, BLOCK_ROWS, BLOCK_CHANNELS
    )
    outer = layout.read(upstream, rows, channels, inside)
    inner = _through_activation(outer, active, slope, rows, first_channel, channels, row_count, channel_count)
    normal = standardized(layout.read(x, rows, channels, inside), statistics, channels, channel_count)
    if slope is not None or CURVE != "":
        total = _before_activation(normal, weight, bias, shortcut, gate, rows, channels, inside, channel_count)
    if CURVE != "":
        inner *= _curve(total, CURVE)[1]
    _write_sum(partials, 0, inner, row_tile, row_count, channels, channel_count)
    _write_sum(partials, 1, inner * normal, row_tile, row_count, channels, channel_count)
    if slope is not None:
        _write_sum(partials, 2, outer * tl.minimum(total, 0.0), row_tile, row_count, channels, channel_count)
        _write_sum(partials, 3, outer, row_tile, row_count, channels, channel_count)
    if gate is not None:
        gated = inner * layout.read(shortcut, rows, channels, inside)
        _write_sum(partials, 2 if slope is None else 4, gated, row_tile, row_count, channels, channel_count)


@triton.jit(do_not_specialize=["row_count"])
def _normalize_backward(
    statistics: tl.tensor,
    upstream: tl.tuple,
    x: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    shortcut: tl.tuple,
    gate: tl.tensor,
    slope: tl.tensor,
    active: tl.tensor,
    sums: tl.tensor,
    gradient: tl.tuple,
    shortcut_gradient: tl.tuple,
    row_count: tl.tensor,
    channel_count: tl.tensor,
    CURVE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    _, first_channel, rows, channels, inside = layout.own_tile(row_count, channel_count, BLOCK_ROWS, BLOCK_CHANNELS)
    outer = layout.read(upstream, rows, channels, inside)
    inner = _through_activation(outer, active, slope, rows, first_channel, channels, row_count, channel_count)
    if sums is not None or CURVE != "":
        normal = standardized(layout.read(x, rows, channels, inside), statistics, channels, channel_count)
    if CURVE != "":
        total = _before_activation(normal, weight, bias, shortcut, gate, rows, channels, inside, channel_count)
        inner *= _curve(total, CURVE)[1]
    if shortcut_gradient is not None:
        skipped = inner if gate is None else inner * per_channel(gate, channels, channel_count)
        layout.write(shortcut_gradient, rows, channels, inside, skipped)
    if sums is not None:
        inner -= statistics_term(normal, sums, row_count, channels, channel_count)
    factor = per_channel(weight, channels, channel_count) * per_channel(
        statistics + channel_count, channels, channel_count
    )
    layout.write(gradient, rows, channels, inside, inner * factor)


def normalize_forward(
    x: Tensor, statistics: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, gate: Tensor | None,
    slope: Tensor | None, offset: Tensor | None, low: float, high: float, curve: str, mark_active: bool,
    grid: Tensor | None, rule: str, mask: bool, observe: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    _, programs, blocks = layout.elementwise_tiles(x)
    out = allocate_like(x)
    active = allocate_bits(x) if mark_active else None
    codes = CodeOutputs(None, None, None, None)
    if grid is not None:
        codes = allocate_codes(x, grid, programs, mask, observe, values=False)
    launch(
        _normalize, (programs,), statistics, view(x), weight, bias, view(shortcut), gate, slope, offset, low, high,
        view(out), active, grid, *codes.arguments(), *layout.extent(x),
        CURVE=curve, **rule_options(grid, rule), **blocks,
    )  # fmt: skip
    return out, or_empty(active, x), *codes.results(x)


def normalize_backward(
    upstream: Tensor, x: Tensor, statistics: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None,
    gate: Tensor | None, slope: Tensor | None, active: Tensor | None, curve: str, from_batch: bool, for_shortcut: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    shape = layout.extent(x)
    row_tiles, programs, blocks = layout.elementwise_tiles(x, 2 * layout.TILE_ELEMENTS)
    planes = 2 + 2 * (slope is not None) + (gate is not None)
    partials = x.new_empty((planes, x.shape[1], row_tiles), dtype=torch.float32)
    launch(
        _parameter_sums, (programs,), statistics, view(upstream), view(x), weight, bias, view(shortcut), gate, slope,
        active, partials, *shape, CURVE=curve, **blocks,
    )  # fmt: skip
    sums = partials.sum(2)
    _, programs, blocks = layout.elementwise_tiles(x)
    gradient = allocate_like(x)
    shortcut_gradient = allocate_like(x) if for_shortcut else None
    launch(
        _normalize_backward, (programs,), statistics, view(upstream), view(x), weight, bias,
        view(shortcut if curve else None), gate, slope, active, sums if from_batch else None,
        view(gradient), view(shortcut_gradient), *shape, CURVE=curve, **blocks,
    )  # fmt: skip
    return gradient, or_empty(shortcut_gradient, x), sums
