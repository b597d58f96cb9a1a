import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fastbin.ops.backend import uses_kernels
from fastbin.ops.geometry import Geometry
from fastbin.ops.norm import Activation, Stem, batch_statistics, normalize
from fastbin.ops.quantize import Encoding, encode_tensor
from tests.ops.helpers import LAYOUTS, grid_for, leaf

CLAMPS = {"none": (-math.inf, math.inf), "relu": (0.0, math.inf), "hardtanh": (-1.0, 1.0)}
CURVES = {"silu": F.silu, "hardswish": F.hardswish}


def statistics_of(x, from_batch):
    if from_batch:
        return batch_statistics(uses_kernels(x), x.detach(), None, None, None, None, 0.1, 1e-5)
    return torch.stack([torch.full((x.shape[1],), 0.5), torch.full((x.shape[1],), (2 + 1e-5) ** -0.5)]).to(x)


def plain_norm(x, weight, bias, from_batch):
    running = torch.full_like(weight.detach(), 0.5), torch.full_like(weight.detach(), 2)
    return F.batch_norm(x, *running, weight, bias, training=from_batch)


def compare(fused, plain, tensors, device):
    """Outputs and gradients of `fused` in float32 against those of `plain` in float64."""
    results = []
    for function, place, dtype in ((fused, device, torch.float32), (plain, "cpu", torch.float64)):
        leaves = [None if tensor is None else leaf(tensor, place, dtype) for tensor in tensors]
        output = function(*leaves)
        output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output))
        results.append([output, *(tensor.grad for tensor in leaves if tensor is not None)])
    assert_close(*results, check_dtype=False, check_device=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("activation", [*CLAMPS, "prelu", *CURVES])
@pytest.mark.parametrize("skip", ["none", "plain", "gated"])
@pytest.mark.parametrize(
    ("from_batch", "shape", "layout"), [(True, (3, 33, 7, 9), LAYOUTS[1]), (False, (2, 8, 3, 5), LAYOUTS[0])]
)
def test_normalize_equals_the_separate_steps(activation, skip, from_batch, shape, layout, backend, device):
    x, shortcut = (torch.randn(shape).contiguous(memory_format=layout) * 2 + 1 for _ in range(2))
    weight, bias, gate, slope, offset = torch.randn(5, shape[1])
    optional = [shortcut if skip != "none" else None, gate if skip == "gated" else None]
    optional += [slope, offset] if activation == "prelu" else [None, None]
    encoding = Encoding(grid_for("round").to(device), "round", observe=True)

    def fused(x, weight, bias, shortcut, gate, slope, offset):
        curve = activation if activation in CURVES else ""
        out, encoded = normalize(
            x, statistics_of(x, from_batch), weight, bias, from_batch=from_batch, shortcut=shortcut, gate=gate,
            activation=Activation(*CLAMPS.get(activation, CLAMPS["none"]), slope, offset, curve), encoding=encoding,
        )  # fmt: skip
        assert_close(encoded[1:], encode_tensor(out, encoding)[1:], rtol=0, atol=0)
        return out

    def plain(x, weight, bias, shortcut, gate, slope, offset):
        total = plain_norm(x, weight, bias, from_batch)
        if shortcut is not None:
            total = total + (shortcut if gate is None else shortcut * gate[:, None, None])
        if activation in CURVES:
            return CURVES[activation](total)
        return total.clamp(*CLAMPS[activation]) if slope is None else F.prelu(total, slope) + offset[:, None, None]

    compare(fused, plain, [x, weight, bias, *optional], device)


@pytest.mark.parametrize("activation", CLAMPS)
@pytest.mark.parametrize(("from_batch", "size", "layout"), [(True, (13, 18), LAYOUTS[1]), (False, (8, 6), LAYOUTS[0])])
def test_the_stem_equals_pooling_last(activation, from_batch, size, layout, backend, device):
    geometry = Geometry(2, 2, 1, 1, 1, 1)
    weight, bias = torch.randn(2, 12)
    weight[0], bias[0] = 0, 0.5  # every value of this channel ties

    def fused(images, filters, weight, bias):
        x = geometry.convolve(images, filters)
        return normalize(
            x, statistics_of(x, from_batch), weight, bias, from_batch=from_batch,
            activation=Activation(*CLAMPS[activation]), stem=Stem(images.detach(), filters.detach(), geometry),
        )[0]  # fmt: skip

    def plain(images, filters, weight, bias):
        total = plain_norm(F.conv2d(images, filters, None, 2, 1), weight, bias, from_batch)
        return F.max_pool2d(total.clamp(*CLAMPS[activation]), 3, 2, 1)

    images = torch.randn(2, 3, *size).contiguous(memory_format=layout)
    compare(fused, plain, [images, torch.randn(12, 3, 3, 3) / 4, weight, bias], device)


def test_statistics_survive_a_large_mean_and_move_the_running_ones(backend, device):
    x = (torch.randn(6, 5, 20, 21) + 300).to(device)
    norm, expected = torch.nn.BatchNorm2d(5).to(device), torch.nn.BatchNorm2d(5).to(device).double()
    expected(x.double())
    mean, inverse_deviation = batch_statistics(uses_kernels(x), x, None, *norm.buffers(), 0.1, 1e-5)
    assert_close(mean, x.double().mean((0, 2, 3)).float())
    assert_close(
        inverse_deviation,
        x.double().var((0, 2, 3), correction=0).add(1e-5).rsqrt().float(),
        rtol=1e-4,
        atol=0,
    )
    assert_close(list(norm.buffers()), list(expected.buffers()), check_dtype=False, rtol=1e-5, atol=0)
