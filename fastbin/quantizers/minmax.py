"""Uniform quantizers whose levels span the observed range."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from fastbin.ops.backend import uses_kernels
from fastbin.ops.quantize import Encoding, measure_range
from fastbin.ops.ranges import merged_range, range_grid
from fastbin.ops.weights import FilterRule
from fastbin.quantizers.base import FilterQuantizer, InputQuantizer
from fastbin.quantizers.running_range import RunningRange, is_recomputing
from fastbin.quantizers.spec import QuantizerSpec

_PASSES_PER_BACKWARD = 16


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


class _RecentPasses:
    """The grids of the last passes, for gradient checkpointing to repeat them after the range has moved on."""

    def __init__(self) -> None:
        self.seen: deque[tuple[Tensor, Tensor]] = deque(maxlen=_PASSES_PER_BACKWARD)
        self.repeated = False

    def add(self, grid: Tensor, observed: Tensor) -> None:
        if self.repeated:
            self.seen.clear()
            self.repeated = False
        self.seen.appendleft((grid, observed))

    def grid_of(self, x: Tensor) -> Tensor:
        """Passes are repeated in no fixed order, so each is known by the range of its input."""
        self.repeated = True
        grids, ranges = zip(*self.seen, strict=True)
        if len(grids) == 1:
            return grids[0]
        distances = torch.stack([merged_range(observed) for observed in ranges]) - merged_range(measure_range(x))
        return torch.stack(grids).index_select(0, distances.abs().sum(1).argmin()[None])[0]


class MinMaxInput(RangedInput):
    """Per-tensor and affine, over the running range of earlier steps."""

    rule = "round"

    def __init__(self, spec: QuantizerSpec, channels: int, momentum: float = 0.1) -> None:
        super().__init__(spec, channels, momentum)
        self._passes = _RecentPasses()

    def grid(self) -> Tensor:
        return range_grid(uses_kernels(self.range.state), self.range.state, self.bits)

    @property
    def needs_input(self) -> bool:
        return self.range.needs_input or (is_recomputing() and len(self._passes.seen) > 1)

    def encoding(self, x: Tensor) -> Encoding:
        if not self.range.is_running:
            return super().encoding(x)
        if is_recomputing() and self._passes.seen:
            return Encoding(self._passes.grid_of(x), self.rule)
        return Encoding(super().encoding(x).grid, self.rule, observe=True)

    def record(self, encoding: Encoding, observed: Tensor) -> None:
        self.range.update(observed)
        if not torch.compiler.is_compiling() and observed.shape[1] > 0:
            self._passes.add(encoding.grid, observed)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_passes": _RecentPasses()}


class MinMaxWeight(FilterQuantizer):
    """Symmetric, with a scale per filter. `scale_gradient` lets the gradient reach the scale as well."""

    adjustable = approximates = True

    def __init__(self, spec: QuantizerSpec, weight: Tensor, scale_gradient: bool = True) -> None:
        super().__init__(spec, weight)
        self.how = FilterRule("round", scale_gradient=scale_gradient)

    def settings(self) -> Tensor:
        return self.bits.view(1, 1)
