"""Running ranges and the grids made from them: one tiny launch each, where PyTorch takes a dozen."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastbin.kernels import rules
from fastbin.kernels.launch import launch


@triton.jit(do_not_specialize=["count"])
def _update_range(
    state: tl.tensor, observed: tl.tensor, count: tl.tensor, momentum: tl.tensor, BLOCK: tl.constexpr
) -> None:
    lows, highs, magnitudes = (
        tl.zeros((BLOCK,), tl.float32),
        tl.zeros((BLOCK,), tl.float32),
        tl.zeros((BLOCK,), tl.float32),
    )
    for start in range(0, count, BLOCK):
        parts = start + tl.arange(0, BLOCK)
        lows = tl.minimum(lows, tl.load(observed + parts, parts < count, 0))
        highs = tl.maximum(highs, tl.load(observed + count + parts, parts < count, 0))
        magnitudes += tl.load(observed + 2 * count + parts, parts < count, 0)
    low, high, magnitude = tl.min(lows), tl.max(highs), tl.sum(magnitudes)
    old_low, old_high = tl.load(state).to(tl.float32), tl.load(state + 1).to(tl.float32)
    old_magnitude, batches = tl.load(state + 2).to(tl.float32), tl.load(state + 3).to(tl.float32)
    if batches > 0:
        if momentum > 0:
            low = old_low + momentum * (low - old_low)
            high = old_high + momentum * (high - old_high)
            magnitude = old_magnitude + momentum * (magnitude - old_magnitude)
        else:
            low, high = tl.minimum(low, old_low), tl.maximum(high, old_high)
            magnitude = old_magnitude + (magnitude - old_magnitude) / (batches + 1)
    finite = magnitude < float("inf")
    tl.debug_barrier()  # every warp has read the old state
    tl.store(state, low, finite)
    tl.store(state + 1, high, finite)
    tl.store(state + 2, magnitude, finite)
    tl.store(state + 3, batches + 1, finite)


@triton.jit
def _range_grid(grid: tl.tensor, state: tl.tensor, bits: tl.tensor, rows: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    valid = row < rows
    low = tl.minimum(tl.load(state + 4 * row, valid, 0).to(tl.float32), 0.0)
    high = tl.maximum(tl.load(state + 4 * row + 1, valid, 0).to(tl.float32), 0.0)
    magnitude = tl.load(state + 4 * row + 2, valid, 0).to(tl.float32)
    half = (1 << (tl.load(bits).to(tl.int32) - 1)).to(tl.float32) + tl.zeros((BLOCK,), tl.float32)
    is_sign = (half == 1) & (low < 0)
    scale = tl.where(half == 1, tl.where(is_sign, magnitude, 2 * magnitude), tl.div_rn(high - low, 2 * half - 1))
    scale = tl.maximum(scale, 1e-8)
    out = grid + row * rules.GRID_COLUMNS
    tl.store(out, scale, valid)
    tl.store(out + 1, tl.where(is_sign, 0.0, -half - rules.round_to_even(tl.div_rn(low, scale))), valid)
    tl.store(out + 2, -half, valid)
    tl.store(out + 3, tl.where(is_sign, 1.0, half - 1), valid)
    tl.store(out + 4, 1.0, valid)
    tl.store(out + 5, 1.0, valid)
    tl.store(out + 6, 0.0, valid)


def update_range(state: Tensor, observed: Tensor, momentum: float) -> None:
    launch(_update_range, (1,), state, observed, observed.shape[1], momentum, BLOCK=2048, num_warps=8)


def range_grid(state: Tensor, bits: Tensor) -> Tensor:
    rows = state.shape[0]
    grid = state.new_empty((rows, rules.GRID_COLUMNS.value), dtype=torch.float32)
    launch(_range_grid, ((rows + 31) // 32,), grid, state.contiguous(), bits, rows, BLOCK=32, num_warps=1)
    return grid
