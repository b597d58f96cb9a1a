"""What every reader of per-pixel targets produces."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from fastbin.data.images import read_image
from fastbin.errors import FastbinError

VOID = -1


@dataclass(frozen=True)
class DenseSample:
    """An image and its target, which are read when it is called."""

    image: Path | Callable[[], Tensor]
    read_target: Callable[[], Tensor]
    target_file: Path | None = None
    bit_depth: int | None = None

    def __call__(self) -> tuple[Tensor, Tensor]:
        """A uint8 (3, H, W) image and its (H, W) target: int16 classes or VOID; metres, or 0 if missing."""
        image, target = self.pixels(), self.read_target()
        if image.shape[1:] != target.shape:
            raise FastbinError(
                f"{self.target_file} has {target.shape[1]}x{target.shape[0]} pixels, but {self.image} has "
                f"{image.shape[2]}x{image.shape[1]}."
            )
        return image, target

    def pixels(self) -> Tensor:
        return read_image(self.image, bit_depth=self.bit_depth) if isinstance(self.image, Path) else self.image()


@dataclass(frozen=True)
class DenseDataset:
    train: list[DenseSample]
    val: list[DenseSample]
    classes: tuple[str, ...] = ()
    """Empty for depth."""
    mirror: bool = True
    """Whether a mirrored object keeps its class."""
    split_metadata: dict[str, Any] = field(default_factory=dict)
    """For the model file: the record of both splits' images."""


def measured_depth(depth: Tensor, max_depth: float | None = None) -> Tensor:
    """Zero wherever the sensor gave nothing usable."""
    usable = depth.isfinite() & (depth > 0)
    return depth.where(usable if max_depth is None else usable & (depth <= max_depth), 0).float()
