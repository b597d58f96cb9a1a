"""Uniform quantizers that learn their step (LSQ) or their clipping level (PACT)."""

import torch
from torch import Tensor, nn

from fastbin.ops.backend import widened
from fastbin.ops.quantize import Encoding, encode_tensor, fake_quantize, measure_range
from fastbin.ops.rules import make_grid
from fastbin.ops.weights import QuantizedWeight
from fastbin.quantizers.base import WeightQuantizer, with_gradient_of
from fastbin.quantizers.minmax import RangedInput
from fastbin.quantizers.running_range import RunningRange
from fastbin.quantizers.spec import QuantizerSpec

_SMALLEST_STEP = 1e-6


def _levels(bits: Tensor, signed: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Zero point, lowest and highest code. One signed bit is the sign."""
    half = 2.0 ** (bits.to(dtype) - 1)
    return torch.where(signed, 0, -half), -half, torch.where(signed, (half - 1).clamp(min=1), half - 1)


def _lsq_grid(bits: Tensor, signed: Tensor, magnitude: Tensor, change: Tensor, elements: int) -> Tensor:
    """The step is LSQ's initial one plus a learned change.

    The data then sets a buffer and never a parameter, which would differ between ranks for good.
    """
    zero, low, high = _levels(bits, signed, magnitude.dtype)
    positive_levels = high - zero
    step = (2 * magnitude * positive_levels.rsqrt() + change).abs()
    damped = step * (elements * positive_levels).rsqrt()
    return make_grid(with_gradient_of(step.clamp(min=_SMALLEST_STEP), damped), zero, low, high)


class LsqInput(RangedInput):
    """Learned step size. It is signed if the first batch holds a negative value."""

    rule = "round_lsq"
    undecayed = ("step_change",)

    def __init__(self, spec: QuantizerSpec, channels: int) -> None:
        super().__init__(spec, channels)
        self.step_change = nn.Parameter(torch.zeros(1))

    def grid(self, elements: int = 1) -> Tensor:
        return _lsq_grid(self.bits, self.range.is_signed, self.range.magnitude, self.step_change, elements)

    def encoding(self, x: Tensor) -> Encoding:
        self.settle_range(x)
        return Encoding(self.grid(x.shape[1:].numel()), self.rule)


class LsqWeight(WeightQuantizer):
    """Learned step size, one for the layer."""

    adjustable = approximates = True
    undecayed = ("step_change",)

    def __init__(self, spec: QuantizerSpec, weight: Tensor) -> None:
        super().__init__(spec, weight)
        self.step_change = nn.Parameter(torch.zeros(1))
        self.range = RunningRange(momentum=0.0)

    def quantize(self, weight: Tensor, dtype: torch.dtype) -> QuantizedWeight:
        self.range.prime(weight)
        magnitude = self.range.magnitude
        if not self.range.is_primed:
            # Until training fixes it, the step follows the weights, which may still be replaced.
            magnitude = magnitude.where(self.range.state[:, 3] > 0, measure_range(weight)[2].sum())
        grid = _lsq_grid(self.bits, torch.ones_like(self.range.is_signed), magnitude, self.step_change, weight.numel())
        with torch.no_grad():
            encoded = encode_tensor(weight, Encoding(grid, "round_lsq"))
        value = fake_quantize(weight, grid, "round_lsq")
        return QuantizedWeight(value.to(dtype), encoded.codes, encoded.scale.expand(len(weight)))


class PactInput(RangedInput):
    """Clips at a learned level, which a penalty pulls down. Signed inputs are clipped on both sides."""

    rule = "round_pact"
    undecayed = ("clip",)

    def __init__(self, spec: QuantizerSpec, channels: int, clip: float = 10.0, decay: float = 1e-4) -> None:
        super().__init__(spec, channels)
        self.clip = nn.Parameter(torch.tensor([float(clip)]))
        self.decay = decay

    def grid(self) -> Tensor:
        clip = widened(self.clip).abs()
        zero, low, high = _levels(self.bits, self.range.is_signed, clip.dtype)
        step = clip / (high - zero)
        return make_grid(with_gradient_of(step.clamp(min=_SMALLEST_STEP), step), zero, low, high)

    def penalty(self) -> Tensor:
        return self.decay * self.clip.square().sum()
