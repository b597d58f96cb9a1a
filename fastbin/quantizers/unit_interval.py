"""Quantizers with fixed levels: DoReFa's, and BBG's 0/1 activations."""

import torch
from torch import Tensor

from fastbin.ops.backend import widened
from fastbin.ops.quantize import Encoding, encode_tensor, fake_quantize
from fastbin.ops.rules import SMALLEST_SCALE, make_grid
from fastbin.ops.weights import QuantizedWeight
from fastbin.quantizers.inputs import InputQuantizer
from fastbin.quantizers.spec import QuantizerSpec
from fastbin.quantizers.weights import WeightQuantizer


def _unit_grid(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """2^bits levels from 0 to 1."""
    half = 2.0 ** (bits.to(dtype) - 1)
    return make_grid(1 / (2 * half - 1), -half, -half, half - 1)


class StepInput(InputQuantizer):
    """BBG: 1 above 0.5 and otherwise 0. The gradient passes strictly between 0 and 1."""

    rule = "round_open"
    only_binary = True
    table: Tensor

    def __init__(self, spec: QuantizerSpec, channels: int, standardize: bool = False) -> None:
        super().__init__(spec, channels, standardize)
        self.register_buffer("table", make_grid(torch.ones(1), low=0.0))

    def grid(self) -> Tensor:
        return widened(self.table)


class DorefaInput(InputQuantizer):
    """x clipped to [0, 1] and rounded to 2^bits levels."""

    rule = "round_closed"
    adjustable = True
    unit: Tensor

    def __init__(self, spec: QuantizerSpec, channels: int, standardize: bool = False) -> None:
        super().__init__(spec, channels, standardize)
        self.register_buffer("unit", torch.ones(()), persistent=False)  # follows the model's dtype

    def grid(self) -> Tensor:
        return self.fitted(_unit_grid(self.bits, widened(self.unit).dtype))


class DorefaWeight(WeightQuantizer):
    """tanh(w) stretched over [-1, 1] and rounded to 2^bits levels. 0 is not among them."""

    adjustable = True

    @classmethod
    def follows_magnitude(cls, spec: QuantizerSpec) -> bool:
        return False

    def quantize(self, weight: Tensor, dtype: torch.dtype) -> QuantizedWeight:
        squashed = widened(weight).tanh()
        largest = squashed.abs().amax()
        unit = squashed / (2 * largest.where(largest > SMALLEST_SCALE, 1)) + 0.5
        grid = _unit_grid(self.bits, unit.dtype)
        with torch.no_grad():
            encoded = encode_tensor(unit, Encoding(grid, "round"))
        value = 2 * fake_quantize(unit, grid, "round") - 1
        scale = (2 * encoded.scale).expand(len(weight))
        return QuantizedWeight(value.to(dtype), encoded.codes, scale, grid.new_full((1,), -0.5))
