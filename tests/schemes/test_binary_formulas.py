"""Each binary scheme against values worked out from its formulas in docs/schemes.md."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastbin
from fastbin.schemes import BINARY_SCHEMES
from tests.schemes.passes import close, input_pass, input_quantizer_of, layer_of, tensor, weight_pass

X = [-1.5, -1.0, -0.25, -0.0, 0.0, 0.5, 0.75, 1.0, 2.0]
SIGNS = [-1, -1, -1, 1, 1, 1, 1, 1, 1]
WEIGHTS = [[0.5, -0.25, 1.5, -0.75], [0.1, 0.2, -0.3, 0.0]]  # mean magnitudes 0.75 and 0.15
WEIGHT_SIGNS = tensor([[1, -1, 1, -1], [1, 1, -1, 1]])
UPSTREAM = tensor([[1, 2, 3, 4], [4, -2, 1, 1]])


def standardised(rows):
    return (rows - rows.mean(1, keepdim=True)) / rows.std(1, keepdim=True)


def ede(x, sharpness):
    return max(1 / sharpness, 1) * sharpness * (1 - torch.tanh(sharpness * x) ** 2)


def rb(x, sharpness):
    return (max(1 / sharpness, 1) * (math.sqrt(2) * sharpness - sharpness**2 * x.abs())).clamp(min=0)


CLIP = [0, 1, 1, 1, 1, 1, 1, 1, 0]
POLY = [0, 0, 1.5, 2, 2, 1, 0.5, 0, 0]
STEP = [0, 0, 0, 0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("scheme", "values", "gradient"),
    [
        ("bnn", SIGNS, CLIP),
        ("xnor", SIGNS, CLIP),
        ("xnorpp", SIGNS, CLIP),
        ("bireal", SIGNS, POLY),
        ("reactnet", SIGNS, POLY),
        ("dorefa", STEP, [0, 0, 0, 1, 1, 1, 1, 1, 0]),
        ("bbg", STEP, [0, 0, 0, 0, 0, 1, 1, 0, 0]),
    ],
)
def test_activations(scheme, values, gradient):
    actual = input_pass(input_quantizer_of(scheme, len(X)), X)
    close(actual[0], values)
    close(actual[1], gradient)


@pytest.mark.parametrize(
    ("scheme", "scale", "gradient"),
    [
        ("bnn", 1, [[1, 2, 0, 4], [4, -2, 1, 1]]),
        ("xnorpp", 1, [[1, 2, 0, 4], [4, -2, 1, 1]]),
        ("bireal", [[0.75], [0.15]], [[1, 2, 0, 4], [4, -2, 1, 1]]),
        ("reactnet", [[0.75], [0.15]], [[1, 2, 0, 4], [4, -2, 1, 1]]),
        ("dorefa", 0.45, UPSTREAM),
    ],
)
def test_weights_that_are_a_scaled_sign(scheme, scale, gradient):
    actual = weight_pass(layer_of(scheme, WEIGHTS), UPSTREAM)
    close(actual[0], tensor(scale) * WEIGHT_SIGNS)
    close(actual[1], gradient)


def test_bnn_clips_its_latent_weights_after_a_step_and_bireal_does_not():
    for scheme, largest in (("bnn", 1.0), ("bireal", 1.5)):
        layer = layer_of(scheme, WEIGHTS)
        fastbin.after_step(layer)
        close(layer.weight[0], [0.5, -0.25, largest, -0.75])


def test_xnor_centres_over_input_channels_and_differentiates_its_scale():
    layer = layer_of("xnor", tensor([[0.5, 2.0], [0.1, -1.0]]).view(1, 2, 1, 2))
    constrained = [0.2, 1.0, -0.2, -1.0]  # less 0.3 and 0.5, then clipped; the mean magnitude is 0.6
    value, gradient = weight_pass(layer, UPSTREAM[0].view(1, 2, 1, 2))
    close(value, [0.6, 0.6, -0.6, -0.6])
    close(gradient, UPSTREAM[0] * (1 / 4 + 0.6) * (1 - 1 / 2))
    fastbin.after_step(layer)
    close(layer.weight, constrained)


def test_xnorpp_scales_its_output_by_channel_row_and_column():
    convs = [nn.Conv2d(3, 3, 1), nn.Hardtanh(), nn.Conv2d(3, 2, 1, bias=False), nn.BatchNorm2d(2)]
    x = torch.randn(1, 3, 2, 3).double()
    layer = fastbin.quantize(nn.Sequential(*convs, nn.Conv2d(2, 1, 1)).double(), "xnorpp", x)[2]
    products = F.conv2d(x.sign(), layer.weight.detach().sign())[0]
    close(layer(x), products)
    scale = layer.output_scale
    channels, rows, columns = tensor([2, 3]), tensor([1, -1]), tensor([1, 2, 4])
    scale.load_state_dict({"channels": channels, "rows": rows, "columns": columns})
    output = layer(x)
    output.sum().backward()
    close(output, torch.einsum("chw,c,h,w->chw", products, channels, rows, columns))
    close(scale.rows.grad, torch.einsum("chw,c,w->h", products, channels, columns))


@pytest.mark.parametrize(("epoch", "sharpness"), [(0, 0.01), (1, 0.1), (2, 1.0), (3, 10.0)])
def test_irnet_follows_its_schedule(epoch, sharpness):
    weights = [[7.0] + [-1.0] * 7, [3.0, -3.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5]]
    scale = tensor([[0.5], [1.0]])  # the standardised filters have mean magnitudes 0.62 and 0.81
    layer, upstream = layer_of("irnet", weights), torch.randn(2, 8).double()
    fastbin.start_epoch(layer, epoch, 3)
    value, gradient = weight_pass(layer, upstream)
    latent = tensor(weights).requires_grad_()
    balanced = standardised(latent)
    balanced.backward(upstream * scale * ede(balanced.detach(), sharpness))
    close(value, scale * tensor(weights).sign())
    close(gradient, latent.grad)
    value, gradient = input_pass(layer.input_quantizer, X)
    close(value, SIGNS)
    close(gradient, ede(tensor(X), sharpness))


@pytest.mark.parametrize(("epoch", "sharpness"), [(0, 1.0), (4.2, 10**0.1), (5, math.sqrt(2))])
def test_rbnn_standardises_each_sample_and_bounds_its_sharpness(epoch, sharpness):
    layer, x = layer_of("rbnn", torch.ones(1, 2, 1, 1)), (3 + 5 * torch.randn(3, 2, 4, 4)).double()
    fastbin.start_epoch(layer, epoch, 6)
    value, gradient = input_pass(layer.input_quantizer.eval(), x)
    balanced = standardised(x.requires_grad_().flatten(1))
    balanced.backward(rb(balanced.detach(), sharpness))
    close(value, balanced.detach().sign())
    close(gradient, x.grad, atol=1e-5)  # the variance has a floor


def test_rbnn_mixes_each_filter_with_its_rotation():
    layer, upstream = layer_of("rbnn", torch.randn(3, 2, 3, 3)), torch.randn(3, 2, 3, 3).double()
    fastbin.start_epoch(layer, 2, 3)
    rotated = layer.weight_quantizer
    assert (len(rotated.left), len(rotated.right)) == (3, 6)
    close(rotated.alpha, layer.weight.detach().abs().mean((1, 2, 3)))
    rotated.angle.data = tensor([0.3, -1.0, 2.5])
    value, gradient = weight_pass(layer, upstream)

    latent, angle = layer.weight.detach().requires_grad_(), rotated.angle.detach().requires_grad_()
    filters, alpha = standardised(latent.flatten(1)).view(3, 3, 6), rotated.alpha.detach()[:, None, None]
    target = (rotated.left.T @ filters @ rotated.right).detach()
    mixed = filters + angle.sin().abs()[:, None, None] * (target - filters)
    mixed.backward(upstream.view(3, 3, 6) * alpha * rb(mixed.detach(), 1.0))
    close(value, alpha * mixed.detach().sign())
    close(gradient, latent.grad)
    close(rotated.angle.grad, angle.grad)
    close(rotated.alpha.grad, (upstream.view(3, 3, 6) * mixed.detach().sign()).sum((1, 2)))


def test_rbnn_weights_get_a_gradient_from_the_first_step():
    _, gradient = weight_pass(layer_of("rbnn", torch.randn(2, 16)), torch.randn(2, 16))
    assert gradient.abs().mean() > 0.1


def test_rbnn_rotates_filters_towards_the_corners_once_an_epoch():
    layer = layer_of("rbnn", torch.randn(8, 16, 3, 3))
    rotated, filters = layer.weight_quantizer, standardised(layer.weight.detach().flatten(1))

    def cosine():
        turned = (rotated.left.T @ filters.view(8, 12, 12) @ rotated.right).flatten(1)
        return F.cosine_similarity(turned, turned.sign()).mean().item()

    cosines = [cosine()]
    for epoch in (0, 0, 1):
        fastbin.start_epoch(layer, epoch, 2)
        cosines.append(cosine())
    assert cosines[0] == pytest.approx(math.sqrt(2 / math.pi), abs=0.02)  # that of any Gaussian vector
    assert cosines[0] + 0.03 < cosines[1] == cosines[2] < cosines[3]
    close(rotated.left @ rotated.left.T, torch.eye(12))
    close(rotated.right @ rotated.right.T, torch.eye(12))


def test_reactnet_learns_a_threshold_per_channel():
    quantizer = input_quantizer_of("reactnet", 2)
    quantizer.shift.data = tensor([0.5, -0.5])
    value, gradient = input_pass(quantizer, [[-0.25, 0.25], [-1.0, 2.0]], [[1, 2], [3, 4]])
    close(value, [[1, -1], [-1, 1]])
    close(gradient, [[1.5, 3], [3, 0]])
    close(quantizer.shift.grad, [4.5, 3])


def test_bbg_balances_its_weights_and_passes_their_gradient_unclipped():
    weights = [[5.0, 1.0, 2.0, 4.0]]  # 2, -2, -1 and 1 from their mean
    value, gradient = weight_pass(layer_of("bbg", weights), UPSTREAM[0])
    close(value, [1.5, -1.5, -1.5, 1.5])
    close(gradient, [-1.5, -0.5, 0.5, 1.5])
    bbg = fastbin.get_scheme("bbg")
    unbalanced = replace(bbg, weight=bbg.weight.with_options(center=False))
    value, gradient = weight_pass(layer_of(unbalanced, weights), UPSTREAM[0])
    close(value, [3, 3, 3, 3])
    close(gradient, UPSTREAM[0])


@pytest.mark.parametrize("scheme", [*BINARY_SCHEMES, "w3a5", "lsq-w3a2", "pact-w2a4", "dorefa-w3a2"])
def test_a_layer_is_the_convolution_of_its_quantized_parts_with_zeros_around(scheme):
    specs = fastbin.get_scheme(scheme)
    layer = fastbin.QuantConv2d(4, 6, 3, padding=1, weight=specs.weight, activation=specs.activation).double()
    x, upstream = torch.randn(2, 4, 5, 5).double().requires_grad_(), torch.randn(2, 6, 5, 5).double()
    layer(x)
    layer.eval()
    parts = F.conv2d(layer.input_quantizer(x), layer.quantized_weight().value, layer.bias, padding=1)
    outputs = layer(x), parts
    actual, expected = (torch.autograd.grad(y, [x, *layer.parameters()], upstream) for y in outputs)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(actual, expected)
