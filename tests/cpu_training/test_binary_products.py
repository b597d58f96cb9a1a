"""The CPU's products of two-level operands, beside float64."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fastbin.kernels.cpu.training import tables
from fastbin.kernels.cpu.training.conv import convolve_bits
from fastbin.kernels.cpu.training.input_gradient import input_gradient
from fastbin.kernels.cpu.training.weight_gradient import TwoLevels, weight_gradient
from fastbin.ops.geometry import Geometry
from tests.ops.helpers import error

needs_tables = pytest.mark.skipif(not tables.AVAILABLE, reason="needs AVX-512 with bfloat16")
SAME_3X3 = Geometry(1, 1, 1, 1, 1, 1)
IN_BANDS = (9, 16, 70, 40), (40, 16, 3, 3), SAME_3X3
TINY_MAPS = (70, 48, 1, 2), (24, 48, 3, 3), SAME_3X3


@st.composite
def convolutions(draw):
    inputs, outputs = draw(st.sampled_from([1, 3, 16, 33, 64, 65])), draw(st.sampled_from([8, 24, 64, 72]))
    pair = lambda low, high: draw(st.tuples(st.integers(low, high), st.integers(low, high)))  # noqa: E731
    window, stride, dilation = pair(1, 3), pair(1, 3), pair(1, 2)
    size = [d * (k - 1) + draw(st.integers(1, 9)) for k, d in zip(window, dilation, strict=True)]
    geometry = Geometry(*stride, *pair(0, 2), *pair(0, 2), *dilation)
    return (draw(st.integers(1, 19)), inputs, *size), (outputs, inputs, *window), geometry


def two_levels(shape, low=-1, high=1):
    return torch.where(torch.rand(shape) < 0.5, low, high).to(torch.int8)


def upstream_of(case):
    shape, weight_shape, geometry = case
    return torch.randn(shape[0], weight_shape[0], *geometry.output_size(shape, weight_shape)).bfloat16()


def as_close_as_bfloat16(actual, exact):
    """Within twice the error that rounding the exact result has."""
    assert actual.shape == exact.shape
    assert not exact.any() or error(actual, exact) <= 2 * max(error(exact.bfloat16(), exact), 2**-9)


@settings(max_examples=40)
@given(case=convolutions(), levels=st.sampled_from([(-1, 1, 0), (0, 1, 0), (-1, 0, -1)]))
@example(case=IN_BANDS, levels=(-1, 1, 0))
@example(case=TINY_MAPS, levels=(-1, 1, 0))
def test_popcount_gives_the_exact_sums(case, levels):
    (shape, weight_shape, geometry), (low, high, zero) = case, levels
    codes, signs, bias = two_levels(shape, low, high), two_levels(weight_shape), torch.randn(weight_shape[0]).round()
    size, factor = geometry.output_size(shape, weight_shape), torch.full_like(bias, 0.5)
    out = convolve_bits(codes, high, zero, signs, factor, bias, list(geometry), size, torch.float32)
    assert torch.equal(out.double(), geometry.convolve(codes.double() - zero, signs.double() / 2, bias.double()))


def test_popcount_declines_a_third_level():
    codes, signs = two_levels((2, 16, 4, 4)), two_levels((8, 16, 3, 3))
    rest = torch.ones(8), torch.zeros(8), list(SAME_3X3), [4, 4], torch.float32
    for changed in (codes, signs):
        changed[1, 15, 2, 2] = 0
        assert convolve_bits(codes, 1, 0, signs, *rest) is None
        changed[1, 15, 2, 2] = 1


@needs_tables
@settings(max_examples=40)
@given(case=convolutions())
@example(case=IN_BANDS)
@example(case=TINY_MAPS)
def test_input_gradients_by_tables(case):
    shape, weight_shape, geometry = case
    upstream, weight = upstream_of(case), (two_levels(weight_shape) * torch.rand(weight_shape[0], 1, 1, 1)).bfloat16()
    exact = geometry.input_gradient(upstream.double(), weight.double(), shape)
    as_close_as_bfloat16(input_gradient(upstream, weight, list(geometry), list(shape)), exact)


@needs_tables
def test_tables_decline_weights_that_are_not_signs():
    weight = two_levels((16, 16, 3, 3)).bfloat16()
    weight[15, 15, 2, 2] = 0.5
    assert input_gradient(torch.ones(1, 16, 4, 4).bfloat16(), weight, list(SAME_3X3), [1, 16, 4, 4]) is None


@needs_tables
@settings(max_examples=40)
@given(case=convolutions(), low=st.sampled_from([-1.0, 0.0]), spare=st.integers(0, 5))
@example(case=IN_BANDS, low=-1.0, spare=0)
@example(case=TINY_MAPS, low=-1.0, spare=0)
def test_weight_gradients_by_tables(case, low, spare):
    shape, (outputs, *window), geometry = case
    weight_shape = [outputs - spare, *window]
    upstream, x, threshold = upstream_of((shape, weight_shape, geometry)), torch.randn(shape), torch.randn(shape[1])
    values = torch.where(x >= threshold[:, None, None], 1.0, low).double() / 4
    actual = weight_gradient(upstream, x, TwoLevels(low, 1.0, 0.25, threshold), list(geometry), weight_shape)
    as_close_as_bfloat16(actual, geometry.weight_gradient(upstream.double(), values, weight_shape))
