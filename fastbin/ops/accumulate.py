"""Exact convolution of integer codes with PyTorch's own operators."""

from functools import cache

import torch
from torch import Tensor

from fastbin.ops.geometry import Geometry
from fastbin.ops.rules import HIGH, LOW, ZERO, is_readable

_EXACT_IN_FLOAT32 = 2**24
_PIXELS_TO_REPAY_PACKING = 512  # oneDNN repacks a window's weights for as long as a float product of this many takes


def _in_floats(x: Tensor, w: Tensor, geometry: Geometry, largest_x: float, largest_w: int) -> Tensor:
    """Convolve integer-valued floats, in slices of channels whose sums float32 can hold."""
    largest_sum = largest_x * largest_w * w[0].numel()
    if largest_sum > _EXACT_IN_FLOAT32 and is_readable(w):
        largest_sum = largest_x * max(w.abs().sum((1, 2, 3)).tolist())
    if largest_sum <= _EXACT_IN_FLOAT32 or x.dtype == torch.float64:
        return geometry.convolve(x, w).round_()  # Winograd and FFT algorithms come out slightly off
    channels = int(_EXACT_IN_FLOAT32 // (largest_x * largest_w * w[0, 0].numel()))
    if channels == 0:
        return geometry.convolve(x.double(), w.double()).round_().float()
    slices = zip(x.unflatten(1, (geometry.groups, -1)).split(channels, 2), w.split(channels, 1), strict=True)
    parts = [geometry.convolve(part.flatten(1, 2), filters).round_().long() for part, filters in slices]
    return sum(parts[1:], parts[0]).float()


def _in_integers(
    codes: Tensor, zero: int, weight_codes: Tensor, factor: Tensor, geometry: Geometry, dtype: torch.dtype
) -> Tensor:
    """oneDNN's int8 convolution, about three times as fast as its float32 one. It takes unsigned inputs."""
    if len(codes) > 1 and codes.shape[2:].numel() == 1 and geometry == Geometry():
        # A linear layer's rows go several times faster as the pixels of one image.
        pixels = _in_integers(codes.transpose(0, 2), zero, weight_codes, factor, geometry, dtype)
        return pixels.transpose(0, 2).detach()  # as a view, it could not be followed by an in-place activation
    unsigned, options = geometry.evened(codes, zero).view(torch.uint8) + 128, geometry.options()
    # Packing ignores the scales' values, but reads them one by one, so it gets a single one.
    packed = torch.ops.onednn.qconv_prepack(weight_codes, factor[:1], 1.0, zero + 128, *options, list(unsigned.shape))
    no_zero = torch.zeros(len(factor), dtype=torch.int64)
    return torch.ops.onednn.qconv_pointwise(
        unsigned, 1.0, zero + 128, packed, factor, no_zero, None, *options, 1.0, 0, dtype, "none", [], ""
    )


@cache
def _integers_are_exact() -> bool:
    """They are not on CPUs without VNNI, whose 16-bit partial sums saturate, and some builds lack the op."""
    codes = torch.full((1, 64, 3, 3), 127, dtype=torch.int8)
    try:
        total = _in_integers(codes, -128, codes.repeat(2, 1, 1, 1), torch.ones(2), Geometry(), torch.float32)
    except (AttributeError, RuntimeError):
        return False
    return total.flatten().tolist() == [255 * 127 * codes.numel()] * 2


def scaled_accumulators(
    codes: Tensor,
    grid: Tensor | None,
    weight_codes: Tensor,
    weight_zero: Tensor | None,
    factor: Tensor,
    geometry: Geometry,
    dtype: torch.dtype,
) -> Tensor:
    """Each filter's `factor` times the exact sum of (code - zero) * (weight code - weight zero).

    The result is in `dtype` or wider. Without a grid the zero point is 0, and the codes are -1, 0 or 1.
    """
    known = is_readable(codes) and is_readable(factor)
    row = [0.0, 0.0, -1.0, 0.0] if grid is None else grid[0].tolist() if known else None
    pixels = codes.shape[0] * codes.shape[2] * codes.shape[3] // (geometry.stride_y * geometry.stride_x)
    repays_packing = known and (pixels >= _PIXELS_TO_REPAY_PACKING or weight_codes.shape[2:].numel() == 1)
    suits_integers = repays_packing and weight_zero is None and factor.dtype == torch.float32 and codes.numel() > 0
    if row is not None and suits_integers and -128 <= row[ZERO] <= 127 and _integers_are_exact():
        direct = dtype if dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported() else factor.dtype
        return _in_integers(codes, int(row[ZERO]), weight_codes, factor, geometry, direct)
    x, w, largest_w = codes.to(factor.dtype), weight_codes.to(factor.dtype), 128
    if grid is not None:
        x -= grid[0, ZERO]
    if weight_zero is not None:
        w, largest_w, factor = 2 * (w - weight_zero), 510, factor / 2  # it may be a half-integer
    with torch.autocast("cpu" if codes.is_meta else codes.device.type, enabled=False):
        sums = _in_floats(x, w, geometry, 255 if row is None else row[HIGH] - row[LOW], largest_w)
    return sums.mul_(factor[:, None, None])
