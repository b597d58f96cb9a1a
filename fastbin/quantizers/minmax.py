"""Uniform quantizers whose levels span the observed range."""

from typing import Any

from torch import Tensor

from fastbin.ops.backend import uses_kernels
from fastbin.ops.quantize import Encoding
from fastbin.ops.ranges import range_grid
from fastbin.ops.weights import FilterRule
from fastbin.quantizers.base import FilterQuantizer, InputQuantizer
from fastbin.quantizers.running_range import RunningRange, is_recomputing
from fastbin.quantizers.spec import QuantizerSpec


class RangedInput(InputQuantizer):
    """An input quantizer that starts from the range of the data."""

    adjustable = approximates = True

    def __init__(self, spec: QuantizerSpec, channels: int, momentum: float = 0.0) -> None:
        super().__init__(spec, channels)
        self.range = RunningRange(momentum)

    @property
    def needs_input(self) -> bool:
        return self.range.needs_input

    def settle_range(self, x: Tensor) -> None:
        self.range.prime(x)
        self.range.warn_if_unset()

    def encoding(self, x: Tensor) -> Encoding:
        self.settle_range(x)
        return super().encoding(x)

    def watch(self, x: Tensor) -> None:
        self.range.watch(x)


class MinMaxInput(RangedInput):
    """Per-tensor and affine, over the running range of earlier steps."""

    rule = "round"

    def __init__(self, spec: QuantizerSpec, channels: int, momentum: float = 0.1) -> None:
        super().__init__(spec, channels, momentum)
        self._last_grid: Tensor | None = None

    def grid(self) -> Tensor:
        return range_grid(uses_kernels(self.range.state), self.range.state, self.bits)

    def encoding(self, x: Tensor) -> Encoding:
        if not self.range.is_running:
            return super().encoding(x)
        # The range has moved on since the pass that is being repeated.
        if is_recomputing() and self._last_grid is not None:
            return Encoding(self._last_grid, self.rule)
        self._last_grid = super().encoding(x).grid
        return Encoding(self._last_grid, self.rule, observe=True)

    def record(self, observed: Tensor) -> None:
        self.range.update(observed)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_last_grid": None}


class MinMaxWeight(FilterQuantizer):
    """Symmetric, with a scale per filter. `scale_gradient` lets the gradient reach the scale as well."""

    adjustable = approximates = True

    def __init__(self, spec: QuantizerSpec, weight: Tensor, scale_gradient: bool = True) -> None:
        super().__init__(spec, weight)
        self.how = FilterRule("round", scale_gradient=scale_gradient)

    def settings(self) -> Tensor:
        return self.bits.view(1, 1)
