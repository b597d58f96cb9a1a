"""The sums that a least-squares fit of a layer needs, over patches of its input."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from fastbin.ops.geometry import Geometry
from fastbin.ops.int8_products import are_exact_on_this_cpu

_ROWS_AT_ONCE = 4096


class Pixels(NamedTuple):
    """Places in an [N, C, H, W] tensor."""

    image: Tensor
    row: Tensor
    column: Tensor

    @classmethod
    def drawn(cls, x: Tensor, share: float, generator: torch.Generator) -> "Pixels":
        """This share of x's pixels, at random, in the order of memory."""
        images, _, height, width = x.shape
        total = images * height * width
        if share < 1:
            places = torch.randperm(total, generator=generator, device="cpu")[: int(share * total) + 1].sort().values
        else:
            places = torch.arange(total, device="cpu")
        return cls(*torch.unravel_index(places.to(x.device), (images, height, width)))

    def of(self, x: Tensor) -> Tensor:
        """[pixels, C], in float32."""
        return x.movedim(1, -1)[self].float()


def patches(x: Tensor, geometry: Geometry, window: tuple[int, int], pixels: Pixels, padding: float) -> Tensor:
    """What the filters see at these pixels of the output, as [groups, pixels, (height width inputs)]."""
    x = x.movedim(1, -1)
    if any(sides := (geometry.left, geometry.right, geometry.top, geometry.bottom)):
        x = F.pad(x, (0, 0, *sides), value=padding)
    _, height, width, channels = x.shape
    down, across = (torch.arange(side, device=x.device) for side in window)
    taps = (down[:, None] * geometry.dilation_y * width + across * geometry.dilation_x).flatten()
    corners = (pixels.image * height + pixels.row * geometry.stride_y) * width + pixels.column * geometry.stride_x
    seen = x.reshape(-1, channels).index_select(0, (corners[:, None] + taps).flatten())
    return rearrange(seen, "(pixel tap) (group i) -> group pixel (tap i)", tap=len(taps), group=geometry.groups)


class Regression(NamedTuple):
    """Means over the patches a, which have K numbers, and the targets t, one for each of a group's filters."""

    covariance: Tensor
    """Of a with a: [groups, K, K]."""
    cross: Tensor
    """Of t with a: [groups, filters, K]."""
    input_mean: Tensor
    """[groups, K]."""
    target_mean: Tensor
    """[groups, filters]."""
    rows: int


class Moments:
    """Adds up patches and their targets. Its size does not depend on their number."""

    def __init__(self) -> None:
        self.rows = 0
        self._waiting: list[tuple[Tensor, Tensor]] = []
        self._sums: list[Tensor] = []

    def add(self, inputs: Tensor, targets: Tensor) -> None:
        """Inputs, int8 codes or floats, are [groups, rows, K], and targets [groups, rows, filters]."""
        self._waiting.append((inputs, targets))
        self.rows += inputs.shape[1]
        if sum(each.shape[1] for each, _ in self._waiting) >= _ROWS_AT_ONCE:
            self._flush()

    def _flush(self) -> None:
        if not self._waiting:
            return
        inputs, targets = (torch.cat(parts, 1) for parts in zip(*self._waiting, strict=True))
        self._waiting = []
        for a, t in zip(inputs.split(2 * _ROWS_AT_ONCE, 1), targets.split(2 * _ROWS_AT_ONCE, 1), strict=True):
            floats = a.float()
            is_exact = a.dtype == torch.int8 and a.is_cpu and len(a) == 1 and a.shape[2] > 1 and are_exact_on_this_cpu()
            gram = torch._int_mm(a[0].T, a[0])[None] if is_exact and a.shape[1] > 1 else floats.mT @ floats
            terms = [gram, t.mT @ floats, floats.sum(1), t.sum(1)]
            if self._sums:
                torch._foreach_add_(self._sums, terms)
            else:
                self._sums = [term.to(torch.float32 if a.is_mps else torch.float64) for term in terms]

    def regression(self, zero: float, centred: bool) -> Regression:
        """The means, for inputs less `zero`. If `centred`, products are taken around the means, as a bias allows."""
        self._flush()
        gram, cross, inputs, targets = (total.div_(self.rows) for total in self._sums)
        gram.baddbmm_(inputs[:, :, None], inputs[:, None], alpha=-1)
        cross.baddbmm_(targets[:, :, None], inputs[:, None], alpha=-1)
        inputs = inputs - zero
        if not centred:
            gram.baddbmm_(inputs[:, :, None], inputs[:, None])
            cross.baddbmm_(targets[:, :, None], inputs[:, None])
        self._sums = []
        return Regression(gram.float(), cross.float(), inputs.float(), targets.float(), self.rows)
