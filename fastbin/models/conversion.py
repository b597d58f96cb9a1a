"""Turning a float model into a quantized one, in place."""

from typing import Any, TypeVar

from torch import nn

from fastbin.errors import FastbinError
from fastbin.layers import quantize_layer
from fastbin.layers.output_scale import OutputScale
from fastbin.models.block_forms import apply_block_form
from fastbin.models.plan import Plan, make_plan
from fastbin.models.probe import probe
from fastbin.schemes import Scheme, get_scheme

Model = TypeVar("Model", bound=nn.Module)


def plan_of(model: nn.Module) -> Plan:
    """How the model was converted. One that never was has the plan of the float scheme."""
    return getattr(model, "fastbin_plan", None) or Plan(get_scheme("float"))


def _call_every_layer(model: nn.Module) -> None:
    # Unless told otherwise, timm's BEiT, EVA and SwinV2 attention read `qkv.weight` and never call the layer.
    for module in model.modules():
        if hasattr(module, "qkv_bias_separate"):
            module.qkv_bias_separate = True  # type: ignore[assignment]


def apply_plan(model: Model, plan: Plan) -> Model:
    if not plan.layers:
        return model
    _call_every_layer(model)
    layers = dict(model.named_modules())
    apply_block_form(model, plan.scheme)
    for name, wanted in plan.layers.items():
        layer = quantize_layer(layers[name], wanted.weight, wanted.activation)
        if wanted.output_scale is not None:
            layer.output_scale = layer.adopt(OutputScale(len(layer.weight), *wanted.output_scale))
    model.fastbin_plan = plan  # type: ignore[assignment]
    return model


def quantize(model: Model, scheme: str | Scheme, example: Any = None) -> Model:
    """Convert any module in place, keeping its parameters, and return it.

    Some schemes add parameters, so make the optimizer afterwards. `example` is an input, or a tuple of
    them; it is needed only if the model takes neither timm's input size for it nor a 224 px image.
    """
    scheme = get_scheme(scheme)
    if plan_of(model).layers:
        raise FastbinError(
            f"The model is already quantized as {plan_of(model).scheme.name}. fastbin.set_bits changes its bit widths."
        )
    if scheme.is_float and not scheme.overrides:
        return model
    _call_every_layer(model)
    return apply_plan(model, make_plan(model, scheme, probe(model, example)))
