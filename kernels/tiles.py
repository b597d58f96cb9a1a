"""Tile sizes of the three convolution kernels: by rule, or from a table that `python -m bench.tune` measured."""

import json
import os
from pathlib import Path

import torch

from fastbin.kernels.launch import ceil_div, tile
from fastbin.kernels.window import Window

PROGRAMS_TO_FILL_A_CARD = 132  # an H100's multiprocessors
TABLE_VARIABLE = "FASTBIN_TILES"

measured: dict[str, dict[str, int]] = (
    json.loads(Path(os.environ[TABLE_VARIABLE]).read_bytes()) if os.environ.get(TABLE_VARIABLE) else {}
)
"""Tiles by `problem_key`. They take the place of the rules."""


def problem_key(kernel: str, window: Window, rows: int, item_bytes: int) -> str:
    """Problems whose rows are within a factor of two share their tiles."""
    shape = f"{window.groups}x{window.inputs}->{window.outputs} {window.height}x{window.width}/{window.stride_y}"
    return f"{kernel} {shape} rows<={tile(rows, 1, 1 << 31)} {item_bytes}B"


def choose_tiles(
    kernel: str, window: Window, rows: int, item_bytes: int, blocks: tuple[int, int, int], warps: int
) -> dict[str, int]:
    if measured and (key := problem_key(kernel, window, rows, item_bytes)) in measured:
        return measured[key]
    sizes = dict(zip(("BLOCK_ROWS", "BLOCK_COLUMNS", "BLOCK_DEPTH"), blocks, strict=True))
    return {**sizes, "num_warps": warps, "num_stages": 2 if torch.version.hip else 3}


def _product_blocks(
    rows: int, columns: int, groups: int, run: int, item_bytes: int, widest: int
) -> tuple[int, int, int]:
    """`run` is the number of channels that lie side by side along the depth."""
    block_columns = tile(columns, 16, widest if item_bytes < 4 else 64)
    programs = ceil_div(rows, 128) * ceil_div(columns, block_columns) * groups
    block_rows = 128 if programs >= PROGRAMS_TO_FILL_A_CARD and item_bytes < 4 else 64
    # An int8 product needs a depth of 32, so with 16 channels a tile spans two taps.
    block_depth = next((size for size in (128, 64) if size * item_bytes <= 128 and run % size == 0), 32)
    return block_rows, block_columns, block_depth


def _product_warps(blocks: tuple[int, int, int]) -> int:
    """Four warps take 64 rows at a time."""
    return 8 if blocks[0] >= 128 and blocks[1] >= 64 else 4


def forward_tiles(window: Window, rows: int) -> dict[str, int]:
    blocks = _product_blocks(rows, window.outputs, window.groups, window.inputs, item_bytes=1, widest=128)
    return choose_tiles("forward", window, rows, 1, blocks, _product_warps(blocks))


def input_gradient_tiles(window: Window, rows: int, item_bytes: int, heavy: bool) -> dict[str, int]:
    """A `heavy` epilogue reads the input or transposes. It takes so many registers that a wide tile would run alone."""
    blocks = _product_blocks(rows, window.inputs, window.groups, window.outputs, item_bytes, 64 if heavy else 128)
    kernel = "input gradient, smooth" if heavy else "input gradient"
    return choose_tiles(kernel, window, rows, item_bytes, blocks, _product_warps(blocks))


def weight_gradient_tiles(window: Window, rows: int, item_bytes: int, reads_input: bool) -> dict[str, int]:
    narrow = item_bytes < 4 and window.inputs % 16 == 0
    block_depth = 128 if narrow and window.inputs % 128 == 0 else 64
    blocks = 64 if narrow else 32, tile(window.outputs, 16, 128 if narrow else 64), block_depth
    kernel = "weight gradient, smooth" if reads_input else "weight gradient"
    return choose_tiles(kernel, window, rows, item_bytes, blocks, warps=block_depth // 16)
