"""Deciding what becomes of each layer. The decisions are plain data, which model files store."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from fastbin.errors import FastbinError, unknown_choice
from fastbin.layers import QuantLayer
from fastbin.layers.modules import obstacle
from fastbin.models.conversion.block_forms import formed_layers, stem_layers
from fastbin.models.conversion.probe import WEIGHTED, LayerUse, Origin, Probe
from fastbin.models.conversion.registered_blocks import checked_blocks, layers_fed_by_form
from fastbin.models.examples import described
from fastbin.quantizers import QuantizerSpec
from fastbin.quantizers.catalog import INPUT_QUANTIZERS, WEIGHT_QUANTIZERS, check_specs
from fastbin.schemes import Scheme, get_scheme
from fastbin.schemes.scheme import with_specs

_STEM_SPEC = QuantizerSpec("minmax", 8, pinned=True)
_FIRST = "first layer"


@dataclass(frozen=True)
class LayerPlan:
    weight: QuantizerSpec | None
    activation: QuantizerSpec | None
    output_scale: list[int] | None = None
    """Height and width of XNOR++'s output scale."""
    bypass: bool = False

    @classmethod
    def of(cls, layer: QuantLayer) -> "LayerPlan":
        """The plan that would give this layer again."""
        weight, inputs = (None if q is None else q.spec for q in (layer.weight_quantizer, layer.input_quantizer))
        scale = layer.output_scale
        size = None if scale is None else [len(scale.rows), len(scale.columns)]
        return cls(weight, inputs, size, hasattr(layer, "bypass"))


@dataclass(frozen=True)
class Plan:
    scheme: Scheme
    layers: dict[str, LayerPlan] = field(default_factory=dict)
    kept_float: dict[str, str] = field(default_factory=dict)
    """Why each other layer is not quantized."""
    input_shape: list[int] | None = None
    """Of one sample of the example, if that was one tensor of floats."""
    inputs: dict[str, Any] | None = None
    """Any other example, as `described` gives it."""
    ends: dict[str, list[str]] = field(default_factory=dict)
    """The layers that "first" and "last" mean in overrides."""
    blocks: list[str] = field(default_factory=list)
    """The modules that run as `register_block` describes them."""

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Plan":
        """The inverse of `dataclasses.asdict`."""
        layers = {name: LayerPlan(**with_specs(layer)) for name, layer in fields["layers"].items()}
        parsed: dict[str, Any] = {"scheme": Scheme.from_dict(fields["scheme"]), "layers": layers}
        return cls(**fields | parsed)

    @property
    def input_count(self) -> int:
        """How many of the example's arguments held tensors."""
        if self.inputs is None:
            return 1
        arguments = [*self.inputs["args"]["tuple"], *self.inputs["kwargs"]["dict"].values()]
        return max(1, sum(isinstance(argument, dict) for argument in arguments))

    def selects(self, pattern: str, name: str) -> bool:
        """Whether an override's pattern means this layer."""
        return name in self.ends[pattern] if pattern in self.ends else _matches(name, pattern)

    def override_of(self, name: str) -> Scheme | None:
        """The scheme that an override gives this layer. The last match wins."""
        matches = [other for pattern, other in self.scheme.overrides.items() if self.selects(pattern, name)]
        return get_scheme(matches[-1]) if matches else None


def configured_layers(model: nn.Module, key: str) -> set[nn.Module]:
    """The layers that timm's configuration names under this key."""
    names = (getattr(model, "pretrained_cfg", None) or {}).get(key) or ()
    modules = dict(model.named_modules())
    named = [modules[name] for name in ([names] if isinstance(names, str) else names) if name in modules]
    return {layer for module in named for layer in module.modules()}


def _first_layers(model: nn.Module, scheme: Scheme, order: list[nn.Module]) -> set[nn.Module]:
    stem = stem_layers(model) if scheme.is_binary else ()
    return {*order[:1], *configured_layers(model, "first_conv"), *stem}


def named_heads(model: Any) -> set[nn.Module]:
    """The modules that timm calls the model's classifier."""
    heads: Any = ()
    with suppress(AttributeError):  # its owner may have replaced the head by one of another build
        heads = model.get_classifier()
    heads = [head for head in (heads if isinstance(heads, tuple) else [heads]) if isinstance(head, nn.Module)]
    return {layer for head in heads for layer in head.modules()} | configured_layers(model, "classifier")


def _last_layers(model: nn.Module, order: list[nn.Module], probe: Probe | None) -> set[nn.Module]:
    """The layers that give the model's outputs. A timm model whose head was taken off has none."""
    seen = {layer for layer, use in probe.uses.items() if use.is_output} if probe else set()
    if not hasattr(model, "pretrained_cfg"):
        return {*order[-1:], *seen}
    heads = named_heads(model)
    is_backbone = not getattr(model, "num_classes", 0) or (heads and heads.isdisjoint(order))
    return heads if is_backbone else heads | seen


def _matches(name: str, pattern: str) -> bool:
    """A pattern matches a layer, or a module that holds it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def why_not_run(use: LayerUse | None) -> str | None:
    """Why quantizing the layer would not change what the model computes, or would change only part of it."""
    if use is not None and use.weight_read:
        return "its weight is used without calling it"
    return "it is not called" if use is not None and not use.outputs else None


def _has_one_input(layer: nn.Module, scheme: Scheme) -> bool:
    """Such a layer's scales would outweigh its weights, or its signs tell next to nothing."""
    if isinstance(layer, nn.ConvTranspose2d):
        return layer.in_channels == layer.groups
    if isinstance(layer, nn.Conv1d):
        return layer.in_channels == layer.out_channels == 1
    return scheme.is_binary and getattr(layer, "in_features", None) == 1


def _exemption(
    name: str, layer: nn.Module, scheme: Scheme, use: LayerUse | None, is_first: bool, is_last: bool
) -> str | None:
    """Why a layer that could be quantized stays float, unless an override names it."""
    origin = Origin.FEATURES if use is None else use.origin
    reasons = {
        "float scheme": scheme.is_float,
        "its input is constant": origin == Origin.CONSTANTS,
        _FIRST: is_first,
        "classifier": is_last,
        "downsampling": scheme.is_binary and ("downsample" in name or "shortcut" in name),
        "it has one input": _has_one_input(layer, scheme),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _fitted(scheme: Scheme, layer: nn.Module, use: LayerUse | None, formed: bool) -> LayerPlan:
    """The scheme's quantizers, with what a binary layer needs in a net that was not built for it."""
    weight, activation, is_conv = scheme.weight, scheme.activation, not isinstance(layer, nn.Linear)
    use = use or LayerUse([torch.Size([1, 1])], centred_input=False, clipped_input=False)
    size = list(use.outputs[0][-2:]) if isinstance(layer, nn.Conv2d) else [1, 1]
    output_scale = size if scheme.output_scale and weight is not None else None
    if formed:
        return LayerPlan(weight, activation, output_scale)
    bypass = scheme.is_binary and scheme.block.bypass and is_conv and not use.clipped_input
    has_fixed_threshold = scheme.is_binary and activation and not INPUT_QUANTIZERS[activation.kind].approximates
    if activation and has_fixed_threshold and not use.centred_input:
        activation = activation.with_options(standardize=True)
    is_rescaled = bypass or use.normalized_output
    if weight and not is_rescaled and not WEIGHT_QUANTIZERS[weight.kind].follows_magnitude(weight):
        weight = weight.with_options(unit_gain=True)
    return LayerPlan(weight, activation, output_scale, bypass)


def make_plan(model: nn.Module, scheme: Scheme, probe: Probe | None) -> Plan:
    """Without a probe, layers are taken to run in the order of their definition, on any kind of input."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, WEIGHTED)}
    for each in (scheme, *map(get_scheme, scheme.overrides.values())):
        check_specs(each.weight, each.activation)
    order: list[nn.Module] = probe.order if probe else list(layers.values())
    first = _first_layers(model, scheme, order)
    first |= {layer for layer, use in probe.uses.items() if use.origin == Origin.IMAGE} if probe else set()
    last = _last_layers(model, order, probe)
    ends = {
        keyword: [name for name, layer in layers.items() if layer in group]
        for keyword, group in (("first", first), ("last", last))
        if not any(_matches(name, keyword) for name in layers)  # a module of that name comes first
    }
    shape = probe.shape if probe else None
    inputs = described(probe.arguments) if probe and shape is None else None
    plan = Plan(scheme, input_shape=shape, inputs=inputs, ends=ends, blocks=checked_blocks(model, probe))
    for pattern in scheme.overrides:
        if not any(plan.selects(pattern, name) for name in layers):
            raise unknown_choice("layer", pattern, [*layers, *(keyword for keyword in ends if ends[keyword])])
    formed = formed_layers(model, scheme.block) | layers_fed_by_form(model, scheme.block)
    for name, layer in layers.items():
        use, chosen = probe.uses[layer] if probe else None, plan.override_of(name)
        if chosen is None:
            exemption = _exemption(name, layer, scheme, use, layer in first, layer in last)
        else:
            exemption = "overridden" if chosen.is_float else None
        unfit = "already quantized" if isinstance(layer, QuantLayer) else obstacle(layer)
        if reason := unfit or why_not_run(use) or exemption:
            plan.kept_float[name] = reason
        else:
            plan.layers[name] = _fitted(chosen or scheme, layer, use, layer in formed)
    if scheme.placement == "outputs" and (stem := stem_layers(model)):
        _pin_stem(plan, [name for name, layer in layers.items() if layer in stem])
    if not plan.layers:
        reasons = [f"{name or 'the model'}: {reason}" for name, reason in plan.kept_float.items()]
        raise FastbinError(
            f"{type(model).__name__} has no layer to quantize "
            f"({'; '.join(reasons[:5]) or 'it has no convolution or linear layer'}). "
            "Name layers in Scheme.overrides, or use fastbin.layers.quantize_layer."
        )
    return plan


def _pin_stem(plan: Plan, stem: list[str]) -> None:
    """Give a ResNet's first layer 8-bit weights, and the layers that read its stem 8-bit inputs."""
    for name in stem:
        if plan.kept_float.get(name) == _FIRST and plan.scheme.weight is not None:
            del plan.kept_float[name]
            plan.layers[name] = LayerPlan(_STEM_SPEC, None)
    for name, layer in plan.layers.items():
        reads_stem = _matches(name, "*layer1.0.conv1") or _matches(name, "*layer1.0.downsample")
        if reads_stem and layer.activation is not None:
            plan.layers[name] = replace(layer, activation=_STEM_SPEC)
