"""Quantizers by the names that a `QuantizerSpec` uses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from inspect import Parameter, signature
from typing import Any, TypeVar, overload

import torch
from torch import Tensor, nn

from fastbin.errors import FastbinError, unknown_choice
from fastbin.quantizers.base import Quantizer
from fastbin.quantizers.contract import check_input_quantizer, check_restored, check_weight_quantizer
from fastbin.quantizers.inputs import InputQuantizer
from fastbin.quantizers.learned import LsqInput, LsqWeight, PactInput
from fastbin.quantizers.minmax import MinMaxInput, MinMaxWeight
from fastbin.quantizers.registry import INPUT_QUANTIZERS, WEIGHT_QUANTIZERS, Registry
from fastbin.quantizers.rotated import RotatedWeight
from fastbin.quantizers.sign import LayerSignWeight, ShiftedSignInput, SignInput, SignWeight, XnorWeight
from fastbin.quantizers.spec import QuantizerSpec
from fastbin.quantizers.unit_interval import DorefaInput, DorefaWeight, StepInput
from fastbin.quantizers.weights import WeightQuantizer, gain_of

Kind = TypeVar("Kind", bound=type[Quantizer])

INPUT_QUANTIZERS.update(
    sign=SignInput,
    shifted_sign=ShiftedSignInput,
    step=StepInput,
    minmax=MinMaxInput,
    lsq=LsqInput,
    pact=PactInput,
    dorefa=DorefaInput,
)
WEIGHT_QUANTIZERS.update(
    sign=SignWeight,
    xnor=XnorWeight,
    layer_sign=LayerSignWeight,
    rotated=RotatedWeight,
    minmax=MinMaxWeight,
    lsq=LsqWeight,
    dorefa=DorefaWeight,
)
_OWN_CLASSES = {*INPUT_QUANTIZERS.values(), *WEIGHT_QUANTIZERS.values()}


@overload
def register_quantizer(name: str) -> Callable[[Kind], Kind]: ...
@overload
def register_quantizer(name: str, quantizer: Kind) -> Kind: ...
def register_quantizer(name: str, quantizer: Any = None) -> Any:
    """Let `QuantizerSpec(name, bits, options)` build this class, and return it. It also works as a decorator.

    Args:
        quantizer: A subclass of `InputQuantizer`, built as `quantizer(spec, channels, **options)`, or of
            `WeightQuantizer`, built as `quantizer(spec, weight, **options)`. One of each may share a name.
    """
    if quantizer is None and isinstance(name, str):
        return lambda decorated: register_quantizer(name, decorated)
    if not (isinstance(quantizer, type) and issubclass(quantizer, InputQuantizer | WeightQuantizer)):
        raise FastbinError(
            f"register_quantizer takes a name and a subclass of InputQuantizer or WeightQuantizer, not {quantizer!r}."
        )
    quantizer.registry.add(name, quantizer)
    return quantizer


def _options(kind: type) -> list[Parameter]:
    return list(signature(kind).parameters.values())[2:]


def takes_option(kind: type, option: str) -> bool:
    return any(each.name == option or each.kind is Parameter.VAR_KEYWORD for each in _options(kind))


def _built(spec: QuantizerSpec, registry: Registry[Any], first: Any, added_option: str) -> Any:
    """Conversion may give any spec `added_option`. The caller applies it, so that a class need not take it."""
    kind = registry.find(spec.kind)
    if spec.bits != 1 and kind.only_binary:
        raise FastbinError(f"A {spec.kind} quantizer has 1 bit, not {spec.bits}.")
    options = {name: value for name, value in spec.options.items() if name != added_option}
    for option in options:
        if not takes_option(kind, option):
            raise unknown_choice(f"{spec.kind} option", option, [each.name for each in _options(kind)] or ["none"])
    return kind(spec, first, **options)


def input_quantizer(spec: QuantizerSpec, channels: int) -> InputQuantizer:
    """The quantizer of this spec, for inputs of this many channels."""
    quantizer = _built(spec, INPUT_QUANTIZERS, channels, "standardize")
    if spec.options.get("standardize"):
        quantizer.standardize = True
    return quantizer


def weight_quantizer(spec: QuantizerSpec, weight: Tensor) -> WeightQuantizer:
    """The quantizer of this spec, for these weights of shape [outputs, inputs, height, width]."""
    quantizer = _built(spec, WEIGHT_QUANTIZERS, weight, "unit_gain")
    if spec.options.get("unit_gain"):
        quantizer.gain = gain_of(weight)
    return quantizer


def is_from_outside(module: nn.Module) -> bool:
    """Whether this is a quantizer that a user has registered."""
    if not isinstance(module, Quantizer) or type(module).__module__.startswith("fastbin."):
        return False
    return module.registry is not None and module.registry.get(module.spec.kind) is type(module)


@contextmanager
def _trying_out() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        yield


def check_specs(weight: QuantizerSpec | None, activation: QuantizerSpec | None) -> None:
    """Raise now whatever building these quantizers would raise, and try out those that are not fastbin's own."""
    with _trying_out():
        sample = 2 * torch.randn(8, 16, 3, 3)
        if weight is not None and type(of_weights := weight_quantizer(weight, sample)) not in _OWN_CLASSES:
            check_weight_quantizer(of_weights, sample)
            with torch.no_grad():
                of_weights.start_epoch(sample, 1, 2)
            check_restorable(of_weights, sample.shape)
        if activation is not None and type(of_inputs := input_quantizer(activation, 16)) not in _OWN_CLASSES:
            check_input_quantizer(of_inputs, sample)
            with torch.no_grad():
                of_inputs.start_epoch(1, 2)
            check_restorable(of_inputs, sample.shape)


def check_restorable(quantizer: Quantizer, shape: Sequence[int]) -> None:
    """Refuse a user's quantizer that its spec and its state would not give again. `shape` is that of its input."""
    if not is_from_outside(quantizer) or quantizer.is_hooked or not quantizer.enabled:
        return
    with _trying_out():
        x = torch.randn(*shape)
        is_input = isinstance(quantizer, InputQuantizer)
        torch.default_generator.manual_seed(1)
        fresh = input_quantizer(quantizer.spec, shape[1]) if is_input else weight_quantizer(quantizer.spec, x / 8)
        cached = [value for part in quantizer.modules() for value in vars(part).values() if isinstance(value, Tensor)]
        twin = deepcopy(quantizer, {id(tensor): tensor.detach().cpu().clone() for tensor in cached})
        if is_input:
            vars(twin)["fit"] = None  # its layer's state holds that
        check_restored(twin.to("cpu", torch.float32), fresh, x)
