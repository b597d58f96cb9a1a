"""The scales and the zero point that round a layer's input with the least error."""

from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from fastbin.ops.rules import SMALLEST_SCALE

_PER_OCTAVE = 8
_SMALLEST, _LARGEST = -40, 32  # octaves
_BINS = (_LARGEST - _SMALLEST) * _PER_OCTAVE
_OCTAVES_SEARCHED = 12
_CLIPPING_COST = 3.0  # clipped values come in patches and all err one way, so pooling does not average them out
_OWN_SHARE = 0.75  # of a channel's own best scale: the weights take up the ratios, and must be rounded too
_TRUSTED_COUNT = 100  # a channel with fewer values than this leans on the common scale


class InputScales(NamedTuple):
    scale: Tensor
    """[1] or [channels]."""
    zero: int
    """The code of 0."""


class Histogram:
    """How many of each channel's values have each sign and size. The sizes are logarithmic, so any range fits."""

    def __init__(self, channels: int, device: torch.device) -> None:
        self.counts = torch.zeros(channels, 2, _BINS, device=device)

    def add(self, rows: Tensor) -> None:
        """Count rows of shape [pixels, channels]."""
        sizes = rows.abs().clamp_(min=2.0**_SMALLEST).log2_().sub_(_SMALLEST).mul_(_PER_OCTAVE)
        bins = sizes.nan_to_num_().clamp_(max=_BINS - 1).round_().add_(rows < 0, alpha=_BINS).long()
        bins += torch.arange(rows.shape[1], device=rows.device) * 2 * _BINS
        self.counts.view(-1).index_add_(0, bins.flatten(), rows.new_ones(1).expand(bins.numel()))

    def best_scales(self, bits: int, importance: Tensor, per_channel: bool) -> InputScales:
        """The scales of least expected error, where a unit of it in each channel costs `importance`, [channels]."""
        used = self.counts[:, :, 1:].sum((0, 1)).nonzero()  # bin 0 holds the zeros, which are exact
        top, half = int(used.max()) + 2 if len(used) else -_SMALLEST * _PER_OCTAVE, 2 ** (bits - 1)
        bins = torch.arange(max(top - (_OCTAVES_SEARCHED + bits) * _PER_OCTAVE, 1), top, device=importance.device)
        sizes = torch.exp2(bins / _PER_OCTAVE + _SMALLEST)
        counts = rearrange(self.counts[:, :, bins], "channel sign size -> channel (sign size)")
        # Candidates run from coarse to fine, in units of the largest value.
        ladder = torch.arange(-_PER_OCTAVE, _OCTAVES_SEARCHED * _PER_OCTAVE, device=bins.device)
        steps = torch.exp2(-ladder / _PER_OCTAVE) / (2 * half - 1)
        is_signed = bool(self.counts[:, 1].any())
        below = sorted({*range(0, 2 * half, max(half // 16, 1)), 1, 2, half}) if is_signed else [0]
        tables = torch.stack([_errors(sizes / sizes[-1], steps, levels, 2 * half - 1 - levels) for levels in below])
        best = int(((importance @ counts) @ tables).amin(1).argmin())
        errors = counts @ tables[best]
        chosen = (importance @ errors).argmin()[None]
        if per_channel:
            chosen = _by_channel(errors, int(chosen), counts.sum(1), importance)
        return InputScales((steps[chosen] * sizes[-1]).clamp(min=SMALLEST_SCALE), below[best] - half)


def _errors(sizes: Tensor, steps: Tensor, below: int, above: int) -> Tensor:
    """The expected squared error of a value, as [positive sizes then negative sizes, steps]."""
    sizes = sizes[:, None]
    rounding = sizes.square().minimum(steps.square() / 12)
    clipping = [(sizes - levels * steps).relu().square() for levels in (above, below)]
    return torch.cat([rounding + _CLIPPING_COST * each for each in clipping])


def _by_channel(errors: Tensor, common: int, counts: Tensor, importance: Tensor) -> Tensor:
    """Each channel's candidate: between its own best and the common one, then all moved by the best amount."""
    blended = common + (errors.argmin(1) - common) * _OWN_SHARE * counts / (counts + _TRUSTED_COUNT)
    shifts = torch.arange(-_PER_OCTAVE, _PER_OCTAVE + 1, device=errors.device)
    choices = (blended.round().long()[:, None] + shifts).clamp(0, errors.shape[1] - 1)
    return choices[:, (importance @ errors.gather(1, choices)).argmin()]
