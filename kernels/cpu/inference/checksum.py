"""A quick test of whether scattered memory has changed."""

import numpy as np
from numba import int32, uint8

from fastbin.kernels.cpu import vectors as v
from fastbin.kernels.cpu.compiling import kernel

_RUN = 32
"""Words that are read together."""
_AHEAD = 8
_ODD = 0x2545F491


@kernel
def checksum(pieces: np.ndarray) -> int:
    """A hash of every byte of `pieces`, which is int64 [pieces, 2]: an address and a number of bytes."""
    state, ends = v.lane_numbers(_RUN), 0
    for piece in range(len(pieces)):
        v.prefetch(v.pointer(pieces[min(piece + _AHEAD, len(pieces) - 1), 0], int32), 0)
        address, size = pieces[piece, 0], pieces[piece, 1]
        for start in range(0, size // 4, _RUN):
            mixed = (state ^ v.load(v.pointer(address, int32), start, _RUN, size // 4 - start)) * _ODD
            state = mixed ^ ((mixed >> 15) & 0x1FFFF)
        for byte in range(size - size % 4, size):
            ends = ends * _ODD + v.read(v.pointer(address + byte, uint8))
    return v.total(state) + ends
