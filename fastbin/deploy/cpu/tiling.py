"""How a step is cut into tiles of registers, and those into tasks for the threads."""

import itertools
from typing import NamedTuple

import numpy as np

from fastbin.kernels.cpu.target import LANES, REGISTERS

_ROWS = (7, 8) if REGISTERS == 32 else (4,)
"""Seven divides the sizes that 224 px leads to, and eight those of a power of two."""
_SLOWDOWN = {2: 1.0, 3: 1.0, 1: 1.25} if LANES == 16 else {2: 1.0}
"""By the registers in a tile's row. With one, loads set the pace."""
_NEAREST_CACHE = 24 * 1024
_TASKS_FOR_A_THREAD = 16
_TASK = 16384
"""Vector instructions. Threads end a step up to one task apart."""
_LEAST_WORK = 4096
"""Vector instructions. A smaller task costs more to hand over than to run."""


class Tiling(NamedTuple):
    rows: int
    lanes: int
    pixels: int
    channels: int

    @property
    def tiles(self) -> int:
        return -(-self.pixels // self.rows)

    @property
    def blocks(self) -> int:
        return -(-self.channels // self.lanes)

    @property
    def registers(self) -> int:
        return self.tiles * self.rows * self.blocks * self.lanes // LANES

    @property
    def pixel_numbers(self) -> np.ndarray:
        """[tiles, rows]. The last pixel fills up the last tile."""
        return np.minimum(np.arange(self.tiles * self.rows), self.pixels - 1).reshape(-1, self.rows)


def choose_tiling(pixels: int, channels: int, depth: int, lanes: int | None = None) -> Tiling:
    """The tile that wastes least. A near tie goes to the commoner one, which is likelier to be compiled already.

    `depth` is about how many instructions each register of a tile takes.
    """
    if pixels < 3:
        return Tiling(1, lanes or 4 * LANES, pixels, channels)
    widths = [lanes // LANES] if lanes else list(_SLOWDOWN)
    tilings = [Tiling(rows, width * LANES, pixels, channels) for width in widths for rows in _ROWS]
    costs = [each.registers * depth * _SLOWDOWN[each.lanes // LANES] for each in tilings]
    return next(each for each, cost in zip(tilings, costs, strict=True) if cost <= 1.03 * min(costs) + _LEAST_WORK)


def _cuts(count: int, parts: int) -> list[tuple[int, int]]:
    parts = max(1, min(count, parts))
    return list(itertools.pairwise(count * part // parts for part in range(parts + 1)))


def tasks_of(tiling: Tiling, depth: int, threads: int, by_filters: bool = False) -> np.ndarray:
    """[tasks, 4], as `Step` takes them. Each thread gets a run of tasks: of pixels, or `by_filters` of channels.

    `depth` is about how many instructions each register of a tile takes.
    """
    work = tiling.registers * depth
    sharing = max(1, min(threads, work // _LEAST_WORK))
    wanted = sharing * max(1, min(_TASKS_FOR_A_THREAD, work // (_TASK * sharing)))
    if by_filters or tiling.tiles < 4 * sharing:
        # A task goes through all its filters for each tile, so it takes no more than the nearest cache holds.
        fitting = max(1, _NEAREST_CACHE // (4 * tiling.lanes * depth)) if tiling.tiles > 1 else tiling.blocks
        blocks = _cuts(tiling.blocks, max(wanted, -(-tiling.blocks // fitting)))
        tiles = _cuts(tiling.tiles, -(-wanted // len(blocks)))
    else:
        blocks, tiles = _cuts(tiling.blocks, 1), _cuts(tiling.tiles, min(wanted, tiling.tiles // sharing * sharing))
    return np.array([(*tile, *block) for block in blocks for tile in tiles], np.int32)
