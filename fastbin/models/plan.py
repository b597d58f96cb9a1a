"""Deciding what becomes of each layer. The decisions are plain data, which model files store."""

from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from fastbin.errors import FastbinError, unknown_choice
from fastbin.layers.modules import obstacle
from fastbin.models.block_forms import formed_layers, stem_layers
from fastbin.models.probe import WEIGHTED, LayerUse, Probe
from fastbin.quantizers import QuantizerSpec
from fastbin.quantizers.catalog import INPUT_QUANTIZERS, WEIGHT_QUANTIZERS, quantizer_class
from fastbin.schemes import Scheme, get_scheme

STEM_BITS = 8


@dataclass(frozen=True)
class LayerPlan:
    weight: QuantizerSpec | None
    activation: QuantizerSpec | None
    output_scale: list[int] | None = None
    """Height and width of XNOR++'s output scale."""


@dataclass(frozen=True)
class Plan:
    scheme: Scheme
    layers: dict[str, LayerPlan] = field(default_factory=dict)
    kept_float: dict[str, str] = field(default_factory=dict)
    """Why each other layer is not quantized."""
    input_shape: list[int] | None = None

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Plan":
        """The inverse of `dataclasses.asdict`."""
        layers = {
            name: LayerPlan(
                *(layer[role] and QuantizerSpec(**layer[role]) for role in ("weight", "activation")),
                layer["output_scale"],
            )
            for name, layer in fields["layers"].items()
        }
        return cls(Scheme.from_dict(fields["scheme"]), layers, fields["kept_float"], fields["input_shape"])


def _configured(model: nn.Module, key: str) -> set[nn.Module]:
    """The layers that timm's configuration names under this key."""
    names = (getattr(model, "pretrained_cfg", None) or {}).get(key) or ()
    modules = dict(model.named_modules())
    named = [modules[name] for name in ([names] if isinstance(names, str) else names) if name in modules]
    return {layer for module in named for layer in module.modules()}


def _edges(model: nn.Module, scheme: Scheme, order: list[nn.Module]) -> tuple[set[nn.Module], set[nn.Module]]:
    """The layers that read the image, and those that give the logits."""
    first = {*order[:1], *_configured(model, "first_conv"), *(stem_layers(model) if scheme.is_binary else ())}
    if not hasattr(model, "pretrained_cfg"):
        return first, set(order[-1:])
    heads = model.get_classifier() if hasattr(model, "get_classifier") else ()  # type: ignore[operator]
    last = {
        layer
        for head in (heads if isinstance(heads, tuple) else [heads])
        if isinstance(head, nn.Module)
        for layer in head.modules()
    }
    return first, last | _configured(model, "classifier")


def _override(name: str, scheme: Scheme) -> Scheme | None:
    matches = [other for pattern, other in scheme.overrides.items() if _matches(name, pattern)]
    return get_scheme(matches[-1]) if matches else None


def _matches(name: str, pattern: str) -> bool:
    """A pattern matches a layer, or a module that holds it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _not_usable(layer: nn.Module, use: LayerUse | None) -> str | None:
    if reason := obstacle(layer):
        return reason
    if use is not None and use.weight_read:
        return "its weight is used without calling it"
    return "it is not called" if use is not None and not use.outputs else None


def _fitted(scheme: Scheme, layer: nn.Module, use: LayerUse | None, formed: bool) -> LayerPlan:
    """The scheme's quantizers, with what a binary layer needs in a net that was not built for it."""
    weight, activation = scheme.weight, scheme.activation
    if activation is not None:
        is_fixed = not quantizer_class(activation, INPUT_QUANTIZERS).approximates
        if is_fixed and activation.bits == 1 and not (formed or (use is not None and use.centred_input)):
            activation = activation.with_options(standardize=True)
    if weight is not None:
        follows = quantizer_class(weight, WEIGHT_QUANTIZERS).follows_magnitude(weight)
        if not (follows or formed or (use is not None and use.normalized_output)):
            weight = weight.with_options(unit_gain=True)
    size = list(use.outputs[0][-2:]) if use is not None and isinstance(layer, nn.Conv2d) else [1, 1]
    return LayerPlan(weight, activation, size if scheme.output_scale and weight is not None else None)


def make_plan(model: nn.Module, scheme: Scheme, probe: Probe | None) -> Plan:
    """Without a probe, layers are taken to run in the order of their definition, on any kind of input."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, WEIGHTED)}
    for pattern, other in scheme.overrides.items():
        get_scheme(other)
        if not any(_matches(name, pattern) for name in layers):
            raise unknown_choice("layer", pattern, layers)
    order = probe.order if probe else list(layers.values())
    first, last = _edges(model, scheme, order)
    formed = formed_layers(model, scheme.block)
    plan = Plan(scheme, input_shape=probe.shape if probe else None)
    for name, layer in layers.items():
        use, chosen = probe.uses[layer] if probe else None, _override(name, scheme)
        reason = _not_usable(layer, use)
        if reason is None and chosen is not None:
            reason = "overridden" if chosen.is_float else None
        elif reason is None and scheme.is_float:
            reason = "float scheme"
        elif reason is None and (layer in first or layer in last):
            reason = "first layer" if layer in first else "classifier"
        elif reason is None and scheme.is_binary and ("downsample" in name or "shortcut" in name):
            reason = "downsampling"
        if reason is None:
            plan.layers[name] = _fitted(chosen or scheme, layer, use, layer in formed)
        else:
            plan.kept_float[name] = reason
    if scheme.placement == "outputs":
        _pin_stem(plan, layers, stem_layers(model), order)
    if not plan.layers:
        reasons = "; ".join(
            f"{name or 'the model'}: {reason}" for name, reason in list(plan.kept_float.items())[:5]
        )
        raise FastbinError(
            f"{type(model).__name__} has no layer to quantize ({reasons or 'it has no convolution or linear layer'}). "
            "Name layers in Scheme.overrides, or use fastbin.layers.quantize_layer."
        )
    return plan


def _pin_stem(plan: Plan, layers: dict[str, nn.Module], stem: set[nn.Module], order: list[nn.Module]) -> None:
    """Give a ResNet's stem 8-bit weights, and 8-bit inputs to the layers that read its output."""
    for name, layer in layers.items():
        if (
            layer is order[0]
            and layer in stem
            and plan.kept_float.get(name) == "first layer"
            and plan.scheme.weight
        ):
            del plan.kept_float[name]
            plan.layers[name] = LayerPlan(QuantizerSpec("minmax", STEM_BITS, pinned=True), None)
        reads_stem = _matches(name, "*layer1.0.conv1") or _matches(name, "*layer1.0.downsample")
        if stem and reads_stem and name in plan.layers and plan.layers[name].activation is not None:
            plan.layers[name] = replace(
                plan.layers[name], activation=QuantizerSpec("minmax", STEM_BITS, pinned=True)
            )
