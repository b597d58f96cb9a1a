"""Weight codes at their true width: a stream of bits, lowest first, with no gaps but at its end."""

import numpy as np
import torch
from torch import Tensor


def packed_size(count: int, bits: int) -> int:
    return (count * bits + 7) // 8


def pack_bits(levels: Tensor, bits: int) -> Tensor:
    """uint8 numbers below 2^bits as a row of bytes."""
    stream = np.unpackbits(levels.reshape(-1, 1).numpy(), axis=1, count=bits, bitorder="little")
    return torch.from_numpy(np.packbits(stream, bitorder="little"))


def unpack_bits(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` numbers that `pack_bits` stored."""
    stream = np.unpackbits(packed.numpy(), count=count * bits, bitorder="little").reshape(count, bits)
    levels = stream[:, 0].copy()
    for bit in range(1, bits):
        levels |= stream[:, bit] << bit
    return torch.from_numpy(levels)


def code_levels(bits: int, has_zero_point: bool) -> tuple[int, int]:
    """The lowest code, and the distance from one code to the next. A sign's codes are -1 and 1."""
    return -(2 ** (bits - 1)), 2 if bits == 1 and not has_zero_point else 1
