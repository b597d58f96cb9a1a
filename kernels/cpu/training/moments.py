"""Batch statistics. Each task gives a mean and M2 per channel, merged in a fixed order."""

from typing import Any, NamedTuple

import torch
from numba.core.types import float32, float64
from torch import Tensor

from fastbin.kernels.cpu import vectors as v
from fastbin.kernels.cpu.tracing import Memory, Value
from fastbin.kernels.cpu.training.launch import Variable, span, traced
from fastbin.kernels.cpu.training.layout import (
    WIDTH,
    ChannelSums,
    Matrix,
    along_row,
    covers,
    covers_channels,
    dense,
    padded,
)

_MEAN, _SQUARES = range(2)


class _Running(NamedTuple):
    mean: Any
    variance: Any
    batches: Any
    momentum: Any


@traced
def _task_moments(task: Value, matrix: Matrix, x: Memory, moments: Memory) -> None:
    sums, (first, last) = ChannelSums(moments, task, 2, matrix.channels), matrix.own_rows(task)
    for spot in matrix.spots(task):
        sums.add(_MEAN, spot, spot.read(x))
    for spot in along_row(first, matrix.channels):
        sums.set(_MEAN, spot, sums.get(_MEAN, spot) / v.convert(last - first, float32))
    for spot in matrix.spots(task):  # from the cache this time
        centred = spot.read(x) - sums.get(_MEAN, spot)
        sums.add(_SQUARES, spot, centred * centred)


@traced
def _merge_moments(
    _: Value, matrix: Matrix, moments: Memory, statistics: Memory, running: _Running | None, eps: Value
) -> None:
    width, rows = padded(matrix.channels), v.convert(matrix.rows, float64)
    for spot in along_row(0, matrix.channels):
        sums, squares = Variable(v.zeros(float64, WIDTH)), Variable(v.zeros(float64, WIDTH))
        for task in span(0, matrix.tasks):
            first, last = matrix.own_rows(task)
            own_mean, own_squares = (
                v.convert(v.load(moments, (2 * task + plane) * width + spot.channel, WIDTH), float64)
                for plane in (_MEAN, _SQUARES)
            )
            sums.value += own_mean * (last - first)
            squares.value += own_squares + own_mean * own_mean * (last - first)
        wide_mean = sums.value / rows
        mean = v.convert(wide_mean, float32)
        variance = v.convert(v.absolute(squares.value / rows - wide_mean * wide_mean), float32)
        spot.write(statistics, mean)
        spot._replace(row=1).write(statistics, 1.0 / v.sqrt(variance + eps))
        if running is not None:
            for old, new in ((running.mean, mean), (running.variance, variance * (rows / (rows - 1.0)))):
                spot.write(old, v.fma(new - spot.read(old), running.momentum, spot.read(old)))
    if running is not None:
        v.write(running.batches, 0, v.read(running.batches) + 1)


def batch_statistics(
    x: Tensor, moments: Tensor | None, running_mean: Tensor | None, running_var: Tensor | None, batches: Tensor | None,
    momentum: float, eps: float,
) -> Tensor | None:  # fmt: skip
    running = None
    if running_mean is not None and running_var is not None and batches is not None:
        running = _Running(running_mean, running_var, batches, float(momentum))
        if not (running_mean.is_contiguous() and running_var.is_contiguous() and batches.dtype == torch.int64):
            return None
    if not (covers(x) and covers_channels(x.shape[1], running_mean, running_var)):
        return None
    matrix = Matrix.of(x)
    moments = ChannelSums.allocate(matrix.tasks, 2, matrix.channels)
    statistics = moments.new_empty((2, matrix.channels))
    _task_moments(matrix.tasks, matrix, dense(x), moments)
    _merge_moments(1, matrix, moments, statistics, running, float(eps))
    return statistics
