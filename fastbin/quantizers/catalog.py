"""Quantizers by the names that a `QuantizerSpec` uses."""

from inspect import signature
from typing import TypeVar

import torch
from torch import Tensor

from fastbin.errors import FastbinError, unknown_choice
from fastbin.quantizers.base import InputQuantizer, Quantizer, WeightQuantizer
from fastbin.quantizers.learned import LsqInput, LsqWeight, PactInput
from fastbin.quantizers.minmax import MinMaxInput, MinMaxWeight
from fastbin.quantizers.rotated import RotatedWeight
from fastbin.quantizers.sign import LayerSignWeight, ShiftedSignInput, SignInput, SignWeight, XnorWeight
from fastbin.quantizers.spec import QuantizerSpec
from fastbin.quantizers.unit_interval import DorefaInput, DorefaWeight, StepInput

Kind = TypeVar("Kind", bound=Quantizer)

INPUT_QUANTIZERS: dict[str, type[InputQuantizer]] = {
    "sign": SignInput,
    "shifted_sign": ShiftedSignInput,
    "step": StepInput,
    "minmax": MinMaxInput,
    "lsq": LsqInput,
    "pact": PactInput,
    "dorefa": DorefaInput,
}
WEIGHT_QUANTIZERS: dict[str, type[WeightQuantizer]] = {
    "sign": SignWeight,
    "xnor": XnorWeight,
    "layer_sign": LayerSignWeight,
    "rotated": RotatedWeight,
    "minmax": MinMaxWeight,
    "lsq": LsqWeight,
    "dorefa": DorefaWeight,
}


def quantizer_class(spec: QuantizerSpec, catalog: dict[str, type[Kind]]) -> type[Kind]:
    """The class that the spec names, after checking its bits and options."""
    if spec.kind not in catalog:
        raise unknown_choice("quantizer", spec.kind, catalog)
    kind = catalog[spec.kind]
    if spec.bits != 1 and not kind.adjustable:
        raise FastbinError(f"A {spec.kind} quantizer has 1 bit, not {spec.bits}.")
    known = list(signature(kind).parameters)[2:]
    for option in spec.options:
        if option not in known:
            raise unknown_choice(f"{spec.kind} option", option, known or ["none"])
    return kind


def input_quantizer(spec: QuantizerSpec, channels: int) -> InputQuantizer:
    return quantizer_class(spec, INPUT_QUANTIZERS)(spec, channels, **spec.options)


def weight_quantizer(spec: QuantizerSpec, weight: Tensor) -> WeightQuantizer:
    return quantizer_class(spec, WEIGHT_QUANTIZERS)(spec, weight, **spec.options)


def check_specs(weight: QuantizerSpec | None, activation: QuantizerSpec | None) -> None:
    """Raise now whatever building these quantizers would raise."""
    with torch.random.fork_rng(devices=[]):
        if weight is not None:
            weight_quantizer(weight, torch.ones(1, 1, 1, 1))
        if activation is not None:
            input_quantizer(activation, 1)
