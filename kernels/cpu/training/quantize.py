"""Sign and round-clip quantization and their straight-through backward."""

from typing import Any, NamedTuple

import torch
from numba.core.types import float32, int32
from torch import Tensor

from fastbin.kernels.cpu import vectors as v
from fastbin.kernels.cpu.control import when
from fastbin.kernels.cpu.tracing import Memory, Value
from fastbin.kernels.cpu.training import rules
from fastbin.kernels.cpu.training.launch import Variable, traced
from fastbin.kernels.cpu.training.layout import (
    WIDTH,
    ChannelSums,
    Matrix,
    Spot,
    allocate,
    allocate_bits,
    covers,
    dense,
    laid_out_like,
)
from fastbin.kernels.cpu.training.rules import Grid, GridReader


class CodeOutputs(NamedTuple):
    """What an `Encoder` fills. An output that is not wanted is None; without a scale, `codes` takes values."""

    codes: Any
    passes: Any
    scale: Any
    observed: Any

    @classmethod
    def allocate(cls, x: Tensor, grid: Tensor, mask: bool, observe: bool, values: bool) -> "CodeOutputs":
        matrix = Matrix.of(x)
        return cls(
            allocate(x.shape, x.dtype if values else torch.int8),
            allocate_bits(matrix) if mask else None,
            None if values else grid[0, :1].clone(),
            grid.new_empty((3, matrix.tasks)) if observe else None,
        )

    def results(self, like: Tensor) -> tuple[Tensor, ...]:
        return tuple(like.new_empty(0) if output is None else output for output in self)


class _Range:
    """The lowest value, the highest value and the sum of the magnitudes of what one task sees."""

    def __init__(self) -> None:
        self.low, self.high, self.magnitudes = (Variable(v.zeros(float32, WIDTH)) for _ in range(3))

    def add(self, x: Value) -> None:
        self.low.value, self.high.value = v.minimum(self.low.value, x), v.maximum(self.high.value, x)
        self.magnitudes.value += v.absolute(x)

    def write(self, observed: Memory, task: Value, matrix: Matrix) -> None:
        share = v.total(self.magnitudes.value) / v.convert(matrix.rows * matrix.channels, float32)
        for plane, part in enumerate((v.smallest(self.low.value), v.largest(self.high.value), share)):
            v.write(observed, plane * matrix.tasks + task, part)


class Encoder:
    """Quantizes a task's values as they are made. Call `finish` after the last."""

    def __init__(self, grid: Grid, outputs: CodeOutputs, rule: str) -> None:
        self._grid, self._outputs, self._rule, self._range = GridReader(grid), outputs, rule, _Range()

    def emit(self, spot: Spot, x: Value) -> None:
        """x is 0 beyond the row's end. Ranges hold 0 anyway, so that changes none."""
        settings, outputs = self._grid.at(spot), self._outputs
        levels, passes, _ = rules.quantize(x, settings, self._rule)
        self._range.add(x)
        if outputs.scale is None:
            spot.write(outputs.codes, v.select(x != x, x, settings.scale * levels))
        else:
            spot.store(outputs.codes, v.convert(levels if self._rule in rules.SIGNS else levels + settings.zero, int32))
        if outputs.passes is not None:
            spot.write_bits(outputs.passes, passes & spot.inside)

    def finish(self, task: Value, matrix: Matrix) -> None:
        if self._outputs.scale is not None:
            total = v.total(self._range.magnitudes.value)
            with when(total != total):  # no code stands for NaN, so the scale carries it on
                v.write(self._outputs.scale, 0, total)
        if self._outputs.observed is not None:
            self._range.write(self._outputs.observed, task, matrix)


@traced
def _encode(task: Value, matrix: Matrix, x: Memory, grid: Grid, outputs: CodeOutputs, *, rule: str) -> None:
    encoder = Encoder(grid, outputs, rule)
    for spot in matrix.spots(task):
        encoder.emit(spot, spot.read(x))
    encoder.finish(task, matrix)


@traced
def _range_parts(task: Value, matrix: Matrix, x: Memory, observed: Memory) -> None:
    seen = _Range()
    for spot in matrix.spots(task):
        seen.add(spot.read(x))
    seen.write(observed, task, matrix)


@traced
def _straight_through(
    task: Value, matrix: Matrix, upstream: Memory, kept: Memory, grid: Grid | None, addend: Memory | None,
    gradient: Memory, learned: Memory | None, *, rule: str,
) -> None:  # fmt: skip
    settings = None if grid is None else GridReader(grid)
    sums = None if learned is None else ChannelSums(learned, task, 1, matrix.channels)
    for spot in matrix.spots(task):
        if settings is None:
            result = v.select(spot.read_bits(kept), spot.read(upstream), 0.0)
        else:
            result, shares = rules.gradients_from_input(spot.read(upstream), spot.read(kept), settings.at(spot), rule)
            if sums is not None:
                sums.add(0, spot, shares)
        spot.write(gradient, result if addend is None else result + spot.read(addend))


@traced
def _decode(task: Value, matrix: Matrix, codes: Memory, grid: Grid, values: Memory) -> None:
    settings = GridReader(grid)
    for spot in matrix.spots(task):
        spot.write(values, (spot.read(codes) - settings.at(spot).zero) * settings.at(spot).scale)


def decode(codes: Tensor, grid: Tensor, dtype: torch.dtype) -> Tensor | None:
    """The values that the codes stand for, channels-last."""
    matrix, values = Matrix.of(codes), allocate(codes.shape, dtype)
    if not rules.covers_rule("round", grid, matrix.channels) or not covers(values):
        return None
    _decode(matrix.tasks, matrix, dense(codes), Grid.of(grid), values)
    return values


def range_parts(x: Tensor) -> Tensor | None:
    if not covers(x):
        return None
    matrix = Matrix.of(x)
    observed = torch.empty((3, matrix.tasks), dtype=torch.float32, device="cpu")
    _range_parts(matrix.tasks, matrix, dense(x), observed)
    return observed


def encode(x: Tensor, grid: Tensor, rule: str, mask: bool, observe: bool, values: bool) -> tuple[Tensor, ...] | None:
    if not rules.covers_rule(rule, grid, x.shape[1]) or not covers(x):
        return None
    matrix, outputs = Matrix.of(x), CodeOutputs.allocate(x, grid, mask, observe, values)
    _encode(matrix.tasks, matrix, dense(x), Grid.of(grid), outputs, rule=rule)
    return (outputs._replace(codes=laid_out_like(outputs.codes, x)) if values else outputs).results(x)


def straight_through(
    upstream: Tensor, kept: Tensor, grid: Tensor, rule: str, learns: bool, addend: Tensor | None, gradient: Tensor
) -> Tensor | None:
    """Write `encode_backward` plus `addend` to the channels-last `gradient`, which may be `upstream` itself.

    Returns the gradient of the learned column, or None, with nothing written, for arguments that it does not cover.
    """
    from_input = kept.is_floating_point()
    if not covers(upstream, addend, gradient, kept if from_input else None):
        return None
    if from_input and not rules.covers_rule(rule, grid, upstream.shape[1]):
        return None
    matrix = Matrix.of(upstream)
    learned = ChannelSums.allocate(matrix.tasks, 1, matrix.channels) if learns else None
    _straight_through(
        matrix.tasks, matrix, dense(upstream), dense(kept), Grid.of(grid) if from_input else None, dense(addend),
        gradient, learned, rule=rule if from_input else "",
    )  # fmt: skip
    return grid.new_empty(0) if learned is None else ChannelSums.merged(learned, matrix.channels)[0]


def encode_backward(
    upstream: Tensor, kept: Tensor, grid: Tensor, rule: str, learns: bool
) -> tuple[Tensor, Tensor] | None:
    gradient = allocate(upstream.shape, upstream.dtype)
    learned = straight_through(upstream, kept, grid, rule, learns, None, gradient)
    return None if learned is None else (laid_out_like(gradient, upstream), learned)
