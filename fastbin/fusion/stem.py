"""ResNet's stem as one unit: a float convolution, BatchNorm, activation and max-pool."""

import torch.nn.functional as F
from torch import Tensor, nn

from fastbin.fusion.epilogue import Tail, after_convolution
from fastbin.fusion.parts import ActivatingNorm, fusable_activation, is_fusable_conv, is_fusable_norm
from fastbin.fusion.unit import Flow, Unit
from fastbin.layers.fusing import may_bypass
from fastbin.layers.modules import QuantConv2d, conv_geometry
from fastbin.ops.backend import compute_dtype, uses_triton
from fastbin.ops.norm import Stem

_CHANNELS_OF_A_PIXEL = 4  # two such pixels fill the 16 bytes that tensor-core convolutions load at once


def is_pooled_stem(unit: Unit, flow: Flow) -> bool:
    """Whether the unit's max-pool can run ahead of its BatchNorm, which then has a quarter of the work."""
    if len(unit.after) != 1 or unit.shortcut or unit.before_norm or unit.before_sum:
        return False
    may_pool_first = _may_pool_first(unit.norm, unit.activation, unit.after[0])
    return may_pool_first and _has_float_input(unit.conv) and flow.value[:, 0].numel() > 4


def run_pooled_stem(x: Tensor, unit: Unit, consumer: nn.Module | None) -> Flow:
    """Run such a unit on the images x. The result has codes for the layer `consumer`."""
    conv, norm = unit.conv, unit.norm
    assert isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)  # noqa: PT018
    dtype = compute_dtype(conv.weight)
    weight = conv.effective_weight(dtype) if isinstance(conv, QuantConv2d) else conv.weight
    stem = Stem(x.to(compute_dtype(x)), weight.to(dtype), conv_geometry(conv, x))
    images, weight, geometry = with_paired_pixels(stem) if uses_triton(x) else stem
    output, kept = geometry.convolve(images, weight), Stem(images.detach(), weight.detach(), geometry)
    for quantizer in conv.quantizers if isinstance(conv, QuantConv2d) else ():
        quantizer.note_output(output)
    return after_convolution(Tail(norm, unit.activation, consumer=consumer), output, stem=kept)


def with_paired_pixels(stem: Stem) -> Stem:
    """The same convolution over pairs of pixels, if its stride is 2: 8 channels suit tensor cores, and 3 do not."""
    images, weight, geometry = stem
    spare = _CHANNELS_OF_A_PIXEL - weight.shape[1]
    if spare < 0 or (geometry.stride_x, geometry.dilation_x, geometry.groups) != (2, 1, 1):
        return stem
    if images.stride(1) != 1:  # the output would change its layout
        return stem
    taps = weight.shape[3] + weight.shape[3] % 2
    width = 2 * (geometry.output_size(images.shape, weight.shape)[1] - 1) + taps

    def paired(tensor: Tensor, left: int, width: int) -> Tensor:
        padded = F.pad(tensor.movedim(1, -1), (0, spare, left, width - left - tensor.shape[3]))
        return padded.reshape(*padded.shape[:2], width // 2, 2 * _CHANNELS_OF_A_PIXEL).movedim(-1, 1)

    folded = geometry._replace(stride_x=1, left=0, right=0)
    return Stem(paired(images, geometry.left, width), paired(weight, 0, taps), folded)


def _may_pool_first(norm: nn.Module, activation: nn.Module | None, pool: object) -> bool:
    """Only a clamp keeps the order of values."""
    if type(pool) is not nn.MaxPool2d or not may_bypass(pool):
        return False
    fused = fusable_activation(activation)
    if fused is None or fused.slope is not None or fused.curve:
        return False
    if isinstance(norm, ActivatingNorm) or not is_fusable_norm(norm):
        return False
    return (pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode) == (3, 2, 1, 1, False)


def _has_float_input(conv: nn.Module) -> bool:
    if type(conv) is QuantConv2d:
        is_bare = conv.product_bias is None and conv.starts_with_product and conv.ends_with_product
        return conv.input_quantizer is None and is_bare and not conv.taps and is_fusable_conv(conv)
    return type(conv) is nn.Conv2d and conv.bias is None and conv.padding_mode == "zeros" and may_bypass(conv)
