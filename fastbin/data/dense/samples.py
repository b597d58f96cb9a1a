"""What every reader of per-pixel targets produces."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

VOID = -1

DenseSample = Callable[[], tuple[Tensor, Tensor]]
"""Reads a uint8 (3, H, W) image and its (H, W) target: int16 classes or VOID; metres, or 0 if missing."""


@dataclass(frozen=True)
class DenseDataset:
    train: list[DenseSample]
    val: list[DenseSample]
    classes: tuple[str, ...] = ()
    """Empty for depth."""
    mirror: bool = True
    """Whether a mirrored object keeps its class."""


def measured_depth(depth: Tensor, max_depth: float | None = None) -> Tensor:
    """Zero wherever the sensor gave nothing usable."""
    usable = depth.isfinite() & (depth > 0)
    return depth.where(usable if max_depth is None else usable & (depth <= max_depth), 0).float()
