"""Rebuilding a model's blocks in the form that a scheme asks for."""

from types import NoneType
from typing import Any, cast

import torch
from timm.models import resnet as timm_resnet
from torch import nn
from torchvision.models import resnet as torchvision_resnet

from fastbin.fusion import blocks
from fastbin.fusion.unit import Source
from fastbin.fusion.walk import Stage
from fastbin.layers import RPReLU
from fastbin.layers.fusing import may_bypass
from fastbin.quantizers import input_quantizer
from fastbin.schemes import BlockForm, Scheme

_FUSED_BLOCK: dict[type, type[blocks.ResidualBlock]] = {
    timm_resnet.BasicBlock: blocks.BasicBlock,
    timm_resnet.Bottleneck: blocks.Bottleneck,
    torchvision_resnet.BasicBlock: blocks.TorchvisionBasicBlock,
    torchvision_resnet.Bottleneck: blocks.TorchvisionBottleneck,
}
_STEMS = [["conv1", "bn1", activation, *pool] for activation in ("act1", "relu") for pool in ([], ["maxpool"])]


class Formable(nn.Module):
    """A block of the papers' own nets. It is built for binary layers, and takes a scheme's form itself."""

    def take_form(self, form: BlockForm) -> None:
        raise NotImplementedError


def _is_stage(module: nn.Module) -> bool:
    return type(module) is nn.Sequential and len(module) > 0 and all(type(block) in _FUSED_BLOCK for block in module)


def _stages(trunk: nn.Module) -> list[Any]:
    return [stage for name, stage in trunk.named_children() if name.startswith("layer")]


def _is_trunk(module: nn.Module) -> bool:
    """Whether this is a ResNet's stem followed by stages that can all be rebuilt."""
    names = [name for name, _ in module.named_children()]
    if "layer1" not in names or names[: names.index("layer1")] not in _STEMS:
        return False
    return all(_is_stage(stage) or not list(stage.parameters()) for stage in _stages(module))


def formed_layers(model: nn.Module, form: BlockForm) -> set[nn.Module]:
    """The layers whose inputs this form will make fit for a sign."""
    if form.activation == "keep":
        return set()
    modules = list(model.modules())
    in_trunk = {stage for trunk in filter(_is_trunk, modules) for stage in _stages(trunk)}
    # Any other block may follow a ReLU that stays.
    fed_by_form = {
        block
        for stage in filter(_is_stage, modules)
        for block in list(stage.children())[0 if stage in in_trunk else 1 :]
    }
    return {
        layer
        for block in modules
        if type(block) in _FUSED_BLOCK or isinstance(block, Formable)
        for name, layer in block.named_children()
        if name != "conv1" or block in fed_by_form
    }


def stem_layers(model: nn.Module) -> set[nn.Module]:
    """Every layer of a ResNet's stem, which may be several convolutions deep and pool with one more."""
    trunks = filter(_is_trunk, model.modules())
    parts = [part for trunk in trunks for name, part in trunk.named_children() if name in ("conv1", "maxpool")]
    return {layer for part in parts for layer in part.modules()}


def _in_place_of(current: nn.Module, new: nn.Module) -> nn.Module:
    """The new module gets the mode and the very hooks of the old, so their handles still remove them."""
    if not may_bypass(current):
        vars(new).update({name: value for name, value in vars(current).items() if "hook" in name})
    return new.train(current.training)


def formed_activation(form: BlockForm, current: nn.Module, like: nn.Conv2d) -> nn.Module:
    """The activation that follows the layer `like` in this form."""
    if form.activation == "keep":
        return current
    if form.activation == "rprelu":
        return _in_place_of(current, RPReLU(like.out_channels).to(like.weight))
    return _in_place_of(current, nn.Hardtanh() if form.activation == "hardtanh" else nn.Identity())


def unit_gate(like: nn.Conv2d) -> nn.Parameter:
    """A gate of 1, with which a gated shortcut starts as a plain one."""
    return nn.Parameter(torch.ones(like.out_channels).to(like.weight))


def _keeps_shape(conv: nn.Conv2d) -> bool:
    return conv.in_channels == conv.out_channels and conv.stride == (1, 1)


def _skips(block: Any, convs: list[nn.Conv2d], shortcut: str) -> tuple[Source | None, ...]:
    if shortcut in ("none", "block"):
        return *(None for _ in convs[1:]), "block" if shortcut == "block" else None
    if len(convs) == 2 and _keeps_shape(convs[1]):
        return "block", "unit"
    resized = None if type(getattr(block, "aa", None)) in (NoneType, nn.Identity) else convs[-2]
    return *("unit" if _keeps_shape(conv) and conv is not resized else None for conv in convs[:-1]), "block"


def _form_activations(block: Any, form: BlockForm, convs: list[nn.Conv2d]) -> None:
    shared = block._modules.get("relu")  # torchvision's
    if shared is not None and form.activation != "rprelu":
        block.relu = formed_activation(form, shared, convs[0])
        return
    for number, conv in enumerate(convs, start=1):
        block.add_module(f"act{number}", formed_activation(form, getattr(block, f"act{number}", shared), conv))
    if shared is not None:  # each unit has parameters of its own
        del block.relu


def _rebuild_block(block: Any, scheme: Scheme) -> None:
    form, fused = scheme.block, _FUSED_BLOCK[type(block)]
    numbers = range(1, fused.depth + 1)
    block.__class__ = fused
    convs = [getattr(block, f"conv{number}") for number in numbers]
    block.skips = _skips(block, convs, form.shortcut)
    block.quantizes_shortcut = scheme.placement == "outputs"
    block.shortcut_pool = block.output_quantizer = None
    for number, conv, skip in zip(numbers, convs, block.skips, strict=True):
        if skip is not None and form.shortcut == "gated":
            setattr(block, f"gate{number}", unit_gate(conv))
    _form_activations(block, form, convs)
    if form.shortcut == "none":
        block.downsample = None
    projection = block.downsample[0] if isinstance(block.downsample, nn.Sequential) else None
    if form.pooled_downsample and isinstance(projection, nn.Conv2d) and projection.stride != (1, 1):
        block.shortcut_pool = nn.AvgPool2d(projection.stride, ceil_mode=True, count_include_pad=False)  # type: ignore[arg-type]
        projection.stride = (1, 1)


def _rebuild_trunk(trunk: Any, form: BlockForm) -> None:
    if form.activation != "keep":
        activation = nn.Hardtanh if form.activation == "hardtanh" else nn.Identity
        name = "act1" if hasattr(trunk, "act1") else "relu"
        setattr(trunk, name, _in_place_of(getattr(trunk, name), activation()))
        pool = getattr(trunk, "maxpool", None)
        if isinstance(pool, nn.Sequential) and isinstance(pool[0], nn.Conv2d):
            pool[-1] = _in_place_of(pool[-1], activation())
    if type(trunk) is timm_resnet.ResNet:
        trunk.__class__ = blocks.ResNet
        if form.head_norm:
            cast(blocks.ResNet, trunk).add_head_norm()


def apply_block_form(model: nn.Module, scheme: Scheme) -> None:
    """Rebuild every block that has a fused form, in place. Other modules are left as they are."""
    modules = list(model.modules())
    for trunk in filter(_is_trunk, modules):
        _rebuild_trunk(trunk, scheme.block)
    for stage in filter(_is_stage, modules):
        stage.__class__ = Stage
    residual: list[Any] = [module for module in modules if type(module) in _FUSED_BLOCK]
    for block in residual:
        _rebuild_block(block, scheme)
    for module in modules:
        if isinstance(module, Formable):
            module.take_form(scheme.block)
    if residual and scheme.placement == "outputs" and scheme.activation is not None:
        last = residual[-1]
        conv = getattr(last, f"conv{last.depth}")
        quantizer = input_quantizer(scheme.activation, conv.out_channels)
        dtype = torch.promote_types(conv.weight.dtype, torch.float32)
        last.output_quantizer = quantizer.to(conv.weight.device, dtype).train(last.training)
