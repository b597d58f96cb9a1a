"""Refitting a layer's filters by least squares, and rounding them so that the errors cancel (arXiv 2210.17323)."""

from typing import NamedTuple

import torch
from einops import rearrange, repeat
from torch import Tensor

from fastbin.calibration.moments import Regression

_DAMPING = 0.01
_DAMPING_PER_UNKNOWN = 2.0  # times unknowns over rows: few rows must not pull the weights far
_CLIPPINGS = 14  # sixths of an octave
_TRIED = (0.87, 1.0, 1.15)  # times the scale that is best without error feedback
_BLOCK = 64
_PRUNED_SHARE = 0.05  # with more zeros than this a layer was pruned, and they stay zeros


class Levels(NamedTuple):
    """A weight is scale * (code - zero), for a code of this many bits."""

    bits: int
    zero: float = 0.0

    @property
    def lowest(self) -> int:
        return -(2 ** (self.bits - 1))

    @property
    def highest(self) -> int:
        return 2 ** (self.bits - 1) - 1

    def nearest(self, steps: Tensor) -> Tensor:
        """The nearest code - zero."""
        if self.zero == 0:
            return steps.round().clamp_(self.lowest, self.highest)
        return (steps + self.zero).round_().clamp_(self.lowest, self.highest).sub_(self.zero)


class Rounded(NamedTuple):
    levels: Tensor
    """Codes less their zero point, [groups, filters, K]."""
    scale: Tensor
    """[groups, filters]."""


def fit_filters(filters: Tensor, data: Regression, levels: Levels) -> Rounded:
    """Quantized filters whose outputs come close to the targets. `filters`, [groups, filters, K], is the prior."""
    order = data.covariance.diagonal(dim1=1, dim2=2).sum(0).argsort()
    residual = (data.cross - filters @ data.covariance)[:, :, order]
    factor = _damped_cholesky(data.covariance[:, order][:, :, order], data.rows)
    refitted = filters[:, :, order] + torch.cholesky_solve(residual.mT, factor).mT
    # With H = L Lᵀ the loss is the squared norm of (error @ L), whose last entry depends on the last column alone.
    # So the columns go from last to first: the inputs that vary most come first, while others can make up for them.
    pivots = factor.diagonal(dim1=1, dim2=2)
    scales = torch.stack([plain_scale(refitted, pivots.square(), levels) * share for share in _TRIED], 1)
    steps = rearrange(refitted[:, None] / scales[..., None], "g tried o k -> g k (tried o)").contiguous()
    kept = None
    if (filters == 0).float().mean() > _PRUNED_SHARE and levels.zero == 0:
        kept = repeat(filters[:, :, order] != 0, "g o k -> g k (tried o)", tried=len(_TRIED))
    rounded, misses = _round_with_feedback(steps, factor / pivots[:, None], levels, kept)
    losses = (pivots.square()[:, None] @ misses.square_()).view_as(scales) * scales.square()
    best = losses.argmin(1, keepdim=True)
    rounded = rearrange(rounded, "g k (tried o) -> g tried o k", tried=len(_TRIED))
    chosen = rounded.gather(1, repeat(best, "g 1 o -> g 1 o k", k=len(order)))[:, 0]
    return Rounded(chosen[:, :, order.argsort()], scales.gather(1, best)[:, 0])


def round_plainly(filters: Tensor, levels: Levels) -> Rounded:
    """Each weight of [groups, filters, K] to its nearest level, on the scale of least error."""
    scale = plain_scale(filters, torch.ones_like(filters[:, 0]), levels)
    return Rounded(levels.nearest(filters / scale[:, :, None]), scale)


def _damped_cholesky(covariance: Tensor, rows: int) -> Tensor:
    """The lower factor. The damping is added to `covariance` in place."""
    diagonal = covariance.diagonal(dim1=1, dim2=2)
    typical = (diagonal.clamp_(min=0) + diagonal.mean(1, keepdim=True)) / 2
    damping = typical.where(typical > 0, 1) * (_DAMPING + _DAMPING_PER_UNKNOWN * diagonal.shape[1] / rows)
    for _ in range(8):  # rounding in the sums can leave it short of positive definite
        diagonal += damping
        factor, failures = torch.linalg.cholesky_ex(covariance)
        if not failures.any():
            break
        damping = damping * 10
    return factor


def plain_scale(filters: Tensor, importance: Tensor, levels: Levels) -> Tensor:
    """Each filter's scale with the least weighted error when every weight goes to its nearest level."""
    largest = filters.abs().amax(2, keepdim=True)
    whole = largest.where(largest > 1e-20, 1e-8) / (levels.highest + 0.5)
    shares = torch.exp2(-torch.arange(_CLIPPINGS, device=filters.device) / 6)
    steps, errors = filters / whole, []
    for share in shares.tolist():
        errors.append(levels.nearest(steps / share).mul_(share).sub_(steps).square_() @ importance[:, :, None])
    return (whole * shares[torch.stack(errors).argmin(0)])[:, :, 0]


def _round_with_feedback(steps: Tensor, feedback: Tensor, levels: Levels, kept: Tensor | None) -> tuple[Tensor, Tensor]:
    """Round [groups, K, filters] from its last row up, after adding to each row what makes up for those below.

    Where `kept` is False the level is 0. Returns the levels, and how far each lies from the number that was rounded.
    """
    rounded, errors, wanted = torch.empty_like(steps), torch.empty_like(steps), steps.clone()
    for end in range(steps.shape[1], 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        wanted[:, start:end].baddbmm_(feedback[:, end:, start:end].mT, errors[:, end:])
        within = feedback[:, start:end, start:end].mT.contiguous()
        for row in range(end - 1, start - 1, -1):
            this, at = slice(row, row + 1), row - start
            wanted[:, this].baddbmm_(within[:, at : at + 1, at + 1 :], errors[:, row + 1 : end])
            nearest = levels.nearest(wanted[:, this])
            if kept is not None:
                nearest *= kept[:, this]
            rounded[:, this] = nearest
            errors[:, this] = steps[:, this] - nearest
    return rounded, wanted.sub_(rounded)
