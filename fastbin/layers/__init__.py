"""Quantized layers."""

from fastbin.layers.activation import RPReLU
from fastbin.layers.base import QuantLayer, quantized_layers, tap_inputs
from fastbin.layers.batching import batched_weights
from fastbin.layers.fusing import unfused
from fastbin.layers.modules import QuantConv1d, QuantConv2d, QuantConvTranspose2d, QuantLinear, quantize_layer

__all__ = [
    "QuantConv1d",
    "QuantConv2d",
    "QuantConvTranspose2d",
    "QuantLayer",
    "QuantLinear",
    "RPReLU",
    "batched_weights",
    "quantize_layer",
    "quantized_layers",
    "tap_inputs",
    "unfused",
]
