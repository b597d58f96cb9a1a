"""What the critic's forward and backward kernels share: tile sizes, loads and the arithmetic on scores.

Scores are held in base 2, where an exponential is one instruction.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastbin.kernels.launch import ceil_div, tile

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}

# Two for each multiprocessor of an H100. It is fixed so that the order of the sums is the same on any card.
_PROGRAMS = 264
_MOST_SPLITS = 64
_LEAST_SPAN = 256


def tile_sizes(held: int, stream: Tensor, dtype: torch.dtype) -> dict[str, int]:
    """Launch options for programs that each keep HELD of `held` rows and stream STREAMED rows at a time."""
    width = tile(stream.shape[-1], 16, 512)
    if dtype == torch.float32 or width == 512:
        rows, streamed, warps = (32, 32, 8) if width <= 128 else (16, 16, 8)
    elif width == 256:
        rows, streamed, warps = 64, 32, 8
    else:
        rows, streamed, warps = (128, 64, 8) if held >= 4096 else (64, 64, 4)
    stages = 3 if streamed * width * stream.itemsize <= 16384 else 2  # within gfx942's 64 KiB of shared memory
    return {"HELD": rows, "STREAMED": streamed, "WIDTH": width, "num_warps": warps, "num_stages": stages}


def split_stream(length: int, programs: int, step: int) -> tuple[int, int]:
    """Cut a stream into enough spans, of `programs` programs each, to fill a card: (count, rows each)."""
    wanted = max(1, min(_PROGRAMS // max(programs, 1), length // _LEAST_SPAN, _MOST_SPLITS))
    span = max(1, ceil_div(length, wanted * step)) * step
    return max(1, ceil_div(length, span)), span


@triton.jit
def load_rows(
    matrix: tl.tensor, rows: tl.tensor, present: tl.tensor, FEATURES: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, WIDTH)[None, :]
    offsets = rows.to(tl.int64)[:, None] * FEATURES + columns
    return tl.load(matrix + offsets, present[:, None] & (columns < FEATURES), other=0.0)


@triton.jit
def store_rows(
    matrix: tl.tensor,
    rows: tl.tensor,
    present: tl.tensor,
    values: tl.tensor,
    FEATURES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, WIDTH)[None, :]
    offsets = rows.to(tl.int64)[:, None] * FEATURES + columns
    tl.store(matrix + offsets, values, present[:, None] & (columns < FEATURES))


@triton.jit
def load_ids(ids: tl.tensor, rows: tl.tensor, present: tl.tensor) -> tl.tensor:
    return tl.load(ids + rows, present, other=0).to(tl.int32)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """A Chebyshev fit on [0, 1], with relative error 4e-8. log(1 + x) would lose the many tiny terms."""
    fit = 0.00512610212 * x - 0.0290740646
    fit = fit * x + 0.0775160866
    fit = fit * x - 0.136022476
    fit = fit * x + 0.190768807
    fit = fit * x - 0.24835399
    fit = fit * x + 0.333181217
    fit = fit * x - 0.49999445
    return (fit * x + 0.999999966) * x


@triton.jit
def softplus_and_sigmoid(scores: tl.tensor) -> tl.tuple:
    """Both functions of `scores * ln 2`, from one exponential. A score of -inf gives two zeros."""
    small = tl.exp2(-tl.abs(scores))
    return tl.maximum(scores, 0.0) * LN_2 + log1p(small), tl.where(scores >= 0, 1.0, small) / (1.0 + small)
