"""Masks at one bit per element: a row of bytes per pixel, the first channel in the lowest bit."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fastbin.ops import host


def compare(relation: Callable[..., Tensor], x: Tensor, other: Tensor | float) -> Tensor:
    """1 or 0 in the dtype of x. A CPU vectorises that, and not a comparison whose result is bool."""
    if torch.compiler.is_compiling():
        return relation(x, other).to(x.dtype)
    return relation(x, other, out=torch.empty_like(x))


def pack_mask(flags: Tensor) -> Tensor:
    """uint8 `[N * H * W, ceil(C / 8)]`, with a bit set for each element of `flags`, `[N, C, H, W]`, that is not 0."""
    rows = flags.bool().permute(0, 2, 3, 1)
    if rows.shape[3] % 8:
        rows = F.pad(rows, (0, -rows.shape[3] % 8))
    # One multiplication gathers eight flag bytes into the top byte of their word.
    words = rows.reshape(-1).view(torch.uint8).view(torch.int64) * 0x0102040810204080
    return words.bitwise_right_shift_(56).to(torch.uint8).view(rows.shape[:3].numel(), rows.shape[3] // 8)


def _bits_of_bytes(device: torch.device) -> Tensor:
    return torch.arange(256, device=device)[:, None] >> torch.arange(8, device=device) & 1


_CPU_TABLE = _bits_of_bytes(torch.device("cpu")).float()


def apply_mask(values: Tensor, bits: Tensor) -> Tensor:
    """`values` where their bit is set and 0 elsewhere, in the layout of `values`."""
    images, channels, height, width = values.shape
    is_readable = host.is_readable(bits)
    table = _CPU_TABLE if is_readable else _bits_of_bytes(bits.device)
    flags = F.embedding(bits.int(), table.to(values.dtype)).view(images, height, width, 8 * bits.shape[1])
    flags = flags[..., :channels].permute(0, 3, 1, 2)
    return flags.mul_(values) if is_readable and flags.stride() == values.stride() else values * flags
