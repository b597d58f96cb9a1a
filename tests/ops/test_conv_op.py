import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from fastbin.errors import FastbinError
from fastbin.ops import routes, rules
from fastbin.ops.backend import use_backend
from fastbin.ops.conv import quantized_conv2d
from fastbin.ops.geometry import Geometry
from fastbin.ops.quantize import Encoding, encode_tensor, fake_quantize
from fastbin.ops.weights import LONGEST_FILTER, QuantizedWeight
from tests.ops.helpers import LAYOUTS, error, grid_for, leaf, on_both_backends


@st.composite
def convolutions(draw):
    """The input's shape, the weight's shape and a geometry that fits them."""
    groups, inputs, outputs = draw(
        st.sampled_from(
            [(1, 1, 5), (1, 3, 33), (1, 16, 16), (1, 33, 3), (1, 64, 65), (1, 65, 1), (2, 32, 8), (3, 5, 7), (8, 4, 4),
             (32, 1, 1), (24, 1, 2), (7, 1, 1)]
        )
    )  # fmt: skip
    pair = lambda low, high: draw(st.tuples(st.integers(low, high), st.integers(low, high)))  # noqa: E731
    window, stride, dilation = pair(1, 3), pair(1, 3), pair(1, 2)
    size = [d * (k - 1) + draw(st.integers(1, 5)) for k, d in zip(window, dilation, strict=True)]
    geometry = Geometry(*stride, *pair(0, 2), *pair(0, 2), *dilation, groups)
    return (draw(st.integers(1, 3)), groups * inputs, *size), (groups * outputs, inputs, *window), geometry


SAME_3X3 = Geometry(1, 1, 1, 1, 1, 1)


def plain_conv(x, weight, geometry, bias=None):
    padded = F.pad(x, (geometry.left, geometry.right, geometry.top, geometry.bottom))
    return F.conv2d(padded, weight, bias, geometry[:2], 0, geometry[6:8], geometry.groups)


def random_codes(shape, bits):
    return torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, dtype=torch.int8)


def accumulators(codes, bits, zero, weight_codes, weight_zero, geometry, device):
    """The op's output with all scales at 1, and the same sums in float64."""
    x, value = codes.float() - zero, weight_codes.float() - (weight_zero or 0)
    zero_tensor = None if weight_zero is None else torch.tensor([weight_zero], device=device)
    weight = QuantizedWeight(
        value.to(device), weight_codes.to(device), torch.ones(len(value), device=device), zero_tensor
    )
    encoded = encode_tensor(x.to(device), Encoding(grid_for("round", bits, zero=zero, scale=1.0).to(device), "round"))
    output = quantized_conv2d(x.to(device), encoded, weight, None, geometry).output
    return output.cpu(), plain_conv(x.double(), value.double(), geometry).float()


@pytest.fixture(params=["kernels", "int8 convolution", "int8 matmul", "depthwise", "float reference"])
def arithmetic(request, monkeypatch):
    """A route that does not cover a case hands it to the reference."""
    monkeypatch.setattr(routes, "_FEWEST_PRODUCTS", 0)
    monkeypatch.setattr(
        routes, "run_fastest", lambda own, _, __, given: own.candidates[request.param](*given) or own.reference(*given)
    )
    with use_backend({"kernels": "triton", "float reference": "torch"}.get(request.param, "auto")):
        yield


@settings(max_examples=40)
@given(
    case=convolutions(),
    bits=st.integers(1, 8),
    weight_bits=st.integers(1, 8),
    weight_zero=st.sampled_from([None, -0.5, 1.0]),
)
def test_accumulators_are_exact(case, bits, weight_bits, weight_zero, arithmetic, device):
    shape, weight_shape, geometry = case
    zero = int(random_codes((), bits))
    codes, weight_codes = random_codes(shape, bits), random_codes(weight_shape, weight_bits)
    assert torch.equal(*accumulators(codes, bits, zero, weight_codes, weight_zero, geometry, device))


@pytest.mark.parametrize("images", [1, 5])
@pytest.mark.parametrize("inputs", [1, 7, 2048])
@pytest.mark.parametrize("outputs", [1, 3])
def test_accumulators_of_a_linear_layer_are_exact(images, inputs, outputs, arithmetic, device):
    codes, weight_codes = 127 - random_codes((images, inputs, 1, 1), 2).abs(), random_codes((outputs, inputs, 1, 1), 8)
    assert torch.equal(*accumulators(codes, 8, -101, weight_codes, None, Geometry(), device))


@pytest.mark.parametrize(("zero", "weight_zero"), [(-128, None), (-101, None), (-128, -0.5)])
@pytest.mark.parametrize(("channels", "window"), [(512, 3), (2, 24)])
def test_accumulators_are_exact_with_saturated_codes(channels, window, zero, weight_zero, arithmetic, device):
    codes = 127 - torch.randint(0, 2, (1, channels, window + 1, window), dtype=torch.int8)
    weight_codes = torch.randint(0, 2, (4, channels, window, window), dtype=torch.int8) - 128
    actual, expected = accumulators(codes, 8, zero, weight_codes, weight_zero, SAME_3X3, device)
    assert expected.abs().max() > 2**24
    assert torch.equal(actual, expected)


def test_borders_of_a_binary_layer_count_as_zero(backend, device):
    x, codes = torch.randn(2, 16, 5, 5), torch.randn(8, 16, 3, 3).sign()
    weight = QuantizedWeight(codes.to(device), codes.to(device, torch.int8), torch.ones(8, device=device))
    encoded = encode_tensor(x.to(device), Encoding(grid_for("sign_clip").to(device), "sign_clip"))
    output = quantized_conv2d(x.to(device), encoded, weight, None, SAME_3X3).output
    assert torch.equal(output.cpu(), F.conv2d(x.sign(), codes, padding=1))


class Problem:
    def __init__(self, case, rule, layouts):
        shape, weight_shape, self.geometry = case
        # Values that float16 holds exactly, so that every precision sees the same codes.
        self.x = (torch.randn(shape) * 16).round().div(16).contiguous(memory_format=layouts[0])
        self.codes, self.scale = random_codes(weight_shape, 4), torch.rand(weight_shape[0]) / 8 + 0.01
        self.bias, self.rule = torch.randn(weight_shape[0]), rule
        self.grid = grid_for(rule, channels=shape[1] if rule == "sign_shifted" else 1)
        size = self.geometry.output_size(shape, weight_shape)
        self.upstream = torch.randn(shape[0], weight_shape[0], *size).half().contiguous(memory_format=layouts[1])
        self.addend = torch.randn(shape).half()

    def gradients(self, device, dtype, fused):
        wide = torch.promote_types(dtype, torch.float32)
        x, value = (
            leaf(self.x, device, dtype),
            leaf(self.codes * self.scale.double().view(-1, 1, 1, 1), device, dtype),
        )
        grid, bias = leaf(self.grid, device, wide), leaf(self.bias, device, wide)
        if fused:
            weight = QuantizedWeight(value, self.codes.to(device), self.scale.to(device, wide))
            encoded = encode_tensor(x, Encoding(grid, self.rule))
            output, _, same = quantized_conv2d(x, encoded, weight, bias, self.geometry, with_input=True)
        else:
            output, same = (
                plain_conv(fake_quantize(x, grid, self.rule), value, self.geometry, bias.to(dtype)),
                x * 1,
            )
        torch.autograd.backward([output, same], [self.upstream.to(device, dtype), self.addend.to(device, dtype)])
        return [output, x.grad, value.grad, bias.grad, *([] if grid.grad is None else [grid.grad])]


@settings(max_examples=50)
@given(case=convolutions(), rule=st.sampled_from(rules.RULES), layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 2))
@example(case=((2, 64, 6, 6), (64, 64, 1, 1), Geometry()), rule="round", layouts=LAYOUTS)
@example(case=((1, 3, 12, 12), (8, 3, 4, 4), Geometry(4, 4)), rule="round_lsq", layouts=LAYOUTS)
@example(case=((3, 16, 18, 18), (16, 16, 3, 3), SAME_3X3), rule="sign_shifted", layouts=LAYOUTS[::-1])
def test_gradients_equal_those_of_fake_quantization(case, rule, layouts, device):
    problem = Problem(case, rule, layouts)
    exact = problem.gradients("cpu", torch.float64, fused=False)
    assert_close(problem.gradients("cpu", torch.float64, fused=True), exact, rtol=1e-6, atol=1e-6)
    for results in on_both_backends(lambda: problem.gradients(device, torch.float32, fused=True)):
        for result, expected in zip(results, exact, strict=True):
            assert_close(result.cpu(), expected.float(), rtol=1e-4, atol=1e-5 * max(1, expected.abs().max().item()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("rule", ["sign_ede", "round"])
def test_errors_are_at_most_twice_those_of_pytorch(dtype, rule, device):
    problem = Problem(((4, 32, 9, 9), (48, 32, 3, 3), Geometry(2, 1, 1, 1, 1, 1)), rule, LAYOUTS[::-1])
    exact = problem.gradients("cpu", torch.float64, fused=False)
    pytorch, _ = on_both_backends(lambda: problem.gradients(device, dtype, fused=False))
    for results in on_both_backends(lambda: problem.gradients(device, dtype, fused=True)):
        for ours, theirs, expected in zip(results, pytorch, exact, strict=True):
            assert error(ours, expected) <= 2 * error(theirs, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_output_and_the_gradient_keep_the_layout_of_the_input(layout, backend, device):
    problem = Problem(((2, 8, 5, 5), (8, 8, 3, 3), SAME_3X3), "round", (layout, layout))
    first, second = (problem.gradients(device, torch.float32, fused=True) for _ in range(2))
    assert all(result.is_contiguous(memory_format=layout) for result in first[:2])
    assert_close(first, second, rtol=0, atol=0)  # a cold call equals a warm one


def test_a_filter_that_could_overflow_is_refused():
    x = torch.ones(1, LONGEST_FILTER + 1, 1, 1)
    encoded = encode_tensor(x, Encoding(grid_for("round"), "round"))
    with pytest.raises(FastbinError, match="past the limit"):
        quantized_conv2d(x, encoded, QuantizedWeight(x, x.to(torch.int8), torch.ones(1)), None, Geometry())


@pytest.mark.gpu
def test_offsets_past_two_to_the_31(device):
    x = torch.zeros(2**31 // (64 * 64 * 64) + 8, 64, 64, 64, dtype=torch.float16, device=device)
    x = x.contiguous(memory_format=torch.channels_last)
    x[-1] = torch.randn_like(x[-1])
    codes = random_codes((64, 64, 3, 3), 2).to(device)
    encoding = Encoding(grid_for("round").to(device), "round")
    results = []
    for images in (x.requires_grad_(), x[-1:].detach().requires_grad_()):
        weight = QuantizedWeight(codes.half(), codes, torch.ones(64, device=device))
        output = quantized_conv2d(images, encode_tensor(images, encoding), weight, None, SAME_3X3).output
        (gradient,) = torch.autograd.grad(output, images, output.detach())
        results.append((output[-1].clone(), gradient[-1].clone()))
    assert_close(*results)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_tensors_on_another_device_than_the_current_one():
    problem = Problem(((2, 8, 5, 5), (8, 8, 3, 3), SAME_3X3), "round", LAYOUTS)
    first, second = (problem.gradients(f"cuda:{index}", torch.float32, fused=True) for index in (0, 1))
    assert_close(first, second, check_device=False)


def test_products_stay_exact_when_onednn_is_kept_from_vnni():
    script = """
import torch, fastbin
layer, x = fastbin.QuantLinear(256, 64), torch.randn(32, 256)
layer(x)
with torch.device("meta"):
    single = layer.eval()(x)
torch.testing.assert_close(single, layer.double()(x.double()).float(), rtol=0, atol=0.01)
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True)
