"""Tile sizes of the three convolution kernels: a rule, and the variants of it that `auto` tries."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from fastbin.kernels.launch import ceil_div, tile
from fastbin.kernels.window import Window

PROGRAMS_TO_FILL_A_CARD = 132  # an H100's multiprocessors


class Variant(NamedTuple):
    """Factors on the rule's tile, and pipeline stages on top of its own."""

    columns: float = 1
    depth: float = 1
    stages: int = 0


VARIANTS = {
    "triton": Variant(),
    "triton, narrow tile": Variant(columns=0.5),
    "triton, wide tile": Variant(columns=2),
    "triton, long pipeline": Variant(stages=1),
    "triton, small footprint": Variant(depth=0.5, stages=-1),
}
"""None changes a tile's rows, which give the shape of the partial sums that the forward kernel returns."""
_variant = ContextVar("tile_variant", default="triton")


class _NoNewTile(Exception):
    pass


def in_variant(name: str, launcher: Callable[..., Any], *arguments: Any) -> Any:
    """The launcher's result with this variant's tiles, or None if they would be the rule's own."""
    token = _variant.set(name)
    try:
        return launcher(*arguments)
    except _NoNewTile:
        return None
    finally:
        _variant.reset(token)


def _varied(blocks: tuple[int, int, int], warps: int, all_columns: int) -> dict[str, int]:
    (rows, columns, depth), variant = blocks, VARIANTS[_variant.get()]
    columns = min(max(int(columns * variant.columns), 16), max(tile(all_columns, 16, 256), columns))
    depth = max(int(depth * variant.depth), 32)
    if variant != Variant() and not variant.stages and (rows, columns, depth) == blocks:
        raise _NoNewTile
    stages = (2 if torch.version.hip else 3) + variant.stages
    return {
        "BLOCK_ROWS": rows,
        "BLOCK_COLUMNS": columns,
        "BLOCK_DEPTH": depth,
        "num_warps": warps,
        "num_stages": stages,
    }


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
    return _varied(blocks, _product_warps(blocks), window.outputs)


def input_gradient_tiles(window: Window, rows: int, item_bytes: int, heavy: bool) -> dict[str, int]:
    """A `heavy` epilogue reads the input or transposes. It takes so many registers that a wide tile would run alone."""
    blocks = _product_blocks(rows, window.inputs, window.groups, window.outputs, item_bytes, 64 if heavy else 128)
    return _varied(blocks, _product_warps(blocks), window.inputs)


def weight_gradient_tiles(window: Window, item_bytes: int, source_bytes: int) -> dict[str, int]:
    """A deep tile of float32 inputs would not fit the 99 KiB of shared memory that consumer cards have."""
    narrow = item_bytes < 4 and window.inputs % 16 == 0
    block_depth = 128 if narrow and window.inputs % 128 == 0 and source_bytes < 4 else 64
    blocks = 64 if narrow else 32, tile(window.outputs, 16, 128 if narrow else 64), block_depth
    return _varied(blocks, block_depth // 16, window.outputs)
