"""What a model does to one image, as chains: a convolution or a pool, and the elementwise stages that follow it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastbin.kernels.cpu.inference.stages import Rounding, Threshold
from fastbin.ops.geometry import Geometry


class NotCovered(Exception):
    """The kernels have no form for something. The caller runs it in PyTorch."""


@dataclass(eq=False)
class Feature:
    """One image's floats: the result of `chain` after its first `depth` stages."""

    channels: int
    height: int
    width: int
    chain: "Chain"
    depth: int

    @property
    def size(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width


class Window(NamedTuple):
    height: int = 1
    width: int = 1
    geometry: Geometry = Geometry()


@dataclass(eq=False)
class Convolve:
    source: Feature
    window: Window
    weights: np.ndarray
    """[outputs, inputs, height, width]: int8 with a `rule`, and otherwise float32."""
    rule: Rounding | Threshold | None = None
    """How the source becomes whole numbers."""

    @cached_property
    def is_of_signs(self) -> bool:
        return bool((np.abs(self.weights) == 1).all())


class Reduce(NamedTuple):
    source: Feature
    window: Window
    divisors: np.ndarray | None = None
    """What each window's sum is divided by, or None to take its maximum."""


class Reread(NamedTuple):
    source: Feature


Head = Convolve | Reduce | Reread | None
"""None stands for the caller's input."""


@dataclass(eq=False)
class Chain:
    """Its stages are those of the kernels, with a `Feature` or an [H, W, C] array in place of `Pixels`."""

    order: int
    head: Head
    stages: list[Any] = field(default_factory=list)
    features: list[Feature] = field(default_factory=list)


def operands(stage: Any) -> list[Feature]:
    return [part for part in stage if isinstance(part, Feature)]


class Graph:
    def __init__(self, channels: int, height: int, width: int) -> None:
        self.chains: list[Chain] = []
        self.input = self._start(None, channels, height, width)

    def _start(self, head: Head, channels: int, height: int, width: int) -> Feature:
        chain = Chain(len(self.chains), head)
        chain.features.append(Feature(channels, height, width, chain, 0))
        self.chains.append(chain)
        return chain.features[0]

    def slide(self, head: Convolve | Reduce) -> Feature:
        """The result of a convolution or a pool."""
        source, (height, width, geometry) = head.source, head.window
        filters = head.weights.shape if isinstance(head, Convolve) else (source.channels,) * 2 + (height, width)
        return self._start(head, filters[0], *geometry.output_size((1, *source.size), filters))

    def apply(self, x: Feature, stage: Any) -> Feature:
        """The result of a stage. It joins the chain of x if that ends at x and comes after all that the stage reads."""
        if x is not x.chain.features[-1] or any(other.chain.order >= x.chain.order for other in operands(stage)):
            x = self._start(Reread(x), *x.size)
        x.chain.stages.append(stage)
        x.chain.features.append(Feature(*x.size, x.chain, x.depth + 1))
        return x.chain.features[-1]
