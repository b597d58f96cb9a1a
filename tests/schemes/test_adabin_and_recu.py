"""AdaBin and ReCU against their formulas, written out in floats."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fastbin
from fastbin.deploy.packed import freeze
from fastbin.layers import quantize_layer

FILTER = (1, 2, 3)


def sign(x, smooth):
    return torch.where(x >= 0, 1.0, -1.0) + (smooth - smooth.detach())


def poly_sign(x):
    x = x.clamp(-1, 1)
    return sign(x, 2 * x - x * x.abs())


def quantized(layer, name):
    scheme = fastbin.get_scheme(name)
    layer = quantize_layer(layer, scheme.weight, scheme.activation)
    for parameter in layer.input_quantizer.parameters():
        parameter.data += 0.3
    fastbin.start_epoch(layer, 1, 2)
    return layer


def assert_same_pass(actual, expected, leaves):
    upstream = torch.randn_like(actual)
    gradients = (torch.autograd.grad(y, leaves, upstream) for y in (actual, expected))
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [{"padding": 1}, {"stride": 2, "padding": (2, 0), "dilation": 2, "groups": 2}])
def test_adabin(options, backend, device):
    layer = quantized(nn.Conv2d(4, 6, 3, **options).to(device), "adabin")
    x, w = torch.randn(2, 4, 7, 6, device=device, requires_grad=True), layer.weight
    centre, distance = layer.input_quantizer.centre, layer.input_quantizer.distance
    mean, deviation = w.mean(FILTER, keepdim=True), w.std(FILTER, correction=0, keepdim=True)
    z, t = (w - mean) / deviation, 0.01 * 1000**0.5
    values = distance * poly_sign((x - centre) / distance) + centre
    expected = F.conv2d(values, deviation * sign(z, (t * z).tanh() / t) + mean, layer.bias, **options)
    assert layer.multiplies_integers
    assert_same_pass(layer(x), expected, [x, *layer.parameters()])


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(5, 3), (2, 4, 5)),
        (lambda: nn.Conv1d(4, 6, 3, padding=1), (2, 4, 5)),
        (lambda: nn.Conv2d(4, 4, 3, padding=1, groups=4, padding_mode="reflect"), (2, 4, 5, 5)),
        (lambda: nn.ConvTranspose2d(4, 6, 3, 2, groups=2), (2, 4, 3, 3)),
    ],
)
def test_adabins_offsets_are_the_same_in_floats_in_integers_and_in_an_engine(make, shape):
    model, x = nn.Sequential(quantized(make(), "adabin")).eval(), torch.randn(shape)
    expected = model(x)
    assert_close(freeze(model)(x), expected)
    model[0].input_quantizer.register_forward_hook(lambda *_: None)
    assert not model[0].multiplies_integers
    assert_close(model(x), expected)


def test_recu(backend, device):
    layer = quantized(nn.Conv2d(4, 6, 3, padding=1).to(device), "recu")
    x, w = (3 * torch.randn(2, 4, 5, 5, device=device)).requires_grad_(), layer.weight
    tau = 0.85 + 0.14 * (math.exp(0.5) - 1) / (math.e - 1)
    spread = 2 * math.sqrt(2) * (w - w.mean(FILTER, keepdim=True)) / (w.var(FILTER, keepdim=True) + 1e-5).sqrt()
    bound = -spread.abs().mean().item() * math.log(2 - 2 * tau)
    assert 0 < (spread.abs() > bound).float().mean() < 0.5
    weight = layer.weight_quantizer.alpha.view(-1, 1, 1, 1) * sign(spread, spread.clamp(-bound, bound))
    expected = F.conv2d(poly_sign(x / (x.var(FILTER, keepdim=True) + 1e-5).sqrt()), weight, layer.bias, padding=1)
    assert_same_pass(layer(x), expected, [x, *layer.parameters()])
