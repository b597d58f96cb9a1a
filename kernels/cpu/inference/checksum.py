"""A quick checksum of scattered memory."""

import numpy as np
from numba import int32

from fastbin.kernels.cpu import vectors as v
from fastbin.kernels.cpu.compiling import kernel

RUN = 64
"""Words that are read together."""


@kernel
def checksum(pieces: np.ndarray) -> int:
    """`pieces` is int64 [pieces, 3]: an address, its 32-bit words, and the words from one run's start to the next."""
    state = v.lane_numbers(RUN)
    for piece in range(len(pieces)):
        words, size = v.pointer(pieces[piece, 0], int32), pieces[piece, 1]
        for start in range(0, size, pieces[piece, 2]):
            mixed = (state ^ v.load(words, start, RUN, size - start)) * 0x2545F491
            state = mixed ^ ((mixed >> 15) & 0x1FFFF)
    return v.total(state)
