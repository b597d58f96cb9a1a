"""Quantization of a matrix of filters. A filter is read from memory once, and stays in the cache for its passes."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from numba.core.types import float32, int32
from torch import Tensor

from fastbin.kernels.cpu import vectors as v
from fastbin.kernels.cpu.control import when
from fastbin.kernels.cpu.tracing import Memory, Value
from fastbin.kernels.cpu.training import rules
from fastbin.kernels.cpu.training.launch import Variable, span, traced
from fastbin.kernels.cpu.training.layout import FLOATS, WIDTH, Matrix, Spot, along_row, covers

_FLAT, _SMALLEST_SCALE = 1e-7, 1e-8  # as in `fastbin.ops.weights`
_RULES = ("round", *(rule for rule in rules.SIGNS if rule != "sign_shifted"))


class _Filter(NamedTuple):
    weights: Memory
    row: Value
    length: Value
    whole: bool

    def spots(self) -> Iterator[Spot]:
        return along_row(self.row, self.length, self.whole)

    def sum(self, term: Callable[[Spot], Value]) -> Value:
        total = Variable(v.zeros(float32, WIDTH))
        for spot in self.spots():
            total.value += v.select(spot.inside, term(spot), 0.0)
        return v.total(total.value)

    def mean(self, term: Callable[[Spot], Value]) -> Value:
        return self.sum(term) / v.convert(self.length, float32)

    def mean_magnitude(self) -> Value:
        return self.mean(lambda spot: v.absolute(spot.read(self.weights)))

    @property
    def degrees_of_freedom(self) -> Value:
        return v.convert(v.maximum(self.length - 1, 1), float32)


class _Balanced:
    """A filter as its sign is taken: as it is, centred, or standardised."""

    def __init__(self, own: _Filter, normalize: str) -> None:
        self._own, self._centre, self.shrink = own, v.scalar(0, float32), v.scalar(1, float32)
        if normalize != "none":
            self._centre = own.mean(self.read)
        if normalize == "standardize":
            spread = v.sqrt(own.sum(lambda spot: (x := self.read(spot)) * x) / own.degrees_of_freedom)
            self.shrink = 1.0 / v.select(spread > _FLAT, spread, 1.0)

    def read(self, spot: Spot) -> Value:
        return (spot.read(self._own.weights) - self._centre) * self.shrink

    def scale(self, scaling: str) -> Value:
        """A NaN weight makes every kind of scale NaN."""
        magnitude = self._own.mean(lambda spot: v.absolute(self.read(spot)))
        if scaling == "mean":
            return magnitude
        exponent = v.reinterpret(v.select(magnitude <= _FLAT, 1.0, magnitude) * math.sqrt(2), int32) & 0x7F800000
        return (1.0 if scaling == "one" else v.reinterpret(exponent, float32)) + 0.0 * magnitude


def _largest(own: _Filter, top: Value) -> Value:
    most, magnitudes = Variable(v.zeros(float32, WIDTH)), Variable(v.zeros(float32, WIDTH))
    for spot in own.spots():
        magnitude = v.absolute(spot.read(own.weights))
        most.value, magnitudes.value = v.maximum(most.value, magnitude), magnitudes.value + magnitude
    total = v.total(magnitudes.value)
    return v.select(total != total, total, v.maximum(v.largest(most.value), _SMALLEST_SCALE * top))


def _top(bits: Value) -> Value:
    """How many steps the largest magnitude lies from 0."""
    return v.convert(1 << (v.convert(bits, int32) - 1), float32) - 0.5


class _Settings(NamedTuple):
    table: Any
    row_step: Any
    """0 if all filters share a row."""

    @classmethod
    def of(cls, settings: Tensor) -> "_Settings":
        return cls(settings.float().contiguous(), 0 if settings.shape[0] == 1 else settings.shape[1])

    def read(self, row: Value, column: int) -> Value:
        return v.read(self.table, row * self.row_step + column)


@traced
def _quantize_filters(
    task: Value, matrix: Matrix, weights: Memory, settings: _Settings, values: Memory, codes: Memory, scales: Memory,
    *, is_round: bool, normalize: str, scaling: str,
) -> None:  # fmt: skip
    def write(own: _Filter, levels_at: Callable[[Spot], Value], scale: Value) -> None:
        v.write(scales, own.row, scale)
        for spot in own.spots():
            levels = levels_at(spot)
            spot.store(codes, v.convert(levels, int32))
            spot.write(values, levels * scale)

    def write_signs(own: _Filter) -> None:
        balanced = _Balanced(own, normalize)
        write(own, lambda spot: rules.sign(balanced.read(spot)), balanced.scale(scaling))

    def write_rounded(own: _Filter) -> None:
        bits = settings.read(own.row, 0)
        with when(bits == 1.0):
            write(own, lambda spot: rules.sign(spot.read(weights)), own.mean_magnitude())
        with when(bits != 1.0):
            largest = _largest(own, top := _top(bits))
            write(own, lambda at: v.round_even(v.minimum(top - 0.5, at.read(weights) / largest * top)), largest / top)

    for row in span(*matrix.own_rows(task)):
        (write_rounded if is_round else write_signs)(_Filter(weights, row, matrix.channels, matrix.whole))


def _through_rounding(own: _Filter, upstream: Memory, bits: Value, gradient: Memory, scale_gradient: bool) -> None:
    largest = _largest(own, top := _top(bits))
    of_extremes = v.scalar(0, float32)
    if scale_gradient:
        ties, by_scale = Variable(v.zeros(float32, WIDTH)), Variable(v.zeros(float32, WIDTH))
        for spot in own.spots():
            shares = spot.read(own.weights) / largest
            slope = v.select(shares == 1.0, top - 1.0, 0.0) - shares * top + v.round_even(shares * top)
            ties.value += v.select(v.absolute(shares) == 1.0, 1.0, 0.0)
            by_scale.value += slope * spot.read(upstream)
        of_extremes = v.total(by_scale.value) / (v.maximum(v.total(ties.value), 1.0) * top)
    for spot in own.spots():
        weight, outer = spot.read(own.weights), spot.read(upstream)
        # Only the largest positive weight rounds out of range.
        inner = v.select(weight == largest, of_extremes, v.select(weight == -largest, outer - of_extremes, outer))
        spot.write(gradient, v.select(bits == 1.0, outer, inner))


@traced
def _quantize_filters_backward(
    task: Value, matrix: Matrix, upstream: Memory, weights: Memory, settings: _Settings, gradient: Memory,
    *, rule: str, normalize: str, scaling: str, scale_gradient: bool,
) -> None:  # fmt: skip
    for row in span(*matrix.own_rows(task)):
        own = _Filter(weights, row, matrix.channels, matrix.whole)
        if rule == "round":
            _through_rounding(own, upstream, settings.read(row, 0), gradient, scale_gradient)
            continue
        balanced, sharpness, gain = _Balanced(own, normalize), settings.read(row, 0), settings.read(row, 1)
        factor = balanced.shrink * balanced.scale(scaling) if scale_gradient else balanced.shrink
        sums, products = Variable(v.zeros(float32, WIDTH)), Variable(v.zeros(float32, WIDTH))
        for spot in own.spots():
            x = balanced.read(spot)
            inner = spot.write(
                gradient, rules.through_surrogate(spot.read(upstream), x, sharpness, gain, rule) * factor
            )
            sums.value, products.value = sums.value + inner, v.fma(inner, x, products.value)
        if normalize != "none":
            mean = v.total(sums.value) / v.convert(own.length, float32)
            along = v.total(products.value) / own.degrees_of_freedom if normalize == "standardize" else 0.0
            for spot in own.spots():
                spot.write(gradient, spot.read(gradient) - mean - balanced.read(spot) * along)


def _by_filter(weight: Tensor) -> Matrix:
    matrix = Matrix.of(weight)
    return matrix._replace(task_rows=max(matrix.task_rows // 4, 1))


def quantize_filters(
    weight: Tensor, settings: Tensor, rule: str, normalize: str, scaling: str, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor] | None:
    if rule not in _RULES or dtype not in FLOATS or not covers(weight):
        return None
    matrix, scales = _by_filter(weight), torch.empty(weight.shape[0], dtype=torch.float32, device="cpu")
    values, codes = (
        torch.empty(weight.shape, dtype=dtype, device="cpu"),
        torch.empty(weight.shape, dtype=torch.int8, device="cpu"),
    )
    _quantize_filters(
        matrix.tasks, matrix, weight.contiguous(), _Settings.of(settings), values, codes, scales,
        is_round=rule == "round", normalize=normalize, scaling=scaling,
    )  # fmt: skip
    return values, codes, scales


def quantize_filters_backward(
    upstream: Tensor, weight: Tensor, settings: Tensor, rule: str, normalize: str, scaling: str, scale_gradient: bool
) -> Tensor | None:
    if rule not in _RULES or not covers(upstream, weight):
        return None
    matrix, gradient = _by_filter(weight), torch.empty(weight.shape, dtype=torch.float32, device="cpu")
    _quantize_filters_backward(
        matrix.tasks, matrix, upstream.contiguous(), weight.contiguous(), _Settings.of(settings), gradient,
        rule=rule, normalize=normalize, scaling=scaling, scale_gradient=scale_gradient,
    )  # fmt: skip
    return gradient.to(weight.dtype)
