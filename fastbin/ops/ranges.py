"""Running ranges, and the min-max grids made from them.

A range is a row of four numbers: lowest value, highest value, mean magnitude and batches seen.
"""

import torch
from torch import Tensor

from fastbin.ops import host
from fastbin.ops.backend import dual_op, widened
from fastbin.ops.rules import SMALLEST_SCALE

LOWEST, HIGHEST, MAGNITUDE, BATCHES = range(4)


def ranges_of_rows(x: Tensor) -> Tensor:
    """The range of each row of a matrix, as [rows, 4]."""
    x = widened(x)
    magnitude = x.abs().mean(1)
    return torch.stack([x.amin(1).clamp(max=0), x.amax(1).clamp(min=0), magnitude, torch.ones_like(magnitude)], 1)


def joined_parts(tensors: list[tuple[Tensor, int]]) -> Tensor:
    """The range parts of several tensors taken together, from the parts and the number of elements of each."""
    if len(tensors) == 1:
        return tensors[0][0]
    total = sum(elements for _, elements in tensors)
    return torch.cat([torch.cat([parts[:MAGNITUDE], parts[MAGNITUDE:] * (n / total)]) for parts, n in tensors], 1)


def merged_range(observed: Tensor) -> Tensor:
    """A batch's lowest value, highest value and mean magnitude, from their parts."""
    if observed.shape[1] == 1:
        return observed.flatten()
    return torch.stack([observed[LOWEST].amin(), observed[HIGHEST].amax(), observed[MAGNITUDE].sum()])


@dual_op("ranges", mutates=("state",))
def update_range(state: Tensor, observed: Tensor, momentum: float) -> None:
    """Move a range towards a batch's, or with momentum 0 widen it to hold the batch.

    The first batch sets the range. A batch that is not finite changes nothing.
    """
    wide = widened(state)
    xp, (rows, new) = host.arrays(wide, merged_range(observed).to(wide.dtype))
    old, batches, is_finite = rows[0, :BATCHES], rows[0, BATCHES:], xp.isfinite(new[MAGNITUDE:])
    new = xp.where(is_finite, new, old)
    merged = old + (momentum or 1 / (batches + 1)) * (new - old)
    if momentum == 0:
        widest = xp.minimum(old, new)[LOWEST, None], xp.maximum(old, new)[HIGHEST, None]
        merged = xp.concatenate([*widest, merged[MAGNITUDE, None]])
    state.copy_(host.tensor(xp.concatenate([xp.where(batches > 0, merged, new), batches + is_finite])))


@dual_op("ranges")
def range_grid(state: Tensor, bits: Tensor) -> Tensor:
    """The grid that spreads 2^bits levels over each range, 0 among them.

    One bit gives the sign times the mean magnitude, or for a range with nothing below 0, where the sign
    would say nothing, the levels 0 and twice the mean.
    """
    wide = widened(state)
    xp, (rows, width) = host.arrays(wide, bits.to(wide.dtype))
    low, high, magnitude = rows[:, LOWEST, None], rows[:, HIGHEST, None], rows[:, MAGNITUDE, None]
    low, high, one = xp.where(low > 0, 0, low), xp.where(high < 0, 0, high), xp.ones_like(low)
    half = 2 ** (width - one)
    one_bit = half == 1
    takes_sign = one_bit & (low < 0)
    scale = xp.where(one_bit, xp.where(takes_sign, magnitude, 2 * magnitude), (high - low) / (2 * half - 1))
    scale = xp.maximum(scale, SMALLEST_SCALE * one)
    zero = xp.where(takes_sign, 0, -half - (low / scale).round())
    return host.tensor(xp.concatenate([scale, zero, -half, xp.where(takes_sign, 1, half - 1), one, one, 0 * one], 1))
