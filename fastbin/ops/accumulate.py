"""Exact convolution of integer codes with PyTorch's own operators."""

from functools import cache

import torch
from torch import Tensor

from fastbin.ops import host, rules
from fastbin.ops.geometry import Geometry

_EXACT_IN_FLOAT32 = 2**24
_PIXELS_TO_REPAY_PACKING = 512  # oneDNN repacks a window's weights for as long as a float product of this many takes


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


def _as_matmul(codes: Tensor, zero: int, weight_codes: Tensor, factor: Tensor) -> Tensor:
    """The 1x1 case, with nothing to pack."""
    images, channels, height, width = codes.shape
    # Through one dimension, since the product misreads the free stride of a dimension of size 1.
    rows, filters = (tensor.movedim(1, -1).reshape(-1).view(-1, channels) for tensor in (codes, weight_codes))
    sums = torch._int_mm(rows, filters.T)
    if zero:
        sums.sub_(torch._int_mm(rows.new_ones(1, channels), filters.T), alpha=zero)
    out = sums.float().mul_(factor).view(images, height, width, -1).movedim(-1, 1)
    return out.detach()  # as a view, it could not be followed by an in-place activation


def _as_convolution(
    codes: Tensor, zero: int, weight_codes: Tensor, factor: Tensor, geometry: Geometry, dtype: torch.dtype
) -> Tensor:
    """oneDNN's int8 convolution, about three times as fast as its float32 one. It takes unsigned inputs."""
    if geometry.is_linear(codes, weight_codes.shape):
        pixels = _as_convolution(codes.transpose(0, 2), zero, weight_codes, factor, geometry, dtype)
        return pixels.transpose(0, 2).detach()
    unsigned, options = geometry.evened(codes, zero).view(torch.uint8) + 128, geometry.options()
    # Packing ignores the scales' values, but reads them one by one, so it gets a single one.
    packed = torch.ops.onednn.qconv_prepack(weight_codes, factor[:1], 1.0, zero + 128, *options, list(unsigned.shape))
    no_zero = torch.zeros_like(factor, dtype=torch.int64)
    direct = dtype if dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported() else factor.dtype
    return torch.ops.onednn.qconv_pointwise(
        unsigned, 1.0, zero + 128, packed, factor, no_zero, None, *options, 1.0, 0, direct, "none", [], ""
    )


@cache
def _has_integer_products() -> bool:
    """Without AVX-512 VNNI, PyTorch's int8 matmul is a plain loop. If oneDNN is kept from it, its sums saturate."""
    if not (torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx512_vnni")):
        return False
    codes, factor = (
        torch.full((32, 256, 1, 1), 127, dtype=torch.int8, device="cpu"),
        torch.ones(32, device="cpu").float(),
    )
    sums = _as_matmul(codes, -128, codes, factor), _as_convolution(codes, -128, codes, factor, Geometry(), factor.dtype)
    return all(bool((each == 255 * 127 * 256).all()) for each in sums)


def _in_integers(
    codes: Tensor, zero: float, weight_codes: Tensor, factor: Tensor, geometry: Geometry, dtype: torch.dtype
) -> Tensor | None:
    """The product on a CPU's int8 instructions, or None where floats are faster."""
    if not (_has_integer_products() and factor.dtype == torch.float32 and -128 <= zero <= 127):
        return None
    pixels = codes.numel() // (codes.shape[1] * geometry.stride_y * geometry.stride_x)
    if geometry.is_matmul(weight_codes.shape) and codes.shape[1] > 1 and 0 < pixels < 4 * _PIXELS_TO_REPAY_PACKING:
        return _as_matmul(codes, int(zero), weight_codes, factor)
    if pixels > (_PIXELS_TO_REPAY_PACKING if weight_codes.shape[2:].numel() > 1 else 0):
        return _as_convolution(codes, int(zero), weight_codes, factor, geometry, dtype)
    return None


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
    _, zero, low, high, *_ = (1, 0, -1, 0) if grid is None else rules.columns(grid)
    is_known = host.is_readable(codes) and not isinstance(zero, Tensor)
    if is_known and weight_zero is None:
        out = _in_integers(codes, zero, weight_codes, factor, geometry, dtype)
        if out is not None:
            return out
    x, w, largest_w = codes.to(factor.dtype), weight_codes.to(factor.dtype), 128
    if grid is not None:
        x -= zero
    if weight_zero is not None:
        w, largest_w, factor = 2 * (w - weight_zero), 510, factor / 2  # it may be a half-integer
    with torch.autocast("cpu" if codes.is_meta else codes.device.type, enabled=False):
        sums = _in_floats(x, w, geometry, 255 if isinstance(zero, Tensor) else high - low, largest_w)
    return sums.mul_(factor.view(-1, 1, 1))
