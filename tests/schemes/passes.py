"""One forward and backward pass through a scheme's quantizers, in float64."""

import torch
from torch import nn

import fastbin
from fastbin.layers import quantize_layer


def tensor(values):
    return torch.as_tensor(values, dtype=torch.float64)


def close(actual, expected, atol=1e-6):
    """Constants such as a schedule are made in float32, so seven digits is all there is."""
    torch.testing.assert_close(actual.detach().flatten(), tensor(expected).flatten(), rtol=1e-6, atol=atol)


def layer_of(scheme, weight):
    """A linear layer for [outputs, inputs] weights, and a convolution for four dimensions."""
    scheme, weight = fastbin.get_scheme(scheme), tensor(weight)
    outputs, inputs, *size = weight.shape
    layer = nn.Conv2d(inputs, outputs, size, bias=False) if size else nn.Linear(inputs, outputs, bias=False)
    layer.weight = nn.Parameter(weight.clone())
    return quantize_layer(layer, scheme.weight, scheme.activation)


def weight_pass(layer, upstream=1.0):
    """The quantized weights, and the gradient of the latent ones."""
    quantized = layer.quantized_weight()
    zero = 0 if quantized.zero is None else quantized.zero
    close(quantized.scale[:, None, None, None] * (quantized.codes - zero), quantized.value.detach())
    value = quantized.value.reshape(layer.weight.shape)
    (value * tensor(upstream)).sum().backward()
    return value, layer.weight.grad


def input_quantizer_of(scheme, features):
    return layer_of(scheme, torch.ones(1, features)).input_quantizer


def input_pass(quantizer, x, upstream=1.0):
    """The quantized input, and its gradient. A flat list is one sample."""
    x = torch.atleast_2d(tensor(x)).clone().requires_grad_()
    value = quantizer(x)
    (value * tensor(upstream)).sum().backward()
    return value, x.grad
