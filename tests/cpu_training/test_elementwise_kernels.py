"""Each of the CPU's element-wise kernels beside its reference."""

import math

import pytest
import torch
from torch.testing import assert_close

from fastbin.kernels.cpu.training import critic_views, moments, norm, pool, quantize, weights
from fastbin.ops import critic_views as view_ops
from fastbin.ops import norm as norm_ops
from fastbin.ops import pool as pool_ops
from fastbin.ops import quantize as quantize_ops
from fastbin.ops import rules
from fastbin.ops import weights as weight_ops
from fastbin.ops.ranges import merged_range
from tests.ops.helpers import grid_for

SHAPES = [(2, 3, 5, 4), (3, 41, 7, 6), (5, 64, 13, 12)]  # a tail, tails past a byte, and several tasks


def images(shape, dtype=torch.float32):
    """Multiples of 1/16, so that there are ties, zeros and values on the bounds."""
    return (torch.randn(shape) * 16).round().div(16).to(dtype).contiguous(memory_format=torch.channels_last)


def close(actual, expected):
    assert actual is not None
    for own, wanted in zip(actual, expected, strict=True):
        error = 2**-7 if own.dtype == torch.bfloat16 else 1e-5
        largest = wanted.abs().max().item() if wanted.numel() else 0
        assert_close(own.float(), wanted.float(), rtol=error, atol=error * largest)


@pytest.mark.parametrize("rule", rules.RULES)
def test_codes_masks_and_ranges_equal_the_reference_and_gradients_are_close(rule):
    for shape in SHAPES:
        x, upstream = images(shape), images(shape)
        grid = grid_for(rule, channels=shape[1] if rule in ("sign_shifted", "round_lsq") else 1)
        *own, observed = quantize.encode(x, grid, rule, True, True, False)
        *wanted, wanted_range = quantize_ops.encode(False, x, grid, rule, True, True, False)
        assert_close(own, wanted, rtol=0, atol=0)
        assert_close(merged_range(observed), merged_range(wanted_range))
        given = upstream, x if rule in rules.KEEPS_INPUT else own[1], grid, rule, rule in rules.LEARNED_COLUMN
        close(quantize.encode_backward(*given), quantize_ops.encode_backward(False, *given))


@pytest.mark.parametrize("bits", [1, 3, 8])
def test_values_keep_their_layout_and_their_nan(bits):
    x, grid = images(SHAPES[1], torch.bfloat16).contiguous(), grid_for("round", bits)
    x[1, 2, 3, 4] = math.nan
    own, wanted = (
        f(x, grid, "round", False, False, True)[0] for f in (quantize.encode, reference(quantize_ops.encode))
    )
    assert_close(own, wanted, rtol=0, atol=0, equal_nan=True, check_stride=True)
    codes, _, scale, _ = quantize.encode(x, grid, "round", False, False, False)
    assert scale.isnan().all()
    assert torch.equal(quantize.decode(codes, grid, x.dtype)[0], wanted[0])
    assert merged_range(quantize.range_parts(x)).isnan().any()


def reference(op):
    return lambda *arguments: op(False, *arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batch_statistics_survive_a_large_mean(dtype):
    for shape in SHAPES:
        x, results = images(shape).add(100).to(dtype), []
        for run, given in ((moments.batch_statistics, x), (reference(norm_ops.batch_statistics), x.double())):
            running = list(torch.nn.BatchNorm2d(shape[1]).to(torch.promote_types(given.dtype, torch.float32)).buffers())
            results.append([*run(given, None, *running, 0.1, 1e-5), *running])
        close(*results)


@pytest.mark.parametrize(
    ("dtype", "low", "high", "curve", "parts"),
    [
        (torch.float32, 0.0, math.inf, "", ""),
        (torch.bfloat16, -1.0, 1.0, "", "shortcut"),
        (torch.float32, -math.inf, math.inf, "", "shortcut gate slope"),
        (torch.float32, -math.inf, math.inf, "silu", "shortcut"),
        (torch.float32, -math.inf, math.inf, "hardswish", ""),
    ],
)
def test_a_unit_equals_the_reference_each_way(dtype, low, high, curve, parts):
    for shape in SHAPES:
        x, upstream, shortcut = (images(shape, dtype) for _ in range(3))
        statistics = norm_ops.batch_statistics(False, x, None, None, None, None, 0.1, 1e-5)
        weight, bias, gate, slope, offset = torch.randn(5, shape[1])
        optional = [
            part if name in parts else None for name, part in (("shortcut", shortcut), ("gate", gate), ("slope", slope))
        ]
        wide = [None if part is None else part.float() for part in optional]
        grid = grid_for("round")
        rest = offset if "slope" in parts else None, low, high, curve, not curve, grid, "round", True, False
        out, active, codes, passes, *_ = norm.normalize_forward(x, statistics, weight, bias, *optional, *rest)
        wanted, wanted_active, *_ = norm_ops.normalize_forward(False, x.float(), statistics, weight, bias, *wide, *rest)
        close([out, active], [wanted, wanted_active])
        assert_close((codes, passes), quantize_ops.encode(False, out, grid, "round", True, False, False)[:2])
        rest = None if curve else active, curve, True, "shortcut" in parts
        close(
            norm.normalize_backward(upstream, x, statistics, weight, bias, *optional, *rest),
            norm_ops.normalize_backward(False, upstream.float(), x.float(), statistics, weight, bias, *wide, *rest),
        )


def test_pooling_breaks_ties_as_the_reference_does():
    for shape in [*SHAPES, (2, 5, 1, 2)]:
        x, weight, statistics = images(shape).round(), torch.randn(shape[1]).round(), torch.rand(2, shape[1])
        pooled, winners = pool.pool_extremes(x, weight)
        assert torch.equal(pooled, pool_ops.pool_extremes(False, x, weight)[0])
        given = images(pooled.shape), winners, x, statistics, weight, torch.randn(2, shape[1])
        close([pool.unpool(*given)], [pool_ops.unpool(False, *given)])


@pytest.mark.parametrize("rule", ["sign_shifted", "round_open"])
def test_the_critics_views_equal_the_reference(rule):
    for shape in SHAPES:
        x, grid = images(shape), grid_for(rule, channels=shape[1] if rule == "sign_shifted" else 1)
        close(critic_views.pool_views(x, grid, rule), view_ops.pool_views(False, x, grid, rule))
        given = *torch.randn(2, *shape[:2]), x, grid, rule, rule not in rules.KEEPS_INPUT, rule in rules.LEARNED_COLUMN
        close(critic_views.pool_views_backward(*given), view_ops.pool_views_backward(False, *given))


@pytest.mark.parametrize(
    "how",
    [
        ("round", "none", "one", True),
        ("round", "none", "one", False),
        ("sign_clip", "none", "one", False),
        ("sign_identity", "center", "mean", False),
        ("sign_ede", "standardize", "power_of_two", True),
    ],
)
def test_filters_equal_the_reference_each_way(how):
    for shape in [(8, 1), (8, 27), (40, 1000)]:
        weight, upstream = torch.randn(shape), torch.randn(shape)
        weight[0], weight[1, 0] = 0, math.nan
        settings = (torch.arange(shape[0]) % 8 + 1)[:, None] if how[0] == "round" else torch.tensor([[0.7, 1.4]])
        given = weight, settings, *how[:3], torch.float32
        own, wanted = weights.quantize_filters(*given), weight_ops.quantize_filters(False, *given)
        finite = torch.arange(shape[0]) != 1
        assert own[2][1].isnan()
        assert torch.equal(own[1][finite], wanted[1][finite])
        close([part[finite] for part in own], [part[finite] for part in wanted])
        given = upstream, weight, settings, *how
        own, wanted = weights.quantize_filters_backward(*given), weight_ops.quantize_filters_backward(False, *given)
        close([own[finite]], [wanted[finite]])


def test_arguments_that_do_not_fit_are_left_to_the_reference():
    x, vector, statistics = images(SHAPES[1]), torch.ones(41), torch.ones(2, 41)
    assert quantize.encode(x, grid_for("round", channels=40), "round", False, False, False) is None
    assert quantize.encode(x.half(), grid_for("round"), "round", False, False, False) is None
    rest = 0.0, 1.0, "", False, None, "", False, False
    for slope in (vector[:1], vector.to("meta")):
        assert norm.normalize_forward(x, statistics, vector, vector, None, None, slope, vector, *rest) is None
