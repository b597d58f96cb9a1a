"""The blocks of MobileNet and EfficientNet, and timm's ConvNormAct, as chains of fused units."""

from typing import Any, ClassVar

from timm.layers import BatchNormAct2d, ConvNormAct
from timm.models import _efficientnet_blocks as efficientnet
from torch import Tensor, nn

from fastbin.fusion.epilogue import NormAct
from fastbin.fusion.parts import present
from fastbin.fusion.unit import Shortcut, Unit
from fastbin.fusion.walk import Block, Stage
from fastbin.layers.fusing import is_fusing


class _UnitChain(Block):
    layout: ClassVar[tuple[str, ...]]
    """For each unit, the names of its convolution, its norm and whatever follows that."""

    def units(self) -> list[Unit]:
        parts: dict[str, Any] = self._modules
        units = [
            Unit(parts[conv], parts[norm], after=present(self, *after))
            for conv, norm, *after in map(str.split, self.layout)
            if parts.get(conv) is not None
        ]
        if getattr(self, "has_skip", False):
            last = units.pop()
            before_sum = [*last.after, *present(self, "drop_path")]
            units.append(Unit(last.conv, last.norm, shortcut=Shortcut("block"), before_sum=before_sum))
        return units

    def _run_units(self, x: Tensor) -> Tensor:
        return super()._run_units(x) if is_fusing() else super(Block, self).forward(x)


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
    return isinstance(module, Block) or (type(module) is Stage and all(map(_is_chain, module)))


def fuse_mobile_blocks(model: nn.Module) -> None:
    """Give these blocks and every BatchNormAct2d their fused forms, which keep the state and the results.

    Any `nn.Sequential` of blocks becomes a `Stage`.
    """
    for module in reversed(list(model.modules())):  # a stage after its blocks
        if type(module) in _FUSED:
            module.__class__ = _FUSED[type(module)]
        parts = list(module.children())
        if type(module) is nn.Sequential and parts and all(_is_chain(part) for part in parts):
            module.__class__ = Stage
