"""Quantizers: a forward rule, a surrogate gradient, and their state."""

from fastbin.quantizers.base import FilterQuantizer, InputQuantizer, Quantizer, WeightQuantizer
from fastbin.quantizers.catalog import input_quantizer, weight_quantizer
from fastbin.quantizers.running_range import RunningRange
from fastbin.quantizers.spec import QuantizerSpec

__all__ = [
    "FilterQuantizer",
    "InputQuantizer",
    "Quantizer",
    "QuantizerSpec",
    "RunningRange",
    "WeightQuantizer",
    "input_quantizer",
    "weight_quantizer",
]
