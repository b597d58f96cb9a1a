"""Turning a float model into a quantized one, in place."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn

from fastbin.errors import FastbinError
from fastbin.fusion.mobile_blocks import fuse_mobile_blocks
from fastbin.layers import quantize_layer, quantized_layers
from fastbin.layers.attention import closed_attentions, open_attention, opened_attentions
from fastbin.layers.output_scale import OutputScale
from fastbin.models.conversion.block_forms import apply_block_form
from fastbin.models.conversion.bypass import add_bypass
from fastbin.models.conversion.plan import LayerPlan, Plan, make_plan
from fastbin.models.conversion.probe import probe, probe_any_size
from fastbin.models.conversion.registered_blocks import form_registered_block
from fastbin.quantizers import track_passes
from fastbin.schemes import Scheme, get_scheme

Model = TypeVar("Model", bound=nn.Module)
Overrides = Mapping[str, str | Scheme] | Iterable[str] | None
_FLOAT = get_scheme("float")


def plan_of(model: nn.Module) -> Plan:
    """How the model was converted. One that never was has the plan of the float scheme."""
    return getattr(model, "fastbin_plan", None) or Plan(_FLOAT)


def current_plan(model: nn.Module) -> Plan:
    """`plan_of`, with the layers that were quantized or replaced by hand as they are now."""
    plan = plan_of(model)
    if not plan.layers and any(plan_of(part).layers for part in model.modules()):
        return plan  # its parts were converted one by one, and only its own code can do that again
    return replace(plan, layers={name: LayerPlan.of(layer) for name, layer in quantized_layers(model).items()})


def kind_of(model: nn.Module) -> str:
    """One of "trainable", "packed" and "onnx"."""
    return getattr(model, "fastbin_kind", "trainable")


def check_trainable(model: nn.Module) -> None:
    if any(kind_of(part) == "packed" for part in model.modules()):
        raise FastbinError("A packed model is for inference. Use the run's model.safetensors here.")


def _call_every_layer(model: nn.Module) -> None:
    """Turn off the short cuts that read a layer's weight in place of calling it."""
    module: Any
    for module in model.modules():
        if hasattr(module, "qkv_bias_separate"):  # timm's BEiT, EVA and SwinV2 attention
            module.qkv_bias_separate = True
        elif isinstance(module, nn.TransformerEncoderLayer):  # its fused path in evaluation
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


def _refuse_merging() -> None:
    raise FastbinError(
        "Merging these branches would drop their quantizers. Call reparameterize_model on the float model, "
        "and then fastbin.quantize."
    )


def _refuse_to_merge_branches(model: nn.Module) -> None:
    """timm's `reparameterize_model` calls these methods, which build new float layers from the latent weights."""
    for module in model.modules():
        for name in ("fuse", "reparameterize", "switch_to_deploy"):
            method = getattr(type(module), name, None)
            takes_nothing = inspect.isfunction(method) and len(inspect.signature(method).parameters) == 1
            if takes_nothing and quantized_layers(module):
                setattr(module, name, _refuse_merging)


def apply_plan(model: Model, plan: Plan) -> Model:
    if not plan.layers:
        return model
    holders = {name.rpartition(".")[0] for name in plan.layers}
    for name, attention in closed_attentions(model).items():
        if name in holders:
            open_attention(attention)
    layers = dict(model.named_modules())
    if plan.scheme != _FLOAT:  # or else its layers were quantized by hand
        _call_every_layer(model)
        for name in plan.blocks:
            form_registered_block(layers[name], plan.scheme.block)
        apply_block_form(model, plan.scheme)
        fuse_mobile_blocks(model)
    for name, wanted in plan.layers.items():
        layer = quantize_layer(layers[name], wanted.weight, wanted.activation)
        layer.is_overridden = any(plan.selects(pattern, name) for pattern in plan.scheme.overrides)
        if wanted.output_scale is not None:
            layer.output_scale = layer.adopt(OutputScale(len(layer.latent_weight()), *wanted.output_scale))
        if wanted.bypass:
            add_bypass(layer)
    _refuse_to_merge_branches(model)
    track_passes(model)
    model.fastbin_plan = plan  # type: ignore[assignment]
    return model


def with_overrides(scheme: str | Scheme, overrides: Overrides = None) -> Scheme:
    """The scheme with more overrides, which win over its own. A list holds them as "PATTERN=SCHEME"."""
    scheme = get_scheme(scheme)
    if not isinstance(overrides, Mapping):
        texts = [overrides] if isinstance(overrides, str) else list(overrides or ())
        if bad := [text for text in texts if not all(text.rpartition("="))]:
            raise FastbinError(f"An override is PATTERN=SCHEME, as in 'layer1.*=w8a8' or 'last=w8a8', not {bad[0]!r}.")
        overrides = {pattern: get_scheme(name).name for pattern, _, name in (text.rpartition("=") for text in texts)}
    kept = {pattern: other for pattern, other in scheme.overrides.items() if pattern not in overrides}
    return replace(scheme, overrides={**kept, **overrides}) if overrides else scheme


def quantize(model: Model, scheme: str | Scheme, example: Any = None, *, overrides: Overrides = None) -> Model:
    """Convert any module in place, keeping its parameters, and return it.

    Some schemes add parameters, so make the optimizer afterwards.

    Args:
        scheme: A name such as "w4a4" or "irnet", or a `Scheme`.
        example: An input: a tensor, or a tuple, list or dict of them. It is needed only if the model takes
            neither timm's input size for it nor a 224 px image.
        overrides: Other schemes for some layers, by a pattern of their names, or by "first" and "last" for
            the input and output layers, which otherwise stay float.
    """
    scheme = with_overrides(scheme, overrides)
    check_trainable(model)
    for name, part in model.named_modules():
        if plan_of(part).layers:
            raise FastbinError(
                f"{f'Part {name} of the' if name else 'The'} model is already quantized as "
                f"{plan_of(part).scheme.name}. fastbin.set_bits changes its bit widths."
            )
    if scheme.is_float and not scheme.overrides:
        return model
    _call_every_layer(model)
    with opened_attentions(model):
        plan = make_plan(model, scheme, probe_any_size(model) if example is None else probe(model, example))
    return apply_plan(model, plan)
