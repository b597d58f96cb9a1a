"""A convolution seen as a matrix product: a row per output pixel, and a depth of taps times channels."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Window(NamedTuple):
    """The compile-time shape of a convolution. `inputs` and `outputs` count the channels of one group."""

    height: int
    width: int
    stride_y: int
    stride_x: int
    top: int
    left: int
    dilation_y: int
    dilation_x: int
    groups: int
    inputs: int
    outputs: int
    pointwise: bool

    @property
    def depth(self) -> int:
        return self.height * self.width * self.inputs


def plan_window(weight_shape: list[int], geometry: list[int], may_merge: bool = True) -> tuple[Window, int]:
    """The window that the kernels run, and how many of the layer's groups make one of its groups.

    Depthwise and narrow groups are merged into block-diagonal ones of about 16 channels. That wastes
    tensor-core arithmetic, of which there is plenty, and keeps the loads 16 bytes wide.
    """
    stride_y, stride_x, top, left, bottom, right, dilation_y, dilation_x, groups = (int(n) for n in geometry)
    outputs, inputs, height, width = (int(n) for n in weight_shape)
    merged = 1
    if may_merge and inputs < 16:
        divisors = [n for n in range(1, 32 // inputs + 1) if groups % n == 0]
        merged = next((n for width in (16, 8) for n in divisors if n * inputs % width == 0), divisors[-1])
    pointwise = height * width * stride_y * stride_x == 1 and top + left + bottom + right == 0
    window = Window(
        height, width, stride_y, stride_x, top, left, dilation_y, dilation_x,
        groups // merged, inputs * merged, outputs // groups * merged, pointwise,
    )  # fmt: skip
    return window, merged


def filter_matrix(weight: Tensor, window: Window, merged: int) -> Tensor:
    """The weights as dense [outputs, height, width, inputs], with merged groups on the diagonal."""
    filters = weight.permute(0, 2, 3, 1)
    if merged > 1:
        blocks = filters.unflatten(0, (window.groups, merged, -1))
        filters = torch.diag_embed(blocks.movedim(1, -1), dim1=1, dim2=5)
    return filters.contiguous()


def dot_precision(window: Window) -> str:
    """Follow PyTorch's choice of TF32 for float32 products."""
    library = torch.backends.cuda.matmul if window.pointwise else torch.backends.cudnn.conv  # type: ignore[attr-defined]
    return "tf32" if library.fp32_precision == "tf32" else "ieee"


@triton.jit
def own_columns(program: tl.tensor, GROUPS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """Split a program index into what is left of it, a group and that group's first column.

    Columns vary fastest, so that programs which share their rows run together and meet in the L2.
    """
    TILES: tl.constexpr = (COLUMNS + BLOCK - 1) // BLOCK
    return program // (TILES * GROUPS), program // TILES % GROUPS, program % TILES * BLOCK


@triton.jit
def split_depth(start: tl.tensor, CHANNELS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """Taps and channels of a depth tile. A tile within one tap gets a single tap, which keeps masks small."""
    if CHANNELS % BLOCK == 0:
        taps = start // CHANNELS + tl.arange(0, 1)
        channels = tl.multiple_of(start % CHANNELS, BLOCK) + tl.arange(0, BLOCK)
    else:
        depth = start + tl.arange(0, BLOCK)
        taps, channels = depth // CHANNELS, depth % CHANNELS
    return taps, channels


@triton.jit
def split_pixels(rows: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    lines = rows // width
    return lines // height, lines % height, rows % width


@triton.jit
def tapped_pixels(
    rows: tl.tensor,
    taps: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    WINDOW: tl.constexpr,
) -> tl.tuple:
    """The input pixel under each tap of each output pixel, and whether it is inside the image."""
    valid = taps < WINDOW.height * WINDOW.width
    if WINDOW.pointwise:
        pixels = rows
    else:
        image, out_y, out_x = split_pixels(rows, out_height, out_width)
        y = out_y * WINDOW.stride_y - WINDOW.top + taps // WINDOW.width * WINDOW.dilation_y
        x = out_x * WINDOW.stride_x - WINDOW.left + taps % WINDOW.width * WINDOW.dilation_x
        valid = valid & (y >= 0) & (y < height) & (x >= 0) & (x < width)
        pixels = (image * height + y) * width + x
    return pixels, valid
