"""Uniform quantizers whose levels span the observed range."""

from torch import Tensor

from fastbin.ops.backend import uses_kernels
from fastbin.ops.ranges import range_grid
from fastbin.ops.weights import FilterRule
from fastbin.quantizers.ranged import RangedInput
from fastbin.quantizers.spec import QuantizerSpec
from fastbin.quantizers.weights import FilterQuantizer


class MinMaxInput(RangedInput):
    """Per-tensor and affine, over the running range of earlier steps."""

    rule = "round"

    def __init__(self, spec: QuantizerSpec, channels: int, momentum: float = 0.1) -> None:
        super().__init__(spec, channels, momentum)

    def grid_of(self, ranges: Tensor, elements: int = 1) -> Tensor:
        return range_grid(uses_kernels(ranges), ranges, self.bits)


class MinMaxWeight(FilterQuantizer):
    """Symmetric, with a scale per filter. `scale_gradient` lets the gradient reach the scale as well."""

    adjustable = approximates = True

    def __init__(self, spec: QuantizerSpec, weight: Tensor, scale_gradient: bool = True) -> None:
        super().__init__(spec, weight)
        self.how = FilterRule("round", scale_gradient=scale_gradient)

    def settings(self) -> Tensor:
        return self.bits.view(1, 1)
