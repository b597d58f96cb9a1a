"""The stem's 3x3, stride 2 max-pool, taken before BatchNorm.

Within a channel, BatchNorm and the activation keep the order of values, or reverse it if the gain is
negative. So the winner of each window can be picked first, and only a quarter of the values normalised.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastbin.ops.backend import dual_op, widened


def _pool(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The winners, and their places in the image."""
    direction = weight.sign().to(x.dtype)[:, None, None]
    _, places = F.max_pool2d(x * direction, 3, 2, 1, return_indices=True)
    pixels = x.permute(0, 2, 3, 1).flatten(1, 2)
    winners = pixels.gather(1, places.permute(0, 2, 3, 1).flatten(1, 2))
    return winners.unflatten(1, places.shape[2:]).permute(0, 3, 1, 2), places


@dual_op("pool")
def pool_extremes(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each window's winner under the BatchNorm gain `weight`, and a note of which it was for `unpool`.

    The reference's note is empty: it finds the winners again rather than keep 8 bytes for each.
    """
    pooled, _ = _pool(x, weight)
    return pooled if x.stride(1) == 1 else pooled.contiguous(), x.new_empty(0)


@dual_op("pool")
def unpool(
    upstream: Tensor, winners: Tensor, x: Tensor, statistics: Tensor, weight: Tensor, sums: Tensor | None
) -> Tensor:
    """Send gradients to the winners, and with BatchNorm's `sums` add what flows through its statistics."""
    _, places = _pool(x, weight)
    gradient = torch.ops.aten.max_pool2d_with_indices_backward(
        upstream, x, [3, 3], [2, 2], [1, 1], [1, 1], False, places
    )
    if sums is None:
        return gradient
    mean, inverse_deviation = statistics[:, :, None, None]
    factor = weight[:, None, None] * inverse_deviation / x[:, 0].numel()
    bias_sum, weight_sum, *_ = sums[:, :, None, None].unbind()
    slope = factor * inverse_deviation * weight_sum
    total = widened(gradient).addcmul_(x, slope, value=-1).add_(slope * mean - factor * bias_sum)
    return total.to(x.dtype)
