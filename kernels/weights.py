"""Weight quantization. A program holds whole filters, so their statistics cost no second pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastbin.kernels import rules
from fastbin.kernels.launch import ceil_div, launch, tile


@triton.jit
def _own_filters(filter_count: tl.tensor, length: tl.tensor, FILTERS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    filters = (tl.program_id(0) * FILTERS + tl.arange(0, FILTERS))[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    valid = filters < filter_count
    return (
        tl.where(valid, filters, 0),
        valid,
        filters.to(tl.int64) * length + columns,
        valid & (columns < length),
    )


@triton.jit
def _row_sum(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def _balance(
    w: tl.tensor, inside: tl.tensor, length: tl.tensor, NORMALIZE: tl.constexpr, SCALING: tl.constexpr
) -> tl.tuple:
    """The weights whose sign is taken, the deviation they were divided by, and the scale."""
    deviation = 1.0
    if NORMALIZE != "none":
        w = tl.where(inside, w - _row_sum(w) / length, 0.0)
    if NORMALIZE == "standardize":
        spread = tl.sqrt(_row_sum(w * w) / tl.maximum(length - 1, 1))
        deviation = tl.where(spread > 1e-7, spread, 1.0)
        w = w / deviation
    magnitude = _row_sum(tl.abs(w)) / length
    if SCALING == "mean":
        scale = magnitude
    elif SCALING == "power_of_two":
        scale = tl.exp2(rules.round_to_even(tl.log2(tl.where(magnitude > 1e-7, magnitude, 1.0)))) + 0 * magnitude
    else:
        scale = 1 + 0 * magnitude  # a NaN weight makes every kind of scale NaN
    return w, deviation, scale


@triton.jit
def _round_symmetric(w: tl.tensor, bits: tl.tensor, length: tl.tensor) -> tl.tuple:
    """Codes, scale, where the gradient passes, the weights in steps, and the largest magnitude."""
    half = (1 << (bits.to(tl.int32) - 1)).to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(w), 1, keep_dims=True), 1e-8 * (half - 0.5))
    steps = tl.div_rn(w, tl.broadcast_to(largest, w.shape)) * (half - 0.5)
    # The clamp never binds. It keeps the product from being fused into the rounding, which would move ties.
    rounded = rules.round_to_even(tl.minimum(steps, half))
    magnitude = _row_sum(tl.abs(w)) / length
    codes = tl.where(half == 1, rules.sign(w), tl.minimum(tl.maximum(rounded, -half), half - 1))
    scale = tl.where(half == 1, magnitude, tl.div_rn(largest, half - 0.5) + 0 * magnitude)
    return codes, scale, (half == 1) | (rounded < half), steps, largest


@triton.jit
def _quantize_filters(
    weight: tl.tensor,
    settings: tl.tensor,
    settings_stride: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    filter_count: tl.tensor,
    length: tl.tensor,
    RULE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SCALING: tl.constexpr,
    FILTERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    filters, valid, offsets, inside = _own_filters(filter_count, length, FILTERS, BLOCK)
    w = tl.load(weight + offsets, inside, 0).to(tl.float32)
    if RULE == "round":
        levels, scale, _, _, _ = _round_symmetric(w, tl.load(settings + filters * settings_stride), length)
    else:
        w, _, scale = _balance(w, inside, length, NORMALIZE, SCALING)
        levels = rules.sign(w)
    tl.store(values + offsets, levels * scale, inside)
    tl.store(codes + offsets, levels.to(tl.int8), inside)
    tl.store(scales + filters, scale, valid)


@triton.jit
def _quantize_filters_backward(
    weight: tl.tensor,
    settings: tl.tensor,
    settings_stride: tl.tensor,
    upstream: tl.tensor,
    gradient: tl.tensor,
    filter_count: tl.tensor,
    length: tl.tensor,
    SCALE_GRADIENT: tl.constexpr,
    RULE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SCALING: tl.constexpr,
    FILTERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    filters, _, offsets, inside = _own_filters(filter_count, length, FILTERS, BLOCK)
    w = tl.load(weight + offsets, inside, 0).to(tl.float32)
    g = tl.load(upstream + offsets, inside, 0).to(tl.float32)
    setting = settings + filters * settings_stride
    if RULE == "round":
        bits = tl.load(setting)
        levels, scale, passes, steps, largest = _round_symmetric(w, bits, length)
        result = tl.where(passes, g, 0.0)
        if SCALE_GRADIENT:
            extreme = tl.where((tl.abs(w) == largest) & (bits > 1), rules.sign(w), 0.0)
            through_scale = _row_sum(g * levels - result * steps) * scale / largest
            result += extreme * through_scale / tl.maximum(_row_sum(tl.abs(extreme)), 1.0)
    else:
        w, deviation, scale = _balance(w, inside, length, NORMALIZE, SCALING)
        sharpness, gain = tl.load(setting).to(tl.float32), tl.load(setting + 1).to(tl.float32)
        result = g * rules.surrogate(w, sharpness, gain, RULE)
        if SCALE_GRADIENT:
            result *= scale
        if NORMALIZE == "standardize":
            result = (result - w * _row_sum(result * w) / tl.maximum(length - 1, 1)) / deviation
        if NORMALIZE != "none":
            result -= _row_sum(result) / length
    tl.store(gradient + offsets, result, inside)


def _launch(
    kernel: Any, weight: Tensor, settings: Tensor, tensors: tuple[Tensor, ...], rule: str, normalize: str,
    scaling: str, **options: bool,
) -> None:  # fmt: skip
    count, length = weight.shape
    block = tile(length, 16, 1 << 17)
    filters = max(1, 1024 // block)
    settings = settings.contiguous()
    launch(
        kernel, (ceil_div(count, filters),), weight.contiguous(), settings,
        settings.shape[1] if settings.shape[0] > 1 else 0, *tensors, count, length, **options,
        RULE=rule, NORMALIZE=normalize, SCALING=scaling, FILTERS=filters, BLOCK=block,
        num_warps=tile(block // 256, 4, 16),
    )  # fmt: skip


def quantize_filters(
    weight: Tensor, settings: Tensor, rule: str, normalize: str, scaling: str, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    outputs = (
        weight.new_empty(weight.shape, dtype=dtype),
        weight.new_empty(weight.shape, dtype=torch.int8),
        weight.new_empty(weight.shape[0], dtype=torch.float32),
    )
    _launch(_quantize_filters, weight, settings, outputs, rule, normalize, scaling)
    return outputs


def quantize_filters_backward(
    upstream: Tensor,
    weight: Tensor,
    settings: Tensor,
    rule: str,
    normalize: str,
    scaling: str,
    scale_gradient: bool,
) -> Tensor:
    gradient = weight.new_empty(weight.shape)
    _launch(
        _quantize_filters_backward, weight, settings, (upstream.contiguous(), gradient), rule, normalize, scaling,
        SCALE_GRADIENT=scale_gradient,
    )  # fmt: skip
    return gradient
