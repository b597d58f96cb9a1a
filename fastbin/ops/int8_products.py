"""Exact products by the vendors' int8 libraries: each filter's factor times the sum of (code - zero) * weight."""

from functools import cache

import torch
from torch import Tensor

from fastbin.ops.geometry import Geometry

_FEWEST_GPU_ROWS = 17


def as_matmul(codes: Tensor, zero: Tensor | int, weight_codes: Tensor, factor: Tensor) -> Tensor | None:
    """The 1x1 case, in float32. None for shapes that PyTorch's int8 matmul refuses or, with one input, gets wrong."""
    images, channels, height, width = codes.shape
    if channels == 1 or (
        codes.is_cuda and (images * height * width < _FEWEST_GPU_ROWS or channels % 8 or len(factor) % 8)
    ):
        return None
    # Through one dimension, since the product misreads the free stride of a dimension of size 1.
    rows, filters = (tensor.movedim(1, -1).reshape(-1).view(-1, channels) for tensor in (codes, weight_codes))
    sums = torch._int_mm(rows, filters.T)
    if isinstance(zero, Tensor):
        sums -= zero.int() * filters.sum(1, dtype=torch.int32)
    elif zero:
        sums.sub_(torch._int_mm(rows.new_ones(1, channels), filters.T), alpha=zero)
    out = sums.float().mul_(factor).view(images, height, width, -1).movedim(-1, 1)
    return out.detach()  # as a view, it could not be followed by an in-place activation


def as_convolution(
    codes: Tensor, zero: int, weight_codes: Tensor, factor: Tensor, geometry: Geometry, dtype: torch.dtype
) -> Tensor:
    """oneDNN's int8 convolution, in `dtype` or float32."""
    if geometry.is_linear(codes, weight_codes.shape):
        pixels = as_convolution(codes.transpose(0, 2), zero, weight_codes, factor, geometry, dtype)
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
def are_exact_on_this_cpu() -> bool:
    """Without AVX-512 VNNI, PyTorch's int8 matmul is a plain loop. If oneDNN is kept from it, its sums saturate."""
    if not (torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx512_vnni")):
        return False
    codes, factor = (
        torch.full((32, 256, 1, 1), 127, dtype=torch.int8, device="cpu"),
        torch.ones(32, device="cpu").float(),
    )
    sums = as_matmul(codes, -128, codes, factor), as_convolution(codes, -128, codes, factor, Geometry(), factor.dtype)
    return all(each is not None and bool((each == 255 * 127 * 256).all()) for each in sums)
