"""Refusing a quantizer whose integer product would differ from the values that it defines."""

from inspect import signature
from typing import Any

import torch
from torch import Tensor

from fastbin.errors import FastbinError
from fastbin.ops import rules
from fastbin.ops.weights import QuantizedWeight, dequantized
from fastbin.quantizers.coded import CodedInput, CodedWeight, code_bounds
from fastbin.quantizers.inputs import InputQuantizer
from fastbin.quantizers.weights import WeightQuantizer

_WAY_OUT = "For any other rule, override `forward`, which takes a float product."


def _check_codes(name: str, codes: Tensor, bits: int, signed: bool) -> None:
    low, high = code_bounds(bits, signed)
    allowed = torch.arange(low, high + 1, 2 if bits == 1 and signed else 1)
    if (codes.detach().flatten()[:, None] - allowed).abs().amin(1).max() > 1e-3:
        wanted = "-1 and 1" if bits == 1 and signed else f"the whole numbers from {low} to {high}"
        raise FastbinError(f"{name}.codes must give {wanted} at {bits} bit{'s' * (bits > 1)}. {_WAY_OUT}")


def _check_shape(name: str, result: object, given: Tensor) -> None:
    if not isinstance(result, Tensor) or result.shape != given.shape:
        raise FastbinError(f"{name}.forward must return a tensor in the shape of the one that it is given.")


def check_input_quantizer(quantizer: InputQuantizer, x: Tensor) -> None:
    """Try a new quantizer on x, of shape [N, its channels, H, W]."""
    name = type(quantizer).__name__
    if quantizer.has_own_forward:
        _check_shape(name, quantizer(x), x)
        return
    if isinstance(quantizer, CodedInput):
        _check_codes(name, quantizer.codes(x), quantizer.spec.bits, quantizer.signed)
        if quantizer.scale().numel() != 1:
            raise FastbinError(f"{name}.scale must be one number. {_WAY_OUT}")
    if (offset := quantizer.offset()) is not None and offset.numel() != 1:
        raise FastbinError(f"{name}.offset must be one number. {_WAY_OUT}")
    encoding = quantizer.encoding(quantizer.prepare(x))
    if len(encoding.grid) > 1 and encoding.rule != "sign_shifted":
        raise FastbinError(f"The grid of {name} has a row per channel, which only sign_shifted allows. {_WAY_OUT}")
    if encoding.grid.requires_grad and encoding.rule not in rules.LEARNED_COLUMN:
        raise FastbinError(
            f"The grid of {name} has parameters, to which the rule {encoding.rule} passes no gradient. "
            "Subclass CodedInput, whose scale and offset are learned."
        )


def check_weight_quantizer(quantizer: WeightQuantizer, weight: Tensor) -> None:
    """Try a new quantizer on the weights that it was made for."""
    name = type(quantizer).__name__
    if quantizer.has_own_forward:
        if len(signature(quantizer.forward).parameters) < 2:
            raise FastbinError(f"{name}.forward must take the weights and a dtype.")
        quantized = quantizer(weight, weight.dtype)
        _check_shape(name, getattr(quantized, "value", quantized), weight)
        return
    if isinstance(quantizer, CodedWeight):
        parts = quantizer.codes(weight)
        _check_codes(name, parts.codes, quantizer.spec.bits, signed=True)
        if any(isinstance(part, Tensor) and part.numel() not in (1, len(weight)) for part in parts[1:]):
            raise FastbinError(f"The scale and offset of {name} must be one number, or one a filter. {_WAY_OUT}")
    check_values(name, quantizer(weight, weight.dtype))


def _evaluated(quantizer: InputQuantizer | WeightQuantizer, x: Tensor) -> Tensor:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        result = quantizer.eval()(x) if isinstance(quantizer, InputQuantizer) else quantizer.eval()(x, x.dtype)
    return result if isinstance(result, Tensor) else result.value


def check_restored(quantizer: Any, fresh: Any, x: Tensor) -> None:
    """Refuse a quantizer unless a `fresh` one with its state gives the same values for x. Both are changed."""
    fresh.load_state_dict(quantizer.state_dict())
    if torch.allclose(_evaluated(quantizer, x), _evaluated(fresh, x), equal_nan=True):
        return
    plain = {name: value for name, value in vars(quantizer).items() if isinstance(value, int | float | Tensor)}
    lost = [
        name for name, value in plain.items() if not name.startswith("_") and repr(value) != repr(vars(fresh).get(name))
    ]
    raise FastbinError(
        f"{type(quantizer).__name__} computes with {', '.join(lost) or 'a value'}, which no file would hold. "
        "Keep it in a parameter or a persistent buffer, and change it in place."
    )


def check_values(name: str, weight: QuantizedWeight) -> None:
    expected = dequantized(weight.codes, weight.scale, weight.zero, weight.offset)
    tolerance = 8 * max(torch.finfo(weight.value.dtype).eps, 1e-5) * expected.abs().max()
    if (weight.value - expected).abs().max() > tolerance:
        raise FastbinError(f"The quantized weights of {name} are not scale * (codes - zero) + offset. {_WAY_OUT}")
