"""Which modules a fused pass may stand in for. Any other, and any with a hook, is simply called."""

import math

from timm.layers import BatchNormAct2d
from torch import Tensor, nn

from fastbin.fusion.unit import Flow, Step
from fastbin.layers.activation import RPReLU
from fastbin.layers.fusing import is_fusing, may_bypass
from fastbin.layers.modules import QuantConv2d
from fastbin.ops.backend import uses_kernels
from fastbin.ops.epilogue import Epilogue
from fastbin.ops.norm import Activation
from fastbin.quantizers import InputQuantizer

_CURVES: dict[type, str] = {nn.SiLU: "silu", nn.Hardswish: "hardswish"}


class EngineLayer(nn.Module):
    """An inference engine's layer, which can run a unit's epilogue in the pass of its convolution."""

    @property
    def takes_epilogue(self) -> bool:
        raise NotImplementedError

    def run_unit(self, flow: Flow, epilogue: Epilogue | None, with_values: bool = True) -> Flow:
        """Convolve `flow` and apply the epilogue. Unless `with_values`, the result may be codes alone."""
        raise NotImplementedError


class FoldedNorm(nn.BatchNorm2d):
    """An inference engine's BatchNorm, whose part of the epilogue is worked out once."""

    statistics: Tensor
    shifted_bias: Tensor | None
    """The bias plus the shift of the RPReLU that follows."""


class ActivatingNorm(BatchNormAct2d):
    """timm's BatchNorm with its activation built in, as a part of a unit."""

    @property
    def suits_kernels(self) -> bool:
        return _is_plain(self) and is_idle(self.drop) and repays_fusing(self.weight)


def is_idle(module: object) -> bool:
    """True for None, and for an `nn.Identity` without hooks."""
    return module is None or (type(module) is nn.Identity and may_bypass(module))


def present(block: nn.Module, *names: str) -> list[Step]:
    """The block's children of these names, without those that are missing or do nothing."""
    return [child for name in names if (child := block._modules.get(name)) is not None and not is_idle(child)]


def repays_fusing(tensor: Tensor) -> bool:
    """Whether kernels run on this tensor. Without them, only a ResNet gains from fusing, in memory."""
    return is_fusing() and bool(uses_kernels(tensor))


def is_fusable_conv(conv: nn.Module | None) -> bool:
    if not isinstance(conv, QuantConv2d) or conv.padding_mode != "zeros":
        return False
    has_usual_forward = type(conv).forward is QuantConv2d.forward or isinstance(conv, EngineLayer)
    return has_usual_forward and may_bypass(conv)


def _is_plain(norm: nn.BatchNorm2d) -> bool:
    return norm.affine and norm.running_mean is not None and norm.momentum is not None


def is_fusable_norm(norm: nn.Module) -> bool:
    if type(norm) is nn.BatchNorm2d:
        return _is_plain(norm) and may_bypass(norm)
    if isinstance(norm, ActivatingNorm):
        return norm.suits_kernels and may_bypass(norm)
    return isinstance(norm, FoldedNorm) and may_bypass(norm)


def own_activation(norm: nn.Module) -> nn.Module | None:
    """The activation that timm builds into some norms."""
    return norm.act if isinstance(norm, ActivatingNorm) and not is_idle(norm.act) else None


def fusable_activation(module: nn.Module | None) -> Activation | None:
    """The activation as the kernels take it, or None if the module must be called."""
    if module is None or is_idle(module):
        return Activation()
    if not may_bypass(module):
        return None
    if type(module) in _CURVES:
        return Activation(curve=_CURVES[type(module)])
    if type(module) is nn.ReLU:
        return Activation(0.0, math.inf)
    if type(module) is nn.Hardtanh or type(module) is nn.ReLU6:
        return Activation(float(module.min_val), float(module.max_val))
    return Activation(slope=module.slope, offset=module.offset) if type(module) is RPReLU else None


def quantizer_to_feed(consumer: nn.Module | None) -> InputQuantizer | None:
    """The layer's input quantizer, if the unit before it may make its codes."""
    if not (isinstance(consumer, QuantConv2d) and is_fusable_conv(consumer)):
        return None
    quantizer = consumer.input_quantizer
    if quantizer is None or quantizer.needs_input or not consumer.multiplies_integers:
        return None
    return quantizer
