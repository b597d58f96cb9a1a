"""Quantized layers, and the fused unit that joins one to its BatchNorm, shortcut and activation."""

from fastbin.layers.activation import RPReLU
from fastbin.layers.base import QuantLayer, quantized_layers, tap_inputs
from fastbin.layers.batching import batched_weights
from fastbin.layers.modules import QuantConv2d, QuantLinear, quantize_layer
from fastbin.layers.unit import unfused

__all__ = [
    "QuantConv2d",
    "QuantLayer",
    "QuantLinear",
    "RPReLU",
    "batched_weights",
    "quantize_layer",
    "quantized_layers",
    "tap_inputs",
    "unfused",
]
