"""Where a convolution's taps fall, worked out once for each shape."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Axis(NamedTuple):
    """One of a convolution's two directions."""

    inputs: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    before: int

    def tapped(self) -> np.ndarray:
        """[outputs, taps]: the input under each tap, which may lie in the padding."""
        return np.arange(self.outputs)[:, None] * self.stride + np.arange(self.taps) * self.dilation - self.before

    def inside(self) -> np.ndarray:
        return (self.tapped() >= 0) & (self.tapped() < self.inputs)


def axes_of(
    geometry: Sequence[int], input_size: Sequence[int], output_size: Sequence[int], window: Sequence[int]
) -> tuple[Axis, Axis] | None:
    """Rows and columns. None for a grouped convolution."""
    stride_y, stride_x, top, left, _, _, dilation_y, dilation_x, groups = geometry
    rows = Axis(input_size[0], output_size[0], window[0], stride_y, dilation_y, top)
    return (rows, Axis(input_size[1], output_size[1], window[1], stride_x, dilation_x, left)) if groups == 1 else None


def over_pixels(rows: np.ndarray, columns: np.ndarray, combine: np.ufunc) -> np.ndarray:
    """[output pixels, taps], from an [outputs, taps] array for each direction."""
    return combine(rows[:, None, :, None], columns[None, :, None, :]).reshape(len(rows) * len(columns), -1)


def integers(values: object) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values, np.int64))
