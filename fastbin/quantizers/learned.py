"""Uniform quantizers that learn their step (LSQ) or their clipping level (PACT)."""

import torch
from torch import Tensor, nn

from fastbin.ops.backend import widened
from fastbin.ops.quantize import Encoding, encode_tensor, fake_quantize
from fastbin.ops.ranges import BATCHES, MAGNITUDE, ranges_of_rows
from fastbin.ops.rules import SCALE, make_grid
from fastbin.ops.weights import QuantizedWeight
from fastbin.quantizers.ranged import RangedInput
from fastbin.quantizers.running_range import Learned, RunningRange, is_recomputing, is_signed
from fastbin.quantizers.spec import QuantizerSpec
from fastbin.quantizers.surrogates import with_gradient_of
from fastbin.quantizers.weights import WeightQuantizer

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
    """Learned step size. It is signed if the first step's batch holds a negative value."""

    rule = "round_lsq"
    undecayed = ("step_change",)

    def __init__(self, spec: QuantizerSpec, channels: int) -> None:
        super().__init__(spec, channels)
        self.step_change = nn.Parameter(torch.zeros(1))

    def learned(self) -> Learned:
        return Learned(self.step_change, 0.0)

    def grid_of(self, ranges: Tensor, elements: int = 1) -> Tensor:
        return _lsq_grid(self.bits, is_signed(ranges), ranges[:, MAGNITUDE], self.step_change, elements)


class LsqWeight(WeightQuantizer):
    """Learned step size, one for the layer."""

    adjustable = approximates = True
    undecayed = ("step_change",)

    def __init__(self, spec: QuantizerSpec, weight: Tensor) -> None:
        super().__init__(spec, weight)
        self.step_change = nn.Parameter(torch.zeros(1))
        self.range = RunningRange(momentum=None)

    def _grid(self, weight: Tensor) -> Tensor:
        running, learned = self.range, Learned(self.step_change, 0.0)
        looks_ahead = running.looks_ahead and not is_recomputing()
        if looks_ahead:
            if not torch.compiler.is_compiling():
                running.begin_call(weight)
            running.look_ahead(weight, learned)
        ranges = running.current()
        if not running.is_primed and not running.is_running:
            # Until training fixes it, the step follows the weights, which may still be replaced.
            follows = (ranges[:, BATCHES] == 0) | (learned.is_untrained & (running.trials_left > 0))
            ranges = ranges_of_rows(weight.detach().reshape(1, -1)).where(follows, ranges)
        signed = torch.ones_like(self.step_change, dtype=torch.bool)
        grid = _lsq_grid(self.bits, signed, ranges[:, MAGNITUDE], self.step_change, weight.numel())
        if looks_ahead:
            if not torch.compiler.is_compiling():
                running.note_grid(grid)
            running.update(ranges.new_empty(3, 0), 0)
        return grid

    def forget_data(self) -> None:
        self.range.restart(Learned(self.step_change, 0.0))

    def learned_step(self, weight: Tensor) -> Tensor:
        return self._grid(weight)[0, SCALE]

    def quantize(self, weight: Tensor, dtype: torch.dtype) -> QuantizedWeight:
        grid = self._grid(weight)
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
        self.decay, self._first_clip = decay, float(clip)

    def learned(self) -> Learned:
        return Learned(self.clip, self._first_clip)

    def grid_of(self, ranges: Tensor, elements: int = 1) -> Tensor:
        clip = widened(self.clip).abs()
        zero, low, high = _levels(self.bits, is_signed(ranges), clip.dtype)
        step = clip / (high - zero)
        return make_grid(with_gradient_of(step.clamp(min=_SMALLEST_STEP), step), zero, low, high)

    def penalty(self) -> Tensor:
        return self.decay * self.clip.square().sum()
