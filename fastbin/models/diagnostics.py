"""Signs of a quantized net's health, for the log."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fastbin.layers import QuantLayer, quantized_layers
from fastbin.layers.base import tapped
from fastbin.ops import rules
from fastbin.ops.backend import widened
from fastbin.quantizers.running_range import is_recomputing

_SAMPLED_ELEMENTS = 1 << 18  # of each input; plenty for a share


class _InputCounts:
    """Counts one layer's inputs, those with a positive value, and those beyond the quantizer's range."""

    def __init__(self, layer: QuantLayer) -> None:
        self.layer = layer
        self.shares: list[Tensor] = []

    @torch.no_grad()
    def append(self, x: Tensor) -> None:
        quantizer = self.layer.input_quantizer
        if quantizer is None or not quantizer.enabled or x.numel() == 0 or is_recomputing():
            return
        x = widened(quantizer.prepare(x[: max(1, _SAMPLED_ELEMENTS // x[0].numel())]))
        grid = quantizer.grid()
        if rules.is_sign(quantizer.rule):
            x = x + rules.column(grid, rules.SHIFT)
            positive, clipped = x >= 0, x.abs() >= 1  # a hardtanh before the sign leaves exactly 1
        else:
            codes, passes = rules.quantize(x, grid, "round_closed", with_passes=True)
            assert passes is not None
            positive, clipped = codes > rules.column(grid, rules.ZERO), ~passes
        self.shares.append(torch.stack([positive.float().mean(), clipped.float().mean()]))


class Diagnostics:
    """Watch a forward pass, then read three shares. Reading waits for the device.

    flip_rate: weights whose code changed since the last reading.
    sign_balance: inputs whose quantized value is above 0; a healthy binary layer is far from 0 and from 1.
    clipped_share: inputs beyond the quantizer's range, which is [-1, 1] for a sign.
    """

    def __init__(self, model: nn.Module) -> None:
        self.layers = list(quantized_layers(model).values())
        self.counts = [_InputCounts(layer) for layer in self.layers]
        self.codes: list[Tensor] | None = None

    @contextmanager
    def watch(self) -> Iterator[None]:
        with tapped(self.layers, self.counts):
            yield

    @torch.no_grad()
    def read(self) -> dict[str, float]:
        """Input shares are means over layers. A share with nothing behind it yet is left out."""
        result = {}
        codes = [
            layer.quantized_weight().codes for layer in self.layers if layer.weight_quantizer is not None
        ]
        if self.codes:
            flips = torch.stack(
                [(new != old).sum() for new, old in zip(codes, self.codes, strict=True)]
            ).sum()
            result["flip_rate"] = flips.item() / sum(new.numel() for new in codes)
        self.codes = codes
        if shares := [share for counts in self.counts for share in counts.shares]:
            result["sign_balance"], result["clipped_share"] = torch.stack(shares).mean(0).tolist()
        for counts in self.counts:
            counts.shares.clear()
        return result
