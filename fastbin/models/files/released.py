"""Fitting what version 0.1.0 saved to the models of today."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from fastbin.fusion.blocks import current_key
from fastbin.layers import QuantConv1d, QuantConvTranspose2d, QuantLayer
from fastbin.layers.attention import ProjectedAttention, close_attention
from fastbin.models.conversion.bypass import remove_bypass
from fastbin.models.conversion.plan import Plan

_IN_EVERY_RESNET = "layer1.0.conv2"


def with_current_keys(state: dict[str, Tensor], plan: Plan) -> dict[str, Tensor]:
    """A file's tensors under today's keys, whether a ResNet is the model or a part of it."""
    for name in plan.layers | plan.kept_float if plan.scheme.block.head_norm else ():
        if name.endswith(_IN_EVERY_RESNET):
            net = name.removesuffix(_IN_EVERY_RESNET)
            state = {current_key(key, net): tensor for key, tensor in state.items()}
    return state


def _make_float(layer: Any) -> None:
    if isinstance(layer, QuantLayer):
        remove_bypass(layer)
        del layer.weight_quantizer, layer.input_quantizer, layer.output_scale
        own: Any = next(kind for kind in (nn.Conv1d, nn.ConvTranspose2d, nn.Linear) if isinstance(layer, kind))
        layer.__class__ = own


def keep_float_as_saved(model: nn.Module, keys: Collection[str]) -> None:
    """Make those layers float again that 0.1.0 could not quantize, if a state with these keys has them float.

    Call it before making the optimizer, since their quantizers' parameters go.
    """
    holders = {key.partition("_quantizer.")[0].rpartition(".")[0] for key in keys if "_quantizer." in key}
    module: Any
    for name, module in list(model.named_modules()):
        if isinstance(module, QuantConv1d | QuantConvTranspose2d) and f"{name}.weight" in keys and name not in holders:
            _make_float(module)
        elif isinstance(module, ProjectedAttention) and any(f"{name}.{key}" in keys for key in module.moved):
            for projection in module.children():
                _make_float(projection)
            close_attention(module)
