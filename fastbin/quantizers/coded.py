"""Bases for quantizers that are written in plain PyTorch, and still run on the integer product."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastbin.ops import rules
from fastbin.ops.backend import widened
from fastbin.ops.weights import QuantizedWeight
from fastbin.quantizers.inputs import InputQuantizer
from fastbin.quantizers.spec import QuantizerSpec
from fastbin.quantizers.surrogates import with_gradient_of
from fastbin.quantizers.weights import WeightQuantizer


def code_bounds(bits: int, signed: bool = True) -> tuple[int, int]:
    """The lowest and the highest code. One signed bit has the codes -1 and 1."""
    half = 2 ** (bits - 1)
    return (-half, max(half - 1, 1)) if signed else (0, 2 * half - 1)


class CodedInput(InputQuantizer):
    """Inputs as scale() * codes(x) + offset(). A subclass implements `codes`, and the others if it has them."""

    signed = True
    """Whether the codes lie around 0, or from 0 up. `code_bounds` has the range."""

    def __init__(self, spec: QuantizerSpec, channels: int, standardize: bool = False) -> None:
        super().__init__(spec, channels, standardize)
        self.rule = "sign_identity" if spec.bits == 1 and self.signed else "round"

    def codes(self, x: Tensor) -> Tensor:
        """Whole numbers as floats, in the shape of x, with the gradient that is to reach x."""
        raise NotImplementedError

    def scale(self) -> Tensor:
        """One positive number, which may be learned."""
        return torch.ones((), device=self.signature.device)

    def real_view(self, x: Tensor) -> Tensor:
        return super().prepare(x)

    def _step(self) -> Tensor:
        return widened(self.scale()).reshape(()).clamp(min=rules.SMALLEST_SCALE)

    def prepare(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
            return self.codes(widened(super().prepare(x))) * self._step()

    def grid(self) -> Tensor:
        low, high = code_bounds(self.spec.bits, self.signed)
        zero = 0 if self.signed else -(2 ** (self.spec.bits - 1))
        return rules.make_grid(self._step().detach(), zero, low + zero, high + zero)


class Codes(NamedTuple):
    """Weights as scale * codes + offset. Gradients flow through all three."""

    codes: Tensor
    """Whole numbers within `code_bounds`, as floats, in the shape of the weights."""
    scale: Tensor | float = 1.0
    """One number, or one for each filter."""
    offset: Tensor | None = None
    """One number, or one for each filter."""


class CodedWeight(WeightQuantizer):
    """A subclass implements `codes`."""

    def codes(self, weight: Tensor) -> Codes:
        """The parts of weights of shape [outputs, inputs, height, width], which are float32 or wider."""
        raise NotImplementedError

    def quantize(self, weight: Tensor, dtype: torch.dtype) -> QuantizedWeight:
        weight = widened(weight)
        with torch.autocast("cpu" if weight.is_meta else weight.device.type, enabled=False):
            parts = self.codes(weight)
        # Whatever they are, the values are then those of codes that a file can hold.
        bits, codes = self.spec.bits, parts.codes.detach()
        whole = rules.sign(codes) if bits == 1 else codes.round().clamp(*code_bounds(bits))
        ones = weight.new_ones(len(weight))
        scale = ones * (parts.scale.flatten() if isinstance(parts.scale, Tensor) else parts.scale)
        offset = None if parts.offset is None else ones * parts.offset.flatten()
        value = with_gradient_of(whole, parts.codes) * scale.view(-1, 1, 1, 1)
        if offset is not None:
            value, offset = value + offset.view(-1, 1, 1, 1), offset.detach()
        int8 = whole.to(torch.int8, memory_format=torch.channels_last)
        return QuantizedWeight(value.to(dtype), int8, scale.detach(), offset=offset)
