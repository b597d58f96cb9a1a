"""Quantizers: a forward rule, a surrogate gradient, and their state. docs/extending.md shows how to add one."""

from fastbin.quantizers.base import Quantizer
from fastbin.quantizers.catalog import input_quantizer, register_quantizer, weight_quantizer
from fastbin.quantizers.coded import CodedInput, CodedWeight, Codes
from fastbin.quantizers.inputs import InputQuantizer
from fastbin.quantizers.passes import track_passes
from fastbin.quantizers.running_range import RunningRange
from fastbin.quantizers.sign import SignInput, SignWeight
from fastbin.quantizers.spec import QuantizerSpec
from fastbin.quantizers.surrogates import Sign, register_surrogate, with_gradient_of
from fastbin.quantizers.weights import FilterQuantizer, WeightQuantizer

__all__ = [
    "CodedInput",
    "CodedWeight",
    "Codes",
    "FilterQuantizer",
    "InputQuantizer",
    "Quantizer",
    "QuantizerSpec",
    "RunningRange",
    "Sign",
    "SignInput",
    "SignWeight",
    "WeightQuantizer",
    "input_quantizer",
    "register_quantizer",
    "register_surrogate",
    "track_passes",
    "weight_quantizer",
    "with_gradient_of",
]
