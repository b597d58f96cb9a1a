"""The bases of the quantizers of a layer's weights."""

from typing import ClassVar

import torch
from torch import Tensor

from fastbin.ops.weights import FilterRule, QuantizedWeight, quantize_weight
from fastbin.quantizers.base import Quantizer
from fastbin.quantizers.registry import WEIGHT_QUANTIZERS
from fastbin.quantizers.spec import QuantizerSpec


class WeightQuantizer(Quantizer):
    """Quantizes weights of shape [outputs, inputs, height, width]. A linear layer's height and width are 1.

    A subclass implements `quantize` and keeps the integer product. Or it overrides `forward(weight, dtype)`,
    which may then return any tensor of that shape, and gets a float product.

    With `unit_gain` the result is divided by the root of the filter's length. That keeps the output of
    weights near 1 at the size of the input, where no BatchNorm follows to do so.
    """

    registry: ClassVar = WEIGHT_QUANTIZERS

    def __init__(self, spec: QuantizerSpec, weight: Tensor, unit_gain: bool = False) -> None:
        super().__init__(spec)
        self.gain = gain_of(weight) if unit_gain else None

    @classmethod
    def follows_magnitude(cls, spec: QuantizerSpec) -> bool:
        """Whether the quantized weights are about as large as the latent ones."""
        return True

    @property
    def has_own_forward(self) -> bool:
        return self.overrides("forward", WeightQuantizer)

    @property
    def has_codes(self) -> bool:
        """Whether a layer may multiply its codes. If not, the layer multiplies the values that it returns."""
        return not (self.has_own_forward or self._forward_hooks)

    def quantize(self, weight: Tensor, dtype: torch.dtype) -> QuantizedWeight:
        """Codes, scales, and values in `dtype`, the last with the gradient of the latent weights."""
        raise NotImplementedError

    def learned_step(self, weight: Tensor) -> Tensor | None:
        """The size of a step, with its gradient, if that is learned."""
        return None

    def start_epoch(self, weight: Tensor, epoch: float, epochs: float) -> None:
        """Follow a schedule, by writing to buffers in place. `fastbin.start_epoch` calls it."""

    def after_step(self, weight: Tensor) -> None:
        """Constrain the latent weights in place. `fastbin.after_step` calls it."""

    def forward(self, weight: Tensor, dtype: torch.dtype) -> QuantizedWeight:
        quantized = self.quantize(weight, dtype)
        return quantized if self.gain is None else rescaled(quantized, self.gain)


class FilterQuantizer(WeightQuantizer):
    """A quantizer that the filter kernel runs, by the rule `how`."""

    how: FilterRule

    def settings(self) -> Tensor:
        """The rule's numbers, as one row."""
        raise NotImplementedError

    @property
    def batchable(self) -> bool:
        """Whether that kernel is all it does, so that several layers can share a launch."""
        is_changed = self.overrides("quantize", FilterQuantizer) or self.has_own_forward or self.is_hooked
        return not is_changed and self.gain is None

    def with_own_gradient(self, quantized: QuantizedWeight, weight: Tensor) -> QuantizedWeight:
        """The kernel's result, with another gradient if the kernel does not know the right one."""
        return quantized

    def quantize(self, weight: Tensor, dtype: torch.dtype) -> QuantizedWeight:
        rows = quantize_weight(filter_rows(weight), self.settings(), self.how, dtype)
        return self.with_own_gradient(shaped_like(rows, weight), weight)


def gain_of(weight: Tensor) -> float:
    return weight[0].numel() ** -0.5


def filter_rows(weight: Tensor) -> Tensor:
    """A row per filter, in the order that the convolution kernels read."""
    return weight.permute(0, 2, 3, 1).flatten(1)


def shaped_like(rows: QuantizedWeight, weight: Tensor) -> QuantizedWeight:
    """The way back from `filter_rows`."""
    outputs, inputs, height, width = weight.shape
    value, codes = (part.view(outputs, height, width, inputs).permute(0, 3, 1, 2) for part in (rows.value, rows.codes))
    return QuantizedWeight(value, codes, rows.scale, rows.zero, rows.offset)


def rescaled(weight: QuantizedWeight, factor: Tensor | float) -> QuantizedWeight:
    """Multiply by one number, or by one for each filter."""
    if isinstance(factor, Tensor):
        value, factor = weight.value * factor.view(-1, 1, 1, 1), factor.detach()
    else:
        value = weight.value * factor
    offset = None if weight.offset is None else weight.offset * factor
    return QuantizedWeight(value.to(weight.value.dtype), weight.codes, weight.scale * factor, weight.zero, offset)
