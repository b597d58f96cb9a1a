"""Running ranges, and the min-max grids made from them.

A range is a row of four numbers: lowest value, highest value, mean magnitude and batches seen.
"""

import torch
from torch import Tensor

from fastbin.ops import host
from fastbin.ops.backend import dual_op, widened
from fastbin.ops.rules import SMALLEST_SCALE


def merged_range(observed: Tensor) -> Tensor:
    """A batch's lowest value, highest value and mean magnitude, from their parts."""
    if observed.shape[1] == 1:
        return observed.flatten()
    return torch.stack([observed[0].amin(), observed[1].amax(), observed[2].sum()])


@dual_op("ranges", mutates=("state",))
def update_range(state: Tensor, observed: Tensor, momentum: float) -> None:
    """Move a range towards a batch's, or with momentum 0 widen it to hold the batch.

    The first batch sets the range. A batch that is not finite changes nothing.
    """
    wide = widened(state)
    xp, (rows, new) = host.arrays(wide, merged_range(observed).to(wide.dtype))
    old, batches, is_finite = rows[0, :3], rows[0, 3:], xp.isfinite(new[2:])
    new = xp.where(is_finite, new, old)
    merged = old + (momentum or 1 / (batches + 1)) * (new - old)
    if momentum == 0:
        merged = xp.concatenate([xp.minimum(old, new)[:1], xp.maximum(old, new)[1:2], merged[2:]])
    state.copy_(host.tensor(xp.concatenate([xp.where(batches > 0, merged, new), batches + is_finite])))


@dual_op("ranges")
def range_grid(state: Tensor, bits: Tensor) -> Tensor:
    """The grid that spreads 2^bits levels over each range, 0 among them.

    One bit gives the sign times the mean magnitude, or for a range with nothing below 0, where the sign
    would say nothing, the levels 0 and twice the mean.
    """
    wide = widened(state)
    xp, (rows, width) = host.arrays(wide, bits.to(wide.dtype))
    low, high, magnitude = rows[:, 0:1], rows[:, 1:2], rows[:, 2:3]
    low, high, one = xp.where(low > 0, 0, low), xp.where(high < 0, 0, high), xp.ones_like(low)
    half = 2 ** (width - one)
    one_bit = half == 1
    takes_sign = one_bit & (low < 0)
    scale = xp.where(one_bit, xp.where(takes_sign, magnitude, 2 * magnitude), (high - low) / (2 * half - 1))
    scale = xp.maximum(scale, SMALLEST_SCALE * one)
    zero = xp.where(takes_sign, 0, -half - (low / scale).round())
    return host.tensor(xp.concatenate([scale, zero, -half, xp.where(takes_sign, 1, half - 1), one, one, 0 * one], 1))
