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
_CLIPPING_COST = 2.0  # clipped values come in patches and all err one way, so pooling does not average them out
_OWN_SHARE = 0.75  # of a channel's own best scale: the weights take up the ratios, and must be rounded too
_HARMLESS = 1e-3  # a relative squared error that is not worth giving up one scale, which runtimes fuse best
_NEGLIGIBLE = 1e-2  # of the median channel's power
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

    def best_scales(self, bits: int, importance: Tensor | None, by_channel: bool) -> InputScales:
        """The scales of least expected error.

        Args:
            importance: What a unit of squared error in each channel costs. None is for a depthwise layer, whose
                channels never meet: each one's error counts against its own size.
            by_channel: Whether each channel may have its own scale. At 8 bits it gets one only where that is needed.
        """
        used = self.counts[:, :, 1:].sum((0, 1)).nonzero()  # bin 0 holds the zeros, which are exact
        top, half = int(used.max()) + 2 if len(used) else -_SMALLEST * _PER_OCTAVE, 2 ** (bits - 1)
        bins = torch.arange(max(top - (_OCTAVES_SEARCHED + bits) * _PER_OCTAVE, 1), top, device=self.counts.device)
        largest = 2.0 ** ((top - 1) / _PER_OCTAVE + _SMALLEST)
        sizes = torch.exp2((bins - (top - 1)) / _PER_OCTAVE)  # in units of the largest, as are the candidate steps
        counts = rearrange(self.counts[:, :, bins], "channel sign size -> channel (sign size)")
        power, own_share, harmless = counts @ sizes.square().repeat(2), _OWN_SHARE, _HARMLESS
        if importance is None:
            importance = 1 / (power + _NEGLIGIBLE * power.median() + 1e-12)
            own_share, harmless = 1.0, _HARMLESS / 4  # a filter's few inputs do not average its errors out
        ladder = torch.arange(-_PER_OCTAVE, _OCTAVES_SEARCHED * _PER_OCTAVE, device=bins.device)
        steps = torch.exp2(-ladder / _PER_OCTAVE) / (2 * half - 1)
        is_signed = bool(self.counts[:, 1].any())
        below = sorted({*range(0, 2 * half, max(half // 16, 1)), 1, 2, half}) if is_signed else [0]
        # By the number of levels below 0, by channel, and by step.
        errors = torch.stack([counts @ _errors(sizes, steps, levels, 2 * half - 1 - levels) for levels in below])
        shared = importance @ errors
        best = int(shared.amin(1).argmin())
        chosen = shared[best].argmin()[None]
        if by_channel and (bits < 8 or shared.min() > harmless * (importance @ power)):
            best = int((errors.amin(2) @ importance).argmin())
            trust = own_share * counts.sum(1) / (counts.sum(1) + _TRUSTED_COUNT)
            chosen = _by_channel(errors[best], trust, importance)
        return InputScales((steps[chosen] * largest).clamp(min=SMALLEST_SCALE), below[best] - half)


def _errors(sizes: Tensor, steps: Tensor, below: int, above: int) -> Tensor:
    """The expected squared error of a value, as [positive sizes then negative sizes, steps]."""
    sizes = sizes[:, None]
    rounding = sizes.square().minimum(steps.square() / 12)
    clipping = [(sizes - levels * steps).relu().square() for levels in (above, below)]
    return torch.cat([rounding + _CLIPPING_COST * each for each in clipping])


def _by_channel(errors: Tensor, trust: Tensor, importance: Tensor) -> Tensor:
    """Each channel's candidate: between its own best and the common one, then all moved by the best amount."""
    common = (importance @ errors).argmin()
    blended = common + (errors.argmin(1) - common) * trust
    shifts = torch.arange(-_PER_OCTAVE, _PER_OCTAVE + 1, device=errors.device)
    choices = (blended.round().long()[:, None] + shifts).clamp(0, errors.shape[1] - 1)
    return choices[:, (importance @ errors.gather(1, choices)).argmin()]
