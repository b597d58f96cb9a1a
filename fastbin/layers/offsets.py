"""What offsets on the weights and on the inputs add to a product of codes.

With weights w + b and inputs x + a, padded with 0, a window's sum is that of w x, plus b times that of x,
plus a times that of w + b over the taps inside the image.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fastbin.ops.backend import widened
from fastbin.ops.geometry import Geometry


class Offsets(NamedTuple):
    window: tuple[int, int]
    of_filters: Tensor | None
    """b, [outputs]."""
    of_taps: Tensor | None
    """a times each tap's sum of w + b over the input channels, [outputs, 1, height, width]."""

    @classmethod
    def of(cls, weight: Tensor, of_filters: Tensor | None, of_inputs: Tensor | None) -> "Offsets | None":
        """None if there are none. `weight` is w + b, [outputs, inputs, height, width]."""
        if of_filters is None and of_inputs is None:
            return None
        of_taps = None if of_inputs is None else of_inputs.reshape(()) * widened(weight).sum(1, keepdim=True)
        return cls((weight.shape[2], weight.shape[3]), of_filters, of_taps)

    def added_to(self, output: Tensor, pixel_sums: Tensor, geometry: Geometry) -> Tensor:
        """`pixel_sums` are those of x over each group's channels, [N, groups, H, W].

        They need no gradient: the product's backward already works with w + b.
        """
        groups, total = geometry.groups, widened(output)
        with torch.autocast("cpu" if output.is_meta else output.device.type, enabled=False):
            if self.of_filters is not None:
                sums = geometry.convolve(pixel_sums, pixel_sums.new_ones(groups, 1, *self.window))
                if groups > 1:
                    sums = sums[:, :, None].expand(-1, -1, len(self.of_filters) // groups, -1, -1).flatten(1, 2)
                total = total + self.of_filters[:, None, None] * sums
            if self.of_taps is not None:
                inside = self.of_taps.new_ones(1, 1, *pixel_sums.shape[2:])
                total = total + geometry._replace(groups=1).convolve(inside, self.of_taps)
        return total.to(output.dtype)


def pixel_sums(x: Tensor, groups: int, dtype: torch.dtype, zero: Tensor | float = 0.0) -> Tensor:
    """The sums of x - zero over each group's channels."""
    return x.unflatten(1, (groups, -1)).sum(2, dtype=dtype) - zero * (x.shape[1] // groups)
