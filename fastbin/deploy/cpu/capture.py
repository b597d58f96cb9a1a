"""From a packed model to a graph. Blocks are read from their units, and other modules run on a `Symbol`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import Tensor, nn

from fastbin.deploy.cpu.graph import NotCovered
from fastbin.deploy.cpu.symbols import Symbol, array_of, biased, clamped, convolved, floats, normalized, require
from fastbin.deploy.frozen import FrozenInput
from fastbin.deploy.layers import PackedLayer
from fastbin.fusion.blocks import ResNet
from fastbin.fusion.epilogue import NormAct, running_statistics
from fastbin.fusion.parts import FoldedNorm, fusable_activation
from fastbin.fusion.unit import Shortcut, Step, Unit
from fastbin.fusion.walk import Block, Stage
from fastbin.kernels.cpu.inference import stages
from fastbin.layers import QuantConv2d, QuantLayer, QuantLinear, RPReLU
from fastbin.models.conversion.bypass import Bypass
from fastbin.ops import rules
from fastbin.ops.geometry import Geometry
from fastbin.ops.norm import Activation
from fastbin.quantizers import InputQuantizer

_LIBRARIES = ("torch.nn.", "timm.", "torchvision.", "fastbin.")
"""Other code may do more than its calls of PyTorch show, so it is never traced: it runs on every call."""


def _is_library_code(function: Callable) -> bool:
    return (getattr(function, "__module__", None) or "").startswith(_LIBRARIES)


def _is_library_module(module: nn.Module) -> bool:
    return all(map(_is_library_code, type(module).__mro__[:-1]))


def _rule_of(quantizer: InputQuantizer, x: Symbol) -> tuple[stages.Rounding | stages.Threshold, np.ndarray]:
    """How the quantizer makes whole numbers of x, and the scales of those: one, or one for each channel."""
    require(isinstance(quantizer, FrozenInput), "a quantizer without a grid")
    grid, rule = rules.Columns(*floats(quantizer.grid()).T), quantizer.rule
    zero, low, high = (float(column[0]) for column in (grid.zero, grid.low, grid.high))
    require(all(np.ptp(column) == 0 for column in (grid.zero, grid.low, grid.high)), "bounds by channel")
    require((grid.scale > 0).all() and zero.is_integer() and high - low < 256, "this grid")
    if rules.is_sign(rule) or grid.takes_sign[0]:
        require(zero == 0, "a sign with a zero point")
        return stages.Threshold(x.per_channel(-grid.shift if rule == "sign_shifted" else 0), -1.0, 1.0), grid.scale
    inverses, low, high = 1 / grid.scale, low - zero, high - zero
    if high - low > 1:
        return stages.Rounding(inverses[0] if len(inverses) == 1 else x.per_channel(inverses), low, high), grid.scale
    # Two levels: the least float that rounds to the upper one lies a few steps from the middle.
    middles = np.float32(low + 0.5) * grid.scale
    near = (middles.view(np.int32) + np.arange(-8, 9, dtype=np.int32)[:, None]).view(np.float32)
    thresholds = np.where(np.rint(near * inverses) >= high, near, np.inf).min(0)
    return stages.Threshold(x.per_channel(thresholds), low, high), grid.scale


def _requantized(quantizer: InputQuantizer, x: Symbol) -> Symbol:
    rule, scales = _rule_of(quantizer, x)
    return x.through(stages.FakeQuantize(rule, x.per_channel(scales)))


def _prepared(quantizer: InputQuantizer, x: Symbol) -> Symbol:
    """Of standardising a sample, only the mean matters to a sign."""
    require(not quantizer.has_own_prepare, "a quantizer with its own code")
    if not quantizer.standardize:
        return x
    rule, _ = _rule_of(quantizer, x)
    require(isinstance(rule, stages.Threshold) and not rule.thresholds.any(), "standardised inputs")
    means = x if x.is_flat else x.mean((2, 3), keepdim=True)
    channels = means.shape[1]
    return x + convolved(means, np.full((channels, channels, 1, 1), -1 / channels, np.float32), Geometry())


def integer_product(layer: PackedLayer, x: Symbol) -> Symbol:
    """The layer's product of codes, scaled and with its bias, of an input that is already prepared."""
    assert layer.input_quantizer is not None
    rule, scales = _rule_of(layer.input_quantizer, x)
    weights, frozen = array_of(layer.weight_codes), layer.weight_quantizer
    factor = scales[0] * floats(frozen.scale)
    if frozen.zero is not None:  # it may be a half
        doubled = 2 * (weights - floats(frozen.zero))
        weights, factor = doubled.astype(np.int8), factor / 2
        require((weights == doubled).all(), "weights of more than 8 bits, with their zero point")
    out = convolved(x, weights, layer.geometry(x), rule)  # type: ignore[arg-type]
    return biased(out.through(stages.Multiply(factor)), layer.product_bias)


def _layer(layer: Any, x: Symbol) -> Symbol:
    require(isinstance(layer, QuantLinear if x.is_flat else QuantConv2d), "this kind of layer")
    require(getattr(layer, "padding_mode", "zeros") == "zeros" and not layer.taps, "this padding, or a tap")
    require(isinstance(layer, PackedLayer) or layer.weight_quantizer is None, "weights that are not frozen")
    require(layer.input_rule is None and layer.fixed_offsets is None, "a layer with its own code, or offsets")
    entry, x = x, _prepared(layer.input_quantizer, x) if layer.quantizes_input else x
    if layer.quantizes_input and layer.quantizes_weight:
        out = integer_product(layer, x)
    else:
        x = _requantized(layer.input_quantizer, x) if layer.quantizes_input else x
        weights = floats(layer.effective_weight(torch.float32))
        out = biased(convolved(x, weights, layer.geometry(x)), layer.product_bias)
    if layer.output_scale is not None and (layer.quantizes_weight or layer.weight_quantizer is None):
        out = out * layer.output_scale.factors(*out.shape[2:])
    return _bypassed(layer.bypass, entry, out) if layer._forward_hooks and hasattr(layer, "bypass") else out


def _bypassed(bypass: Bypass, x: Symbol, out: Symbol) -> Symbol:
    """The module shows how it moves channels about when it is given one pixel for each."""
    inputs, outputs = x.shape[1], out.shape[1]
    if x.shape[2:] != out.shape[2:]:
        x = F.adaptive_avg_pool2d(x, out.shape[2:])  # type: ignore[arg-type, assignment]
    if inputs != outputs:
        pixels = torch.from_numpy(np.eye(inputs, dtype=np.float32))[:, None]
        x = convolved(x, floats(bypass.forward(pixels, pixels.new_zeros(outputs, 1, inputs)).mT[..., None]), Geometry())
    return out * (bypass.scale * bypass.unit)[:, None, None] + x


def _folded_norm(norm: FoldedNorm, x: Symbol, shift: Tensor | None = None) -> Symbol:
    """As the fused unit has it, which adds the `shift` of an RPReLU to the bias."""
    mean, inverse_deviation = running_statistics(norm)
    factor, bias = norm.weight * inverse_deviation, norm.bias if shift is None else norm.bias + shift

    def normalize(values: Tensor, centred: bool) -> Tensor:
        ones = torch.ones_like(mean)
        return torch.batch_norm(values, factor, bias * centred, mean * centred, ones, False, 0.0, 0.0, False)

    return normalized(x, normalize)


def _activated(activation: Activation, x: Symbol) -> Symbol:
    if activation.slope is not None:
        return biased(x.through(stages.Leak(x.per_channel(activation.slope))), activation.offset)
    if activation.curve:
        return x.through(stages.Curve(activation.curve))  # type: ignore[arg-type]
    return clamped(x, activation.low, activation.high)


def _through(steps: Sequence[Step | Unit], x: Symbol) -> Symbol:
    for step in steps:
        x = _units([step], x) if isinstance(step, Unit) else capture(step, x)
    return x


def _shortcut(shortcut: Shortcut, own: Symbol, entry: Symbol) -> Symbol:
    x = own if shortcut.source == "unit" else entry
    if shortcut.quantizer is not None and shortcut.quantizer.enabled:
        require(not shortcut.quantizer.prepares, "a shortcut whose quantizer prepares it")
        x = _requantized(shortcut.quantizer, x)
    return _through(shortcut.steps, x)


def _units(units: Sequence[Unit], x: Symbol) -> Symbol:
    entry = x
    for unit in units:
        # The shortcut comes first, so that the sum can join the convolution's chain.
        shortcut = None if unit.shortcut is None else _shortcut(unit.shortcut, x, entry)
        x = _through([unit.conv, *unit.before_norm], x)
        is_one_tail = isinstance(unit.norm, FoldedNorm) and not unit.before_sum
        activation = fusable_activation(unit.activation) if is_one_tail else None
        if activation is None:
            x = _through([unit.norm, *unit.before_sum], x)
        else:
            assert isinstance(unit.norm, FoldedNorm)
            x = _folded_norm(unit.norm, x, unit.activation.shift if isinstance(unit.activation, RPReLU) else None)
        if unit.shortcut is not None and shortcut is not None:
            x = x.plus_shortcut(shortcut, unit.shortcut.gate)
        if activation is not None:
            x = _activated(activation, x)
        elif unit.activation is not None:
            x = capture(unit.activation, x)
        x = _through(unit.after, x)
    return x


def _trunk(net: ResNet, x: Symbol) -> Symbol:
    return _through([net.stem_unit(), net.layer1, net.layer2, net.layer3, net.layer4], x)


def _own_forward(module: nn.Module) -> Callable[[Symbol], Symbol] | None:
    """The graph's form of the module, unless it is to be traced."""
    if isinstance(module, Block):
        return lambda x: _units(module.units(), x)
    if isinstance(module, QuantLayer):
        return functools.partial(_layer, module)
    if isinstance(module, InputQuantizer):
        return lambda x: _requantized(module, _prepared(module, x)) if module.enabled else x
    if isinstance(module, RPReLU):
        return lambda x: _activated(Activation(slope=module.slope, offset=module.offset), biased(x, module.shift))
    return None


def _shadow(module: nn.Module | None) -> Any:
    """A shallow copy that can take a symbol, so that tracing leaves no mark on a model which other threads may use."""
    if module is None:
        return None
    shadow, own = object.__new__(type(module)), _own_forward(module)
    state = vars(shadow)
    state.update(vars(module), _modules={name: _shadow(child) for name, child in module._modules.items()})
    state.update(_compiled_call_impl=None, _forward_hooks={})  # the only hook that gets this far is a bypass
    if "forward" in state or not (_is_library_code(type(module).forward) if own else _is_library_module(module)):
        state["forward"] = state["forward_features"] = functools.partial(_refuse, type(module).__name__)
    elif own is not None:
        state["forward"] = own
    elif isinstance(module, Stage | NormAct):
        plain: Any = nn.Sequential if isinstance(module, Stage) else BatchNormAct2d
        state["forward"] = functools.partial(plain.forward, shadow)
    elif isinstance(module, ResNet):
        state["forward_features"] = functools.partial(_trunk, module)
    return shadow


def _refuse(name: str, *_: Any, **__: Any) -> None:
    raise NotCovered(name)


def capture(step: Step, x: Symbol, method: str = "forward") -> Any:
    """What a module's method, or a function, makes of x."""
    if isinstance(step, nn.Module):
        return getattr(_shadow(step), method)(x)
    require(_is_library_code(step), "a function")
    return step(x)  # type: ignore[arg-type]
