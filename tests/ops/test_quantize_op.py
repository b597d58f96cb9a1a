import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fastbin.errors import FastbinError
from fastbin.ops import rules
from fastbin.ops.backend import uses_kernels
from fastbin.ops.quantize import Encoding, encode_tensor, fake_quantize, measure_range
from fastbin.ops.ranges import range_grid, update_range
from tests.ops.helpers import LAYOUTS, grid_for, leaf, on_both_backends

POINTS = [-2.0, -1.0, -0.5, -0.0, 0.0, 0.25, 1.0, 1.5]
SHARPNESS, GAIN = 0.7, 1.4
SLOPES = {
    "sign_identity": lambda x: 1.0,
    "sign_clip": lambda x: float(abs(x) <= 1),
    "sign_poly": lambda x: max(0.0, 2 - 2 * abs(x)),
    "sign_ede": lambda x: GAIN * SHARPNESS * (1 - math.tanh(SHARPNESS * x) ** 2),
    "sign_rbnn": lambda x: max(0.0, GAIN * (math.sqrt(2) * SHARPNESS - SHARPNESS**2 * abs(x))),
}


@pytest.mark.parametrize("rule", SLOPES)
def test_sign_and_its_surrogates_follow_their_formulas(rule, backend, device):
    x = leaf(torch.tensor(POINTS), device)
    y = fake_quantize(x, grid_for(rule).to(device), rule)
    y.sum().backward()
    assert y.tolist() == [-1, -1, -1, 1, 1, 1, 1, 1]
    assert x.grad.tolist() == pytest.approx([SLOPES[rule](point) for point in POINTS], abs=1e-6)


@pytest.mark.parametrize(
    ("rule", "passes", "scale_gradient"),
    [
        ("round", [0, 1, 1, 1, 1, 1, 1, 0], None),
        ("round_closed", [0, 0, 1, 1, 1, 1, 0, 0], None),
        ("round_lsq", [0, 0, 0, 1, 1, 0, 0, 0], -0.5 + 0.5 + 3 * 3),
        ("round_pact", [0, 0, 1, 1, 1, 1, 0, 0], 3 * 3),
    ],
)
def test_rounding_ties_to_even_and_masks_by_rule(rule, passes, scale_gradient, backend, device):
    x = leaf(torch.tensor([-0.6, -0.4, 0, 0.5, 1.5, 3, 3.4, 3.6]) * 2, device)
    grid = leaf(grid_for(rule, bits=2, zero=-2, scale=2.0), device)
    y = fake_quantize(x, grid, rule)
    y.sum().backward()
    assert y.tolist() == [0, 0, 0, 0, 4, 6, 6, 6]
    assert x.grad.tolist() == passes
    assert (None if grid.grad is None else grid.grad[0, rules.SCALE].item()) == scale_gradient


@pytest.mark.parametrize("rule", rules.RULES)
@given(
    shape=st.tuples(st.integers(1, 3), st.sampled_from([1, 3, 16, 33, 130]), st.integers(1, 7), st.integers(1, 7)),
    bits=st.integers(1, 8),
    per_channel=st.booleans(),
    layouts=st.tuples(st.sampled_from(LAYOUTS), st.sampled_from(LAYOUTS)),
    dtype=st.sampled_from([torch.float32, torch.float16]),
)
def test_kernels_match_the_reference(rule, shape, bits, per_channel, layouts, dtype, device):
    inputs = torch.randn(shape).contiguous(memory_format=layouts[0])
    upstream = torch.randn(shape).to(device, dtype).contiguous(memory_format=layouts[1])
    table = grid_for(rule, bits, shape[1] if per_channel else 1)

    def run():
        x, grid = leaf(inputs, device, dtype), leaf(table, device)
        y = fake_quantize(x, grid, rule)
        y.backward(upstream)
        return (y, encode_tensor(x, Encoding(grid, rule)).codes), x.grad, grid.grad

    expected, actual = on_both_backends(run)
    assert_close(actual[0], expected[0], rtol=0, atol=0)
    assert_close(actual[1], expected[1])
    assert_close(actual[2], expected[2], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("rule", ["sign_clip", "sign_ede"])
def test_upstream_gradients_may_be_expanded_or_strided(rule, backend, device):
    x, grid = leaf(torch.randn(2, 5, 4, 6), device), grid_for(rule).to(device)
    wide = torch.randn(2, 10, 8, 7, device=device)
    for upstream in (wide[:1, :5, :1, :1].expand(x.shape), wide[:, ::2, ::2, :6], wide[:, :5, :6, :4].mT):
        actual, expected = (
            torch.autograd.grad(fake_quantize(x, grid, rule), x, g) for g in (upstream, upstream.contiguous())
        )
        assert_close(actual, expected)


@pytest.mark.parametrize("rule", ["sign_clip", "round"])
def test_nan_is_not_hidden_and_infinity_is_clipped(rule, backend, device):
    grid = grid_for(rule).to(device)
    x = torch.tensor([1.0, math.inf, -math.inf, math.nan], device=device)
    assert fake_quantize(x, grid, rule).isfinite().tolist() == [True, True, True, False]
    assert encode_tensor(x.view(1, 4, 1, 1), Encoding(grid, rule)).scale.isnan()
    assert encode_tensor(x[:3].view(1, 3, 1, 1), Encoding(grid, rule)).scale == grid[0, 0]
    assert grid.isfinite().all()


def test_codes_are_chosen_in_float32_whatever_the_input(backend, device):
    x = torch.randn(1, 64, 8, 8, device=device).abs().half()
    encoding = Encoding(grid_for("round", 8, zero=-128, scale=0.0123).to(device), "round")
    assert torch.equal(encode_tensor(x, encoding).codes, encode_tensor(x.float(), encoding).codes)


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("signed", [False, True])
def test_a_range_gives_all_levels_with_zero_among_them(bits, signed, backend, device):
    x = torch.linspace(-1 if signed else 0, 3, 4096, device=device)
    state = torch.zeros(1, 4, device=device)
    update_range(uses_kernels(x), state, measure_range(x), 0.1)
    grid = range_grid(uses_kernels(x), state, torch.tensor(bits, device=device))
    levels = fake_quantize(x, grid, "round").unique()
    assert len(levels) == 2**bits
    if bits == 1:
        magnitude = x.abs().mean().item()
        assert levels.tolist() == pytest.approx([-magnitude, magnitude] if signed else [0, 2 * magnitude])
    else:
        assert 0 in levels
        assert levels[-1] - levels[0] == pytest.approx(4 if signed else 3, rel=1e-6)


@pytest.mark.parametrize(("momentum", "expected"), [(0.25, [-1.5, 3, 1.875, 2]), (0.0, [-2, 6, 2.25, 2])])
def test_ranges_move_or_widen_and_skip_batches_that_are_not_finite(momentum, expected, backend, device):
    state = torch.tensor([[-9.0, 9, 9, 0]], device=device)
    encoding = Encoding(grid_for("round").to(device), "round", observe=True)
    for values in ([-2.0, 1, 1, 2], [math.nan, 0, 0, 0], [1.0, 2, 3, 6], [math.inf, 0, 0, 0]):
        x = torch.tensor(values, device=device).view(1, 4, 1, 1).expand(3, 4, 20, 20)
        update_range(uses_kernels(x), state, encode_tensor(x, encoding).observed, momentum)
    assert state[0].tolist() == pytest.approx(expected)


def test_per_channel_ranges_give_the_same_grid_on_both_backends(device):
    state = (torch.randn(70, 4).abs() * torch.tensor([-1, 1, 1, 1])).to(device)
    state[:5, 0], state[5:8, :3] = 0, 0
    for bits in torch.arange(1, 9, device=device):
        assert torch.equal(range_grid(True, state, bits), range_grid(False, state, bits))


def test_bad_arguments_are_named():
    with pytest.raises(FastbinError, match="sign_clip"):
        fake_quantize(torch.ones(3), grid_for("sign_clip"), "sign_clipp")
    with pytest.raises(FastbinError, match="2 rows"):
        fake_quantize(torch.ones(3), grid_for("round", channels=2), "round")
