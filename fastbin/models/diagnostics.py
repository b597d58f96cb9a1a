"""Signs of a quantized net's health, for the log."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fastbin.layers import quantized_layers
from fastbin.layers.base import tapped
from fastbin.layers.derived import refresh_derived
from fastbin.ops import rules
from fastbin.ops.backend import widened
from fastbin.quantizers import InputQuantizer
from fastbin.quantizers.running_range import is_recomputing

_SAMPLED_ELEMENTS = 1 << 18  # of each input; plenty for a share


class _LastInput:
    """Keeps a sample of the last input that a layer saw."""

    sample: Tensor | None = None

    def append(self, x: Tensor) -> None:
        if x.numel() > 0 and not is_recomputing():
            self.sample = x.detach()[: max(1, _SAMPLED_ELEMENTS // x[0].numel())].clone()


def _shares(quantizer: InputQuantizer, x: Tensor) -> Tensor:
    """The shares of x with a positive quantized value, and beyond the quantizer's range."""
    if quantizer.has_own_forward or quantizer.overrides("real_view", InputQuantizer):
        # A user's rule does not tell its range, but its surrogate shows where a gradient passes.
        with torch.enable_grad():
            values = quantizer.requantize(x := x.clone().requires_grad_())
            slopes = torch.autograd.grad(values.sum(), x)[0] if values.requires_grad else torch.zeros_like(x)
        return torch.stack([(values > 0).float().mean(), (slopes == 0).float().mean()])
    x, grid = widened(quantizer.prepare(x)), rules.columns(quantizer.grid())
    if rules.is_sign(quantizer.rule):
        x = x + grid.shift
        positive, clipped = x >= 0, x.abs() >= 1  # a hardtanh before the sign leaves exactly 1
    else:
        codes, passes = rules.quantize(x, grid, "round_closed", with_passes=True)
        assert passes is not None
        positive, clipped = codes > grid.zero, ~passes
    return torch.stack([positive.float().mean(), clipped.float().mean()])


class Diagnostics:
    """Watch a forward pass, then read three shares. Reading waits for the device.

    flip_rate: weights whose code changed since the last reading, or since this object was made.
    sign_balance: inputs whose quantized value is above 0; a healthy binary layer is far from 0 and from 1.
    clipped_share: inputs beyond the quantizer's range, which is [-1, 1] for a sign.
    """

    def __init__(self, model: nn.Module) -> None:
        layers = quantized_layers(model).values()
        self._weighted = [layer for layer in layers if layer.weight_quantizer and layer.weight_quantizer.has_codes]
        self._inputs = {layer: _LastInput() for layer in layers if layer.quantizes_input}
        self._codes = self._weight_codes()

    @torch.no_grad()
    def _weight_codes(self) -> list[Tensor]:
        refresh_derived(nn.ModuleList(self._weighted))
        return [layer.quantized_weight().codes for layer in self._weighted]

    @contextmanager
    def watch(self) -> Iterator[None]:
        with tapped(self._inputs, self._inputs.values()):
            yield

    @torch.no_grad()
    def read(self) -> dict[str, float]:
        """Input shares are means over layers. A share with nothing behind it is left out."""
        result = {}
        before, self._codes = self._codes, self._weight_codes()
        if before:
            flips = [(new != old).sum() for new, old in zip(self._codes, before, strict=True)]
            result["flip_rate"] = torch.stack(flips).sum().item() / sum(map(torch.numel, before))
        shares = []
        for layer, last in self._inputs.items():
            if last.sample is not None and layer.input_quantizer is not None:
                shares.append(_shares(layer.input_quantizer, last.sample))
            last.sample = None
        if shares:
            result["sign_balance"], result["clipped_share"] = torch.stack(shares).mean(0).tolist()
        return result
