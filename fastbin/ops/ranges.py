"""Running ranges, and the min-max grids made from them.

A range is a row of four numbers: lowest value, highest value, mean magnitude and batches seen.
"""

import torch
from torch import Tensor

from fastbin.ops.backend import dual_op, widened
from fastbin.ops.rules import SMALLEST_SCALE, is_readable, make_grid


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
    old, batches = widened(state[0, :3]), widened(state[0, 3])
    new = merged_range(observed).to(old.dtype)
    if momentum > 0:
        merged = old.lerp(new, momentum)
    else:
        merged = torch.stack([old[0].minimum(new[0]), old[1].maximum(new[1]), old[2].lerp(new[2], 1 / (batches + 1))])
    updated = torch.cat([torch.where(batches > 0, merged, new), batches[None] + 1])
    state.copy_(torch.where(new[2].isfinite(), updated, state))


@dual_op("ranges")
def range_grid(state: Tensor, bits: Tensor) -> Tensor:
    """The grid that spreads 2^bits levels over each range, 0 among them.

    One bit gives the sign times the mean magnitude, or for a range with nothing below 0, where the sign
    would say nothing, the levels 0 and twice the mean.
    """
    state = widened(state)
    low, high, magnitude, _ = state.unbind(1)
    low, high = low.clamp(max=0), high.clamp(min=0)
    half = 2.0 ** (bits.to(state.dtype) - 1)
    scale = ((high - low) / (2 * half - 1)).clamp(min=SMALLEST_SCALE)
    zero, highest = -half - (low / scale).round(), half - 1
    if not is_readable(bits) or bits.tolist() == 1:
        takes_sign = (half == 1) & (low < 0)
        one_bit_scale = torch.where(takes_sign, magnitude, 2 * magnitude).clamp(min=SMALLEST_SCALE)
        scale = torch.where(half == 1, one_bit_scale, scale)
        zero, highest = torch.where(takes_sign, 0, zero), torch.where(takes_sign, 1, highest)
    return make_grid(scale, zero, -half, highest)
