"""Sign and round-clip quantization and their straight-through backward.

The two tile functions are also the epilogues of the normalisation and input-gradient kernels.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastbin.kernels import layout, ranges, rules
from fastbin.kernels.launch import launch
from fastbin.kernels.layout import allocate, allocate_bits, allocate_like, or_empty, view


class CodeOutputs(NamedTuple):
    """What `emit_codes` fills; an output that is not wanted is None."""

    codes: Tensor | None
    passes: Tensor | None
    scale: Tensor | None
    observed: Tensor | None

    def arguments(self) -> tuple[Any, ...]:
        return view(self.codes), self.passes, self.scale, self.observed

    def results(self, like: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        codes, passes, scale, observed = (or_empty(output, like) for output in self)
        return codes, passes, scale, observed


def allocate_codes(x: Tensor, grid: Tensor, programs: int, mask: bool, observe: bool, values: bool) -> CodeOutputs:
    return CodeOutputs(
        allocate_like(x) if values else allocate(x, x.shape, torch.int8, channels_last=True),
        allocate_bits(x) if mask else None,
        None if values else grid[0, :1].clone(),
        x.new_empty((3, programs), dtype=torch.float32) if observe else None,
    )


def rule_options(grid: Tensor | None, rule: str) -> dict[str, Any]:
    per_channel = grid is not None and bool(grid.shape[0] > 1)
    return {"RULE": rule, "IS_SIGN": rule.startswith("sign"), "PER_CHANNEL": per_channel}


@triton.jit
def _write_range(observed: tl.tensor, x: tl.tensor, magnitude: tl.tensor) -> None:
    own, parts = observed + tl.program_id(0), tl.num_programs(0)
    tl.store(own + ranges.LOWEST * parts, tl.minimum(tl.min(x), 0.0))
    tl.store(own + ranges.HIGHEST * parts, tl.maximum(tl.max(x), 0.0))
    tl.store(own + ranges.MAGNITUDE * parts, magnitude)


@triton.jit
def emit_codes(
    x: tl.tensor,
    grid: tl.tensor,
    codes: tl.tuple,
    passes: tl.tensor,
    scale: tl.tensor,
    observed: tl.tensor,
    rows: tl.tensor,
    first_channel: tl.tensor,
    channels: tl.tensor,
    row_count: tl.tensor,
    channel_count: tl.tensor,
    RULE: tl.constexpr,
    IS_SIGN: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
) -> None:
    """Quantize a tile that is 0 beyond the tensor's edge. Ranges hold 0 anyway, so that changes none."""
    inside = (rows < row_count) & (channels < channel_count)
    settings = rules.read_grid(grid, channels, channels < channel_count, PER_CHANNEL)
    levels, passing, _ = rules.quantize(x, settings, RULE, IS_SIGN)
    total = tl.sum(tl.abs(x))
    if scale is None:
        layout.write(codes, rows, channels, inside, tl.where(x != x, x, settings[rules.SCALE] * levels))
    else:
        tl.store(layout.locate(codes, rows, channels), rules.to_codes(levels, settings[rules.ZERO]), inside)
        tl.store(scale, total, total != total)  # no code stands for NaN, so the scale carries it on
    if passes is not None:
        layout.write_bits(passes, rows, rows < row_count, first_channel, channel_count, passing)
    if observed is not None:
        _write_range(observed, x, total / row_count / channel_count)


@triton.jit
def straight_through(
    upstream: tl.tensor,
    kept_input: tl.tuple,
    passes: tl.tensor,
    grid: tl.tensor,
    learned: tl.tensor,
    row_tile: tl.tensor,
    row_tiles: tl.tensor,
    rows: tl.tensor,
    row_valid: tl.tensor,
    first_channel: tl.tensor,
    channels: tl.tensor,
    channel_valid: tl.tensor,
    channel_count: tl.tensor,
    RULE: tl.constexpr,
    IS_SIGN: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    BYTE_ALIGNED: tl.constexpr,
) -> tl.tensor:
    inside = row_valid & channel_valid
    if kept_input is None:
        passing = layout.read_bits(passes, rows, row_valid, first_channel, channels, channel_count, BYTE_ALIGNED)
        gradient = tl.where(passing, upstream, 0.0)
    else:
        settings = rules.read_grid(grid, channels, channel_valid, PER_CHANNEL)
        x = layout.read(kept_input, rows, channels, inside)
        gradient, shares = rules.gradients_from_input(upstream, x, settings, RULE, IS_SIGN)
        if learned is not None:
            total = tl.sum(tl.where(inside, shares, 0.0), 0, keep_dims=True)
            layout.write_partial(learned, 0, row_tile, row_tiles, channels, channel_count, channel_valid, total)
    return gradient


@triton.jit(do_not_specialize=["row_count"])
def _encode(
    grid: tl.tensor,
    x: tl.tuple,
    codes: tl.tuple,
    passes: tl.tensor,
    scale: tl.tensor,
    observed: tl.tensor,
    row_count: tl.tensor,
    channel_count: tl.tensor,
    RULE: tl.constexpr,
    IS_SIGN: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    _, first_channel, rows, channels, inside = layout.own_tile(row_count, channel_count, BLOCK_ROWS, BLOCK_CHANNELS)
    emit_codes(
        layout.read(x, rows, channels, inside), grid, codes, passes, scale, observed,
        rows, first_channel, channels, row_count, channel_count, RULE, IS_SIGN, PER_CHANNEL,
    )  # fmt: skip


@triton.jit(do_not_specialize=["row_count"])
def _encode_backward(
    grid: tl.tensor,
    upstream: tl.tuple,
    kept_input: tl.tuple,
    passes: tl.tensor,
    gradient: tl.tuple,
    learned: tl.tensor,
    row_count: tl.tensor,
    channel_count: tl.tensor,
    RULE: tl.constexpr,
    IS_SIGN: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    row_tile, first_channel, rows, channels, inside = layout.own_tile(
        row_count, channel_count, BLOCK_ROWS, BLOCK_CHANNELS
    )
    result = straight_through(
        layout.read(upstream, rows, channels, inside), kept_input, passes, grid, learned,
        row_tile, tl.cdiv(row_count, BLOCK_ROWS), rows, rows < row_count,
        first_channel, channels, channels < channel_count, channel_count, RULE, IS_SIGN, PER_CHANNEL, True,
    )  # fmt: skip
    layout.write(gradient, rows, channels, inside, result)


@triton.jit(do_not_specialize=["row_count"])
def _range_parts(
    observed: tl.tensor,
    x: tl.tuple,
    row_count: tl.tensor,
    channel_count: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    _, _, rows, channels, inside = layout.own_tile(row_count, channel_count, BLOCK_ROWS, BLOCK_CHANNELS)
    values = layout.read(x, rows, channels, inside)
    _write_range(observed, values, tl.sum(tl.abs(values)) / row_count / channel_count)


def range_parts(x: Tensor) -> Tensor:
    _, programs, blocks = layout.elementwise_tiles(x, 2 * layout.TILE_ELEMENTS)
    observed = x.new_empty((3, programs), dtype=torch.float32)
    launch(_range_parts, (programs,), observed, view(x), *layout.extent(x), **blocks)
    return observed


def encode(
    x: Tensor, grid: Tensor, rule: str, mask: bool, observe: bool, values: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _, programs, blocks = layout.elementwise_tiles(x)
    outputs = allocate_codes(x, grid, programs, mask, observe, values)
    launch(
        _encode, (programs,), grid, view(x), *outputs.arguments(), *layout.extent(x),
        **rule_options(grid, rule), **blocks,
    )  # fmt: skip
    return outputs.results(x)


def encode_backward(upstream: Tensor, kept: Tensor, grid: Tensor, rule: str, learns: bool) -> tuple[Tensor, Tensor]:
    row_tiles, programs, blocks = layout.elementwise_tiles(upstream)
    gradient = allocate_like(upstream)
    learned = grid.new_empty((upstream.shape[1], row_tiles)) if learns else None
    launch(
        _encode_backward, (programs,), grid, view(upstream), *kept_arguments(kept), view(gradient), learned,
        *layout.extent(upstream), **rule_options(grid, rule), **blocks,
    )  # fmt: skip
    return gradient, grid.new_empty(0) if learned is None else learned.sum(1)


def kept_arguments(kept: Tensor) -> tuple[Any, Tensor | None]:
    """Backward keeps either the input or its mask bits."""
    return (view(kept), None) if kept.is_floating_point() else (None, kept)
