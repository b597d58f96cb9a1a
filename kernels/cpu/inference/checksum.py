"""Quick tests of whether scattered memory has changed."""

import numpy as np
from numba import int32, int64

from fastbin.kernels.cpu import vectors as v
from fastbin.kernels.cpu.compiling import kernel

RUN = 32
"""Words that are read together."""
_AHEAD = 8


@kernel
def checksum(pieces: np.ndarray) -> int:
    """`pieces` is int64 [pieces, 3]: an address, its 32-bit words, and the words from one run's start to the next."""
    state = v.lane_numbers(RUN)
    for piece in range(len(pieces)):
        v.prefetch(v.pointer(pieces[min(piece + _AHEAD, len(pieces) - 1), 0], int32), 0)
        words, size = v.pointer(pieces[piece, 0], int32), pieces[piece, 1]
        for start in range(0, size, pieces[piece, 2]):
            mixed = (state ^ v.load(words, start, RUN, size - start)) * 0x2545F491
            state = mixed ^ ((mixed >> 15) & 0x1FFFF)
    return v.total(state)


@kernel
def still_hold(words: np.ndarray) -> bool:
    """`words` is int64 [words, 2]: an address and its value. None is read after the first that differs."""
    for word in range(len(words)):  # noqa: SIM110
        if v.read(v.pointer(words[word, 0], int64)) != words[word, 1]:
            return False
    return True
