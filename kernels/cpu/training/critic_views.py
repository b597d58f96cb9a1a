"""An activation's mean after quantization and before, in one pass each way."""

from numba.core.types import float32
from torch import Tensor

from fastbin.kernels.cpu import vectors as v
from fastbin.kernels.cpu.tracing import Memory, Value
from fastbin.kernels.cpu.training import rules
from fastbin.kernels.cpu.training.launch import traced
from fastbin.kernels.cpu.training.layout import ChannelSums, Matrix, allocate, covers, dense, laid_out_like
from fastbin.kernels.cpu.training.rules import Grid, GridReader


@traced
def _pool_views(image: Value, matrix: Matrix, x: Memory, grid: Grid, partials: Memory, *, rule: str) -> None:
    settings, sums = GridReader(grid), ChannelSums(partials, image, 2, matrix.channels)
    for spot in matrix.spots(image):
        real = spot.read(x)
        sums.add(0, spot, rules.quantize(real, settings.at(spot), rule).levels)
        sums.add(1, spot, real)


@traced
def _pool_views_backward(
    image: Value, matrix: Matrix, by_quantized: Memory, by_real: Memory, x: Memory, grid: Grid, gradient: Memory,
    learned: Memory | None, *, rule: str,
) -> None:  # fmt: skip
    settings, share = GridReader(grid), 1.0 / v.convert(matrix.task_rows, float32)
    sums = None if learned is None else ChannelSums(learned, image, 1, matrix.channels)
    for spot in matrix.spots(image):
        upstream, direct = (spot.of_channels(each, image) * share for each in (by_quantized, by_real))
        through, shares = rules.gradients_from_input(upstream, spot.read(x), settings.at(spot), rule)
        spot.write(gradient, through + direct)
        if sums is not None:
            sums.add(0, spot, shares)


def _by_image(x: Tensor) -> Matrix:
    return Matrix.of(x)._replace(task_rows=x.shape[2] * x.shape[3])


def pool_views(x: Tensor, grid: Tensor, rule: str) -> tuple[Tensor, Tensor] | None:
    if not rules.covers_rule(rule, grid, x.shape[1]) or not covers(x):
        return None
    matrix = _by_image(x)
    partials = ChannelSums.allocate(matrix.tasks, 2, matrix.channels)
    _pool_views(matrix.tasks, matrix, dense(x), Grid.of(grid), partials, rule=rule)
    levels, real = (sums / matrix.task_rows for sums in partials[:, :, : matrix.channels].unbind(1))
    return levels * rules.Settings(*grid.T).scale, real


def pool_views_backward(
    by_quantized: Tensor, by_real: Tensor, x: Tensor, grid: Tensor, rule: str, masked: bool, learns: bool
) -> tuple[Tensor, Tensor] | None:
    if not rules.covers_rule(rule, grid, x.shape[1]) or not covers(x, by_quantized, by_real):
        return None
    matrix, gradient = _by_image(x), allocate(x.shape, x.dtype)
    learned = ChannelSums.allocate(matrix.tasks, 1, matrix.channels) if learns else None
    inputs = map(dense, (by_quantized, by_real, x))
    _pool_views_backward(matrix.tasks, matrix, *inputs, Grid.of(grid), gradient, learned, rule=rule)
    of_grid = grid.new_empty(0) if learned is None else ChannelSums.merged(learned, matrix.channels)[0]
    return laid_out_like(gradient, x), of_grid
