"""Given the same codes, a native layer's accumulators are those of training."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.layers.pool2d_same import MaxPool2dSame
from torch import nn

from fastbin.deploy.cpu.entries import add_entries
from fastbin.layers import QuantConv2d, QuantLinear
from tests.cpu.native import check_exact, engine_of, quantizers, run_natively, threads

pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))


@pytest.mark.parametrize("scheme", ["reactnet", "bbg", "w8a8", "w4a1", "dorefa-w3a2"])
@settings(max_examples=12)
@given(
    inputs=st.sampled_from([1, 3, 31, 32, 33, 65, 96]),
    outputs=st.sampled_from([1, 5, 32, 33, 70]),
    groups=st.sampled_from([1, 1, 1, 2, 3]),
    window=st.tuples(st.sampled_from([1, 2, 3, 5]), st.sampled_from([1, 2, 3])),
    stride=pairs,
    dilation=pairs,
    padding=st.tuples(st.integers(0, 4), st.integers(0, 2)),
    spare=st.tuples(st.integers(0, 8), st.integers(0, 8)),
    images=st.integers(1, 3),
    count=st.integers(1, 3),
    channels_last=st.booleans(),
)
def test_a_convolution_of_any_shape_is_exact(
    scheme, inputs, outputs, groups, window, stride, dilation, padding, spare, images, count, channels_last
):
    size = [max(1, d * (w - 1) + 1 - 2 * p) + s for w, d, p, s in zip(window, dilation, padding, spare, strict=True)]
    x = torch.randn(images, groups * inputs, *size) + 0.3
    layer = QuantConv2d(
        groups * inputs, groups * outputs, window, stride, padding, dilation, groups, **quantizers(scheme)
    )
    for name, parameter in layer.named_parameters():
        if name.endswith("shift"):
            nn.init.normal_(parameter)
    engine = engine_of(layer, x)
    x.view(-1)[::7], x.view(-1)[1::7], x.view(-1)[2::7] = 0.0, -0.0, 0.5  # on the thresholds
    with threads(count):
        check_exact(engine, x.contiguous(memory_format=torch.channels_last) if channels_last else x)


@pytest.mark.parametrize("scheme", ["bnn", "w8a8"])
@given(channels=st.integers(2, 70), window=st.sampled_from([1, 3, 5]), stride=pairs, size=st.integers(2, 9))
def test_a_depthwise_convolution_is_exact(scheme, channels, window, stride, size):
    x = torch.randn(2, channels, size, size + 1)
    layer = QuantConv2d(channels, channels, window, stride, window // 2, groups=channels, **quantizers(scheme))
    check_exact(engine_of(layer, x), x)


@given(inputs=st.integers(1, 70), outputs=st.integers(1, 70), rows=st.sampled_from([(), (1,), (3,), (2, 29), (56,)]))
def test_a_linear_layer_is_exact_for_any_number_of_rows(inputs, outputs, rows):
    x = torch.randn(*rows, inputs)
    check_exact(engine_of(QuantLinear(inputs, outputs), x), x)


@pytest.mark.parametrize("weight", [-1.0, 1.0])
def test_saturated_codes_do_not_overflow(weight):
    layer, x = QuantConv2d(512, 32, 3, padding=1, bias=False), torch.ones(1, 512, 4, 4)
    nn.init.constant_(layer.weight, weight)
    x[0, 0, 0, 0] = 0  # a constant is taken for a shape check, and sets no range
    check_exact(engine_of(layer, x), x)


@pytest.mark.parametrize("bits", [1, 4])
def test_a_grid_may_have_a_scale_for_each_channel(bits):
    x = torch.randn(2, 40, 5, 5)
    engine = engine_of(QuantConv2d(40, 8, 3, padding=1, **quantizers(f"dorefa-w4a{bits}")), x)
    table = engine.input_quantizer.table.repeat(40, 1)
    table[:, 0] *= torch.rand(40) + 0.5
    engine.input_quantizer.table = table
    x[0, :, 0, 0] = table[:, 0] / 2
    x[0, :, 0, 1] = x[0, :, 0, 0].nextafter(torch.tensor(9.0))
    check_exact(engine, x)


@given(
    window=st.integers(2, 4),
    stride=pairs,
    padding=st.integers(0, 1),
    ceil=st.booleans(),
    counts_padding=st.booleans(),
    size=st.tuples(st.integers(4, 11), st.integers(4, 11)),
)
def test_pools_have_pytorchs_borders(window, stride, padding, ceil, counts_padding, size):
    x = torch.randn(2, 35, *size) - 1
    for pool in (
        nn.MaxPool2d(window, stride, padding, ceil_mode=ceil),
        nn.AvgPool2d(window, stride, padding, ceil, counts_padding),
        MaxPool2dSame(window, stride),
    ):
        torch.testing.assert_close(run_natively(add_entries(nn.Sequential(pool)), x), pool(x))


def test_wide_filters_are_shared_out_by_blocks():
    x = torch.randn(1, 256, 4, 4)
    with threads(2):
        check_exact(engine_of(QuantConv2d(256, 200, 3, padding=1), x), x)
