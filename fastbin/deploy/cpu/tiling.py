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
_BAND = 256 * 1024
_TASKS_FOR_A_THREAD = 4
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


def _cuts(whole: range, parts: int) -> list[tuple[int, int]]:
    parts = max(1, min(len(whole), parts))
    return list(itertools.pairwise(whole.start + len(whole) * part // parts for part in range(parts + 1)))


def tasks_of(
    tiling: Tiling, depth: int, threads: int, by_filters: bool = False, tiles: range | None = None
) -> np.ndarray:
    """[tasks, 4], as `Step` takes them. Each thread gets a run of tasks: of pixels, or `by_filters` of channels.

    `depth` is about how many instructions each register of a tile takes. `tiles` are those to do, if not all.
    """
    tiles = range(tiling.tiles) if tiles is None else tiles
    work = tiling.registers * len(tiles) // tiling.tiles * depth
    each = min(_TASKS_FOR_A_THREAD, work // (_LEAST_WORK * threads))
    wanted = threads * each if each else max(1, work // _LEAST_WORK)
    if by_filters or len(tiles) < wanted:
        # A task goes through all its filters for each tile, so it takes no more than the nearest cache holds.
        fitting = max(1, _NEAREST_CACHE // (4 * tiling.lanes * depth)) if len(tiles) > 1 else tiling.blocks
        blocks = _cuts(range(tiling.blocks), max(wanted, -(-tiling.blocks // fitting)))
        parts = _cuts(tiles, -(-wanted // len(blocks)))
    else:
        blocks, parts = _cuts(range(tiling.blocks), 1), _cuts(tiles, wanted)
    return np.array([(*part, *block) for block in blocks for part in parts], np.int32)


def bands(made: Tiling, pooled: Tiling, last_read: np.ndarray, threads: int) -> list[tuple[range, range]]:
    """Turns of a step's tiles and of those of its pool, so that the pool finds its input in the cache.

    `last_read` is, for each of the pool's pixels, the last of the step's that it needs.
    """
    count = -(-4 * made.pixels * made.channels // (_BAND * threads))
    parts = _cuts(range(pooled.tiles), count)
    needed = np.maximum.accumulate(last_read)[pooled.pixel_numbers[:, -1]] // made.rows + 1
    ends = [0, *(int(needed[end - 1]) for _, end in parts[:-1]), made.tiles]
    return [(range(*band), range(*part)) for band, part in zip(itertools.pairwise(ends), parts, strict=True)]
