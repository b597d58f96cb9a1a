"""What calibration found for one layer. It overrides the layer's quantizers and leaves its weights alone."""

from collections.abc import Mapping
from typing import Any

import torch
from einops import repeat
from torch import Tensor, nn

from fastbin.ops import host
from fastbin.ops.backend import widened
from fastbin.ops.rules import SCALE, make_grid
from fastbin.ops.weights import QuantizedWeight
from fastbin.quantizers.base import Quantizer
from fastbin.quantizers.weights import WeightQuantizer

_SMALLEST_GROWTH = 1e-3
_PARTS = (
    "widths", "input_scale", "input_zero", "input_anchor",
    "weight_scale", "weight_zero", "weight_anchor", "weight_change", "bias_change",
)  # fmt: skip


class LayerFit(nn.Module):
    """Holds while the layer has the bit widths that it was made for. At any others the quantizers' own rules do.

    Args:
        quantizers: The layer's, of its weights and of its input, without those that are None.
        parts: The buffers below, by name. Those that a layer has no use for are left out.
    """

    widths: Tensor
    """The bits of each quantizer."""
    input_scale: Tensor | None
    """[1] or [channels]. The weights' codes make up for its ratio to the first, so the product has one scale."""
    input_zero: Tensor
    """The code of 0."""
    weight_scale: Tensor | None
    """[filters]."""
    weight_zero: Tensor | None
    weight_change: Tensor | None
    """What is added to the latent weights before they are rounded."""
    bias_change: Tensor | None
    input_anchor: Tensor | None
    weight_anchor: Tensor | None
    """The step of a quantizer that learns it, at the time of the fit. The scales grow as that step does."""

    def __init__(self, quantizers: tuple[Quantizer, ...], parts: Mapping[str, Tensor | None]) -> None:
        super().__init__()
        self.quantizers = quantizers  # in a tuple they stay the layer's children alone
        for name in _PARTS:
            self.register_buffer(name, parts.get(name))

    @property
    def holds(self) -> Tensor | bool:
        """A tensor where reading it would wait for a device."""
        if host.is_readable(self.widths):
            return [int(each.bits) for each in self.quantizers] == [round(width) for width in self.widths.tolist()]
        return (torch.stack([each.bits for each in self.quantizers]) == self.widths.round()).all()

    def grid(self, own: Tensor) -> Tensor:
        """The input's grid, given the one-row grid that its quantizer would use."""
        if self.input_scale is None:
            return own
        return host.choose(self.holds, lambda: self._grid(own[0, SCALE]), own)

    def _grid(self, own_step: Tensor) -> Tensor:
        assert self.input_scale is not None
        half = 2.0 ** (self.widths[-1].round() - 1)
        scale = widened(self.input_scale) * _growth(own_step, self.input_anchor)
        return make_grid(scale, self.input_zero.round(), -half, half - 1)

    def weight(self, quantizer: WeightQuantizer, latent: Tensor, dtype: torch.dtype) -> QuantizedWeight:
        """The layer's quantized weights, with a straight-through gradient."""
        holds = self.holds
        if holds is False:
            return quantizer(latent, dtype)
        fitted = self._weight(latent, dtype, quantizer.learned_step(latent))
        if holds is True:
            return fitted
        own = quantizer(latent, dtype)
        parts: list[Any] = [a if a is None else a.where(holds, b) for a, b in zip(fitted, own, strict=True)]
        return QuantizedWeight(*parts)

    def _weight(self, latent: Tensor, dtype: torch.dtype, own_step: Tensor | None) -> QuantizedWeight:
        assert self.weight_scale is not None
        scale = widened(self.weight_scale) * _growth(own_step, self.weight_anchor)
        unit = weight_units(scale, self.input_scale, latent.shape[1])
        weight = widened(latent) if self.weight_change is None else widened(latent) + self.weight_change
        zero = 0.0 if self.weight_zero is None else self.weight_zero
        half = 2.0 ** (self.widths[0].round() - 1)
        steps = weight / unit + zero
        rounded = steps.detach().round()
        codes = rounded.maximum(-half).minimum(half - 1)
        levels = codes - zero
        if steps.requires_grad:
            levels = levels + (steps - steps.detach()) * (codes == rounded)
        codes = codes.to(torch.int8, memory_format=torch.channels_last)
        return QuantizedWeight((levels * unit).to(dtype), codes, scale.detach(), self.weight_zero)

    def bias(self, own: Tensor | None) -> Tensor | None:
        """The bias of the layer's product, given its own."""
        if self.bias_change is None or (holds := self.holds) is False:
            return own
        change = self.bias_change * holds
        return change if own is None else own + change.to(own.dtype)


def weight_units(weight_scale: Tensor, input_scale: Tensor | None, inputs: int) -> Tensor:
    """The real size of one step of each weight's code, as [filters, inputs or 1, 1, 1]."""
    units = weight_scale[:, None]
    if input_scale is not None and len(input_scale) > 1:
        ratios = (input_scale / input_scale[0]).view(-1, inputs)
        units = units / repeat(ratios, "group i -> (group o) i", o=len(units) // len(ratios))
    return units[:, :, None, None]


def _growth(step: Tensor | None, anchor: Tensor | None) -> Tensor | float:
    return 1.0 if step is None or anchor is None else (step / anchor).clamp(min=_SMALLEST_GROWTH)
