"""Means of an activation after and before quantization. A program walks one image's tile of channels."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastbin.kernels import layout, rules
from fastbin.kernels.launch import ceil_div, launch, tile
from fastbin.kernels.quantize import rule_options


@triton.jit
def _pool_views(
    grid: tl.tensor,
    x: tl.tuple,
    quantized_means: tl.tensor,
    real_means: tl.tensor,
    pixel_count: tl.tensor,
    channel_count: tl.tensor,
    RULE: tl.constexpr,
    IS_SIGN: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    image = tl.program_id(0)
    channels = (tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS))[None, :]
    valid = channels < channel_count
    settings = rules.read_grid(grid, channels, valid, PER_CHANNEL)
    level_sums = tl.zeros((BLOCK_PIXELS, BLOCK_CHANNELS), tl.float32)
    sums = tl.zeros((BLOCK_PIXELS, BLOCK_CHANNELS), tl.float32)
    for start in range(0, pixel_count, BLOCK_PIXELS):
        pixels = (start + tl.arange(0, BLOCK_PIXELS))[:, None]
        inside = (pixels < pixel_count) & valid
        values = layout.read(x, image * pixel_count + pixels, channels, inside)
        levels, _passes, _steps = rules.quantize(values, settings, RULE, IS_SIGN)
        level_sums += tl.where(inside, levels, 0.0)
        sums += values
    own = image.to(tl.int64) * channel_count + channels
    mean_levels = tl.sum(level_sums, 0, keep_dims=True) / pixel_count
    tl.store(quantized_means + own, settings[rules.SCALE] * mean_levels, valid)
    tl.store(real_means + own, tl.sum(sums, 0, keep_dims=True) / pixel_count, valid)


@triton.jit
def _pool_views_backward(
    grid: tl.tensor,
    by_quantized: tl.tensor,
    by_real: tl.tensor,
    x: tl.tuple,
    gradient: tl.tuple,
    learned: tl.tensor,
    pixel_count: tl.tensor,
    channel_count: tl.tensor,
    RULE: tl.constexpr,
    IS_SIGN: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    MASKED: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    image = tl.program_id(0)
    channels = (tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS))[None, :]
    valid = channels < channel_count
    settings = rules.read_grid(grid, channels, valid, PER_CHANNEL)
    own = image.to(tl.int64) * channel_count + channels
    upstream = tl.load(by_quantized + own, valid, 0) / pixel_count
    direct = tl.load(by_real + own, valid, 0) / pixel_count
    share_sums = tl.zeros((BLOCK_PIXELS, BLOCK_CHANNELS), tl.float32)
    for start in range(0, pixel_count, BLOCK_PIXELS):
        pixels = (start + tl.arange(0, BLOCK_PIXELS))[:, None]
        rows, inside = image * pixel_count + pixels, (pixels < pixel_count) & valid
        values = layout.read(x, rows, channels, inside)
        if MASKED:
            _levels, passes, _steps = rules.quantize(values, settings, RULE, IS_SIGN)
            through = tl.where(passes, upstream, 0.0)
        else:
            through, shares = rules.gradients_from_input(upstream, values, settings, RULE, IS_SIGN)
            share_sums += tl.where(inside, shares, 0.0)
        layout.write(gradient, rows, channels, inside, through + direct)
    if learned is not None:
        tl.store(learned + own, tl.sum(share_sums, 0, keep_dims=True), valid)


def _launch_per_image(kernel: Any, x: Tensor, grid: Tensor, rule: str, *arguments: Any, **options: Any) -> None:
    images, channels, pixels = *x.shape[:2], x.shape[2] * x.shape[3]
    block_pixels = tile(pixels, 1, 128)
    block_channels = tile(channels, 8, layout.TILE_ELEMENTS // block_pixels)
    launch(
        kernel, (images, ceil_div(channels, block_channels)), grid, *arguments, pixels, channels,
        BLOCK_PIXELS=block_pixels, BLOCK_CHANNELS=block_channels, num_warps=8,
        **rule_options(grid, rule), **options,
    )  # fmt: skip


def pool_views(x: Tensor, grid: Tensor, rule: str) -> tuple[Tensor, Tensor]:
    quantized, real = (x.new_empty(x.shape[:2], dtype=torch.float32) for _ in range(2))
    _launch_per_image(_pool_views, x, grid, rule, layout.view(x), quantized, real)
    return quantized, real


def pool_views_backward(
    by_quantized: Tensor, by_real: Tensor, x: Tensor, grid: Tensor, rule: str, masked: bool, learns: bool
) -> tuple[Tensor, Tensor]:
    gradient = layout.allocate_like(x)
    learned = grid.new_empty(x.shape[:2]) if learns else None
    _launch_per_image(
        _pool_views_backward, x, grid, rule, by_quantized.contiguous(), by_real.contiguous(),
        layout.view(x), layout.view(gradient), learned, MASKED=masked,
    )  # fmt: skip
    return gradient, grid.new_empty(0) if learned is None else learned.sum(0)
