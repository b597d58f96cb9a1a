"""Exact convolution of integer codes with PyTorch's own operators."""

import torch
from torch import Tensor

from fastbin.ops import host, rules
from fastbin.ops.geometry import Geometry

_EXACT_IN_FLOAT32 = 2**24


def _in_floats(x: Tensor, w: Tensor, geometry: Geometry, largest_x: float, largest_w: int) -> Tensor:
    """Convolve integer-valued floats, in slices of channels whose sums float32 can hold."""
    largest_sum = largest_x * largest_w * w.shape[1:].numel()
    if largest_sum > _EXACT_IN_FLOAT32 and host.is_readable(w):
        largest_sum = largest_x * max(w.abs().sum((1, 2, 3)).tolist())
    if largest_sum <= _EXACT_IN_FLOAT32 or x.dtype == torch.float64:
        return geometry.convolve(x, w).round_()  # Winograd and FFT algorithms come out slightly off
    channels = int(_EXACT_IN_FLOAT32 // (largest_x * largest_w * w[0, 0].numel()))
    if channels == 0:
        return geometry.convolve(x.double(), w.double()).round_().float()
    slices = zip(x.unflatten(1, (geometry.groups, -1)).split(channels, 2), w.split(channels, 1), strict=True)
    parts = [geometry.convolve(part.flatten(1, 2), filters).round_().long() for part, filters in slices]
    return sum(parts[1:], parts[0]).float()


def scaled_accumulators(
    codes: Tensor,
    grid: Tensor | None,
    weight_codes: Tensor,
    weight_zero: Tensor | None,
    factor: Tensor,
    geometry: Geometry,
) -> Tensor:
    """Each filter's `factor` times the exact sum of (code - zero) * (weight code - weight zero).

    The result has the dtype of `factor`. Without a grid the zero point is 0, and the codes are -1, 0 or 1.
    """
    _, zero, low, high, *_ = (1, 0, -1, 0) if grid is None else rules.columns(grid)
    x, w, largest_w = codes.to(factor.dtype), weight_codes.to(factor.dtype), 128
    if grid is not None:
        x -= zero
    if weight_zero is not None:
        w, largest_w, factor = 2 * (w - weight_zero), 510, factor / 2  # it may be a half-integer
    with torch.autocast("cpu" if codes.is_meta else codes.device.type, enabled=False):
        sums = _in_floats(x, w, geometry, 255 if isinstance(zero, Tensor) else high - low, largest_w)
    return sums * factor.view(-1, 1, 1)
