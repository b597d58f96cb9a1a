"""Running ranges and the grids made from them: one tiny launch each, where PyTorch takes a dozen."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastbin.kernels import rules
from fastbin.kernels.launch import launch

RANGE_COLUMNS = tl.constexpr(4)
LOWEST, HIGHEST, MAGNITUDE, BATCHES = map(tl.constexpr, range(RANGE_COLUMNS.value))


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
        lows = tl.minimum(lows, tl.load(observed + LOWEST * count + parts, parts < count, 0))
        highs = tl.maximum(highs, tl.load(observed + HIGHEST * count + parts, parts < count, 0))
        magnitudes += tl.load(observed + MAGNITUDE * count + parts, parts < count, 0)
    low, high, magnitude = tl.min(lows), tl.max(highs), tl.sum(magnitudes)
    old_low, old_high = tl.load(state + LOWEST).to(tl.float32), tl.load(state + HIGHEST).to(tl.float32)
    old_magnitude, batches = tl.load(state + MAGNITUDE).to(tl.float32), tl.load(state + BATCHES).to(tl.float32)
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
    tl.store(state + LOWEST, low, finite)
    tl.store(state + HIGHEST, high, finite)
    tl.store(state + MAGNITUDE, magnitude, finite)
    tl.store(state + BATCHES, batches + 1, finite)


@triton.jit
def _range_grid(grid: tl.tensor, state: tl.tensor, bits: tl.tensor, rows: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    valid, own = row < rows, state + row * RANGE_COLUMNS
    low = tl.minimum(tl.load(own + LOWEST, valid, 0).to(tl.float32), 0.0)
    high = tl.maximum(tl.load(own + HIGHEST, valid, 0).to(tl.float32), 0.0)
    magnitude = tl.load(own + MAGNITUDE, valid, 0).to(tl.float32)
    half = (1 << (tl.load(bits).to(tl.int32) - 1)).to(tl.float32) + tl.zeros((BLOCK,), tl.float32)
    is_sign = (half == 1) & (low < 0)
    scale = tl.where(half == 1, tl.where(is_sign, magnitude, 2 * magnitude), tl.div_rn(high - low, 2 * half - 1))
    scale = tl.maximum(scale, 1e-8)
    out = grid + row * rules.GRID_COLUMNS
    tl.store(out + rules.SCALE, scale, valid)
    tl.store(out + rules.ZERO, tl.where(is_sign, 0.0, -half - rules.round_to_even(tl.div_rn(low, scale))), valid)
    tl.store(out + rules.LOW, -half, valid)
    tl.store(out + rules.HIGH, tl.where(is_sign, 1.0, half - 1), valid)
    tl.store(out + rules.SHARPNESS, 1.0, valid)
    tl.store(out + rules.GAIN, 1.0, valid)
    tl.store(out + rules.SHIFT, 0.0, valid)


def update_range(state: Tensor, observed: Tensor, momentum: float) -> None:
    launch(_update_range, (1,), state, observed, observed.shape[1], momentum, BLOCK=2048, num_warps=8)


def range_grid(state: Tensor, bits: Tensor) -> Tensor:
    rows = state.shape[0]
    grid = state.new_empty((rows, rules.GRID_COLUMNS.value), dtype=torch.float32)
    launch(_range_grid, ((rows + 31) // 32,), grid, state.contiguous(), bits, rows, BLOCK=32, num_warps=1)
    return grid
