"""The blocks of MobileNet and EfficientNet, and timm's ConvNormAct, as chains of fused units."""

from typing import Any, ClassVar, NamedTuple

from timm.layers import BatchNormAct2d, ConvNormAct
from timm.models import _efficientnet_blocks as efficientnet
from torch import nn

from fastbin.fusion.blocks import Chained, Stage
from fastbin.fusion.unit import Flow, NormAct, convolve, finish, is_idle, repays_fusing


class _Unit(NamedTuple):
    conv: nn.Module
    norm: nn.Module
    after: list[nn.Module]


class _UnitChain(Chained):
    layout: ClassVar[tuple[str, ...]]
    """For each unit, the names of its convolution, its norm and whatever follows that."""

    def _units(self) -> list[_Unit]:
        found: list[list[Any]] = [[getattr(self, name, None) for name in names.split()] for names in self.layout]
        return [
            _Unit(conv, norm, [module for module in after if not is_idle(module)])
            for conv, norm, *after in found
            if conv is not None
        ]

    @property
    def first_layer(self) -> nn.Module | None:
        return self._units()[0].conv

    def run(self, flow: Flow, consumer: nn.Module | None) -> Flow:
        if flow.encoded is None and not repays_fusing(flow.value):
            return Flow(super(Chained, self).forward(flow.value))
        units, shortcut = self._units(), None
        has_skip, drop_path = getattr(self, "has_skip", False), self._modules.get("drop_path")
        for index, (conv, norm, after) in enumerate(units):
            convolved = convolve(flow, conv, norm, for_shortcut=has_skip and index == 0)
            shortcut = convolved.input if has_skip and index == 0 else shortcut
            is_last = index == len(units) - 1
            if is_last and has_skip:
                between = after if drop_path is None or is_idle(drop_path) else [*after, drop_path]
                return finish(convolved, norm, between=between, shortcut=shortcut, consumer=consumer)
            following = consumer if is_last else units[index + 1].conv
            flow = finish(convolved, norm, consumer=None if after else following)
            for module in after:
                flow = Flow(module(flow.value))
        return flow


class PlainConv(_UnitChain, ConvNormAct):
    layout = ("conv bn aa",)


class ConvBnAct(_UnitChain, efficientnet.ConvBnAct):
    layout = ("conv bn1 aa",)


class DepthwiseSeparableConv(_UnitChain, efficientnet.DepthwiseSeparableConv):
    layout = ("conv_s2d bn_s2d", "conv_dw bn1 aa se", "conv_pw bn2")


class InvertedResidual(_UnitChain, efficientnet.InvertedResidual):
    layout = ("conv_s2d bn_s2d", "conv_pw bn1", "conv_dw bn2 aa se", "conv_pwl bn3")


class EdgeResidual(_UnitChain, efficientnet.EdgeResidual):
    layout = ("conv_exp bn1 aa se", "conv_pwl bn2")


_FUSED: dict[type, type] = {BatchNormAct2d: NormAct} | {
    fused.__bases__[1]: fused for fused in _UnitChain.__subclasses__()
}


def _is_chain(module: nn.Module) -> bool:
    return isinstance(module, _UnitChain) or (type(module) is Stage and all(map(_is_chain, module)))


def fuse_mobile_blocks(model: nn.Module) -> None:
    """Give these blocks and every BatchNormAct2d their fused forms, which keep the state and the results."""
    for module in reversed(list(model.modules())):  # a stage after its blocks
        if type(module) in _FUSED:
            module.__class__ = _FUSED[type(module)]
        parts = list(module.children())
        if type(module) is nn.Sequential and parts and all(_is_chain(part) for part in parts):
            module.__class__ = Stage
