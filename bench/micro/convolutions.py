"""The three products of a quantized convolution, as bare kernels beside the vendor's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.micro.case import Case, Work, random_images
from bench.tasks import OURS, Settings
from fastbin.fusion.stem import with_paired_pixels
from fastbin.ops import rules
from fastbin.ops.backend import uses_kernels
from fastbin.ops.conv import convolve_codes, input_gradient, weight_gradient
from fastbin.ops.geometry import Geometry
from fastbin.ops.norm import Stem
from fastbin.ops.quantize import Encoding, encode, encode_backward, encode_tensor

SIGN, ROUND = "sign_ede", "round"


class Conv(NamedTuple):
    inputs: int
    outputs: int
    size: int
    stride: int
    side: int
    batch: int = 256
    groups: int = 1
    rule: str = ROUND

    @property
    def label(self) -> str:
        window = f"{self.size}x{self.size}/{self.stride}" + (f" in {self.groups} groups" * (self.groups > 1))
        bits = "1 bit" if self.rule == SIGN else "4 bits"
        return f"{self.inputs} to {self.outputs}, {window}, {self.side} px, batch {self.batch}, {bits}"

    @property
    def geometry(self) -> Geometry:
        padding = self.size // 2
        return Geometry(self.stride, self.stride, padding, padding, padding, padding, 1, 1, self.groups)

    @property
    def shape(self) -> list[int]:
        return [self.batch, self.inputs, self.side, self.side]

    @property
    def weight_shape(self) -> list[int]:
        return [self.outputs, self.inputs // self.groups, self.size, self.size]

    @property
    def output_shape(self) -> list[int]:
        return [self.batch, self.outputs, *self.geometry.output_size(self.shape, self.weight_shape)]


def resnet_layers() -> list[Conv]:
    """Each distinct quantized convolution of ResNet-18 and ResNet-50 at 224 px."""
    layers = [Conv(64, 64, 1, 1, 56)]
    for width, side in ((64, 56), (128, 28), (256, 14), (512, 7)):
        layers += [Conv(width, width, 3, 1, side)]
        layers += [Conv(width, 4 * width, 1, 1, side), Conv(4 * width, width, 1, 1, side)]
        if width > 64:
            layers += [Conv(width // 2, width, size, 2, 2 * side) for size in (3, 1)]
            layers += [Conv(2 * width, width, 1, 1, 2 * side), Conv(width, width, 3, 2, 2 * side)]
            layers += [Conv(2 * width, 4 * width, 1, 2, 2 * side)]
    return layers


OTHER_LAYERS = [
    *(Conv(width, width, 3, 1, side, rule=SIGN) for width, side in ((64, 56), (256, 14), (16, 32), (32, 16))),
    Conv(240, 240, 3, 1, 28, groups=240),
    Conv(672, 672, 5, 2, 14, groups=672),
    Conv(256, 256, 3, 1, 28, groups=32),
    Conv(72, 200, 3, 1, 37, batch=100),
]


class Operands(NamedTuple):
    x: Tensor
    codes: Tensor
    kept: Tensor
    values: Tensor
    grid: Tensor
    scale: Tensor
    weight_codes: Tensor
    weight: Tensor
    weight_scale: Tensor
    upstream: Tensor


def random_operands(conv: Conv, settings: Settings) -> Operands:
    """Scales are powers of two, so that the dequantized values which the float product takes are exact."""
    x, one = random_images(settings, *conv.shape), torch.ones(1, device=settings.device)
    grid = rules.make_grid(one) if conv.rule == SIGN else rules.make_grid(one / 4, -3.0, -8.0, 7.0)
    with torch.enable_grad():
        encoded = encode_tensor(x, Encoding(grid, conv.rule))
    values = ((encoded.codes - grid[0, rules.ZERO]) * encoded.scale).to(settings.dtype)
    weight = random_images(settings, *conv.weight_shape)
    weight = rules.sign(weight) if conv.rule == SIGN else (3 * weight).round().clamp(-8, 7)
    return Operands(
        x,
        encoded.codes,
        x if conv.rule == SIGN else encoded.passes,
        values,
        grid,
        encoded.scale,
        weight.to(torch.int8),
        weight,
        one.repeat(conv.outputs),
        random_images(settings, *conv.output_shape),
    )


def forward_of_codes(conv: Conv, given: Operands) -> Tensor:
    return convolve_codes(
        uses_kernels(given.x), given.codes, given.scale, None if conv.rule == SIGN else given.grid,
        given.weight_codes, given.weight_scale, None, None, list(conv.geometry), conv.output_shape[2:],
        given.x.dtype, True, False,
    )[0]  # fmt: skip


def _float_forward(conv: Conv, given: Operands) -> Tensor:
    return F.conv2d(given.values, given.weight, None, conv.stride, conv.size // 2, 1, conv.groups)


def own_input_gradient(conv: Conv, given: Operands) -> Tensor:
    return input_gradient(
        uses_kernels(given.x), given.upstream, given.weight, given.kept, given.grid, conv.rule, None,
        list(conv.geometry), conv.shape, given.x.dtype, True, False,
    )[0]  # fmt: skip


def _float_input_gradient(conv: Conv, given: Operands) -> Tensor:
    return conv.geometry.input_gradient(given.upstream, given.weight, conv.shape)


def _vendor_input_gradient(conv: Conv, given: Operands) -> Tensor:
    gradient = _float_input_gradient(conv, given)
    return encode_backward(uses_kernels(gradient), gradient, given.kept, given.grid, conv.rule, False)[0]


def own_weight_gradient(conv: Conv, given: Operands) -> Tensor:
    source = given.x if conv.rule == SIGN else given.codes
    return weight_gradient(
        uses_kernels(given.x), given.upstream, source, given.grid, conv.rule,
        list(conv.geometry), conv.weight_shape,
    )  # fmt: skip


def _float_weight_gradient(conv: Conv, given: Operands) -> Tensor:
    return conv.geometry.weight_gradient(given.upstream, given.values, conv.weight_shape)


def _vendor_weight_gradient(conv: Conv, given: Operands) -> Tensor:
    """One pass turns what backward kept into floats, and the small result takes the scale."""
    if conv.rule == SIGN:
        levels = encode(uses_kernels(given.x), given.x, given.grid, conv.rule, False, False, True)[0]
    else:
        levels = given.codes - given.grid[0, rules.ZERO].to(given.x.dtype)
    return _float_weight_gradient(conv, given._replace(values=levels)) * given.scale


def on_operands(function: Callable[[Conv, Operands], Tensor], conv: Conv) -> Callable[[], Any]:
    return lambda: lambda *operands: function(conv, Operands(*operands))


def convolution_cases(settings: Settings) -> Iterator[Case]:
    """A gradient's peer is what `auto` would run in its place: the vendor's product and one more pass."""
    vendor = "cuDNN" if settings.on_gpu else "PyTorch"
    directions: dict[str, dict[str, Any]] = {
        "forward": {OURS: forward_of_codes, vendor: _float_forward},
        "input gradient": {
            OURS: own_input_gradient,
            vendor: _vendor_input_gradient,
            "float": _float_input_gradient,
        },
        "weight gradient": {
            OURS: own_weight_gradient,
            vendor: _vendor_weight_gradient,
            "float": _float_weight_gradient,
        },
    }
    of_resnets = resnet_layers()
    small = [Conv(64, 64, 3, 1, 56, 4), Conv(1024, 256, 1, 1, 14, 8), Conv(16, 16, 3, 1, 32, 32, rule=SIGN)]
    toy = [Conv(8, 16, 3, 2, 5, 2), Conv(8, 8, 3, 1, 4, 2, groups=8, rule=SIGN)]
    for direction, functions in directions.items():
        for conv in settings.sized(of_resnets + OTHER_LAYERS, small, toy):
            yield Case(
                f"Convolution, {direction}",
                conv.label,
                partial(random_operands, conv, settings),
                {name: on_operands(function, conv) for name, function in functions.items()},
                convolution_work(conv, direction, settings.dtype.itemsize),
                extra={"of_resnets": conv in of_resnets},
            )


def stem_cases(settings: Settings) -> Iterator[Case]:
    """The float stem in the shape that fastbin gives it, which it does only where the kernels run."""
    for conv in settings.sized([Conv(3, 64, 7, 2, 224)], [], [Conv(3, 8, 7, 2, 12, 2)]):

        def operands(conv: Conv = conv) -> tuple[Tensor, Tensor]:
            return random_images(settings, *conv.shape), random_images(settings, *conv.weight_shape, requires_grad=True)

        def product(reshape: Callable[[Stem], Stem], conv: Conv = conv) -> Callable[[Tensor, Tensor], Tensor]:
            def convolve(images: Tensor, weight: Tensor) -> Tensor:
                stem = reshape(Stem(images, weight, conv.geometry))
                return stem.geometry.convolve(stem.images, stem.weight)

            return convolve

        contenders: dict[str, Any] = {
            OURS: partial(product, with_paired_pixels),
            "cuDNN": partial(product, lambda stem: stem),
        }
        label = conv.label.rpartition(",")[0]
        yield Case("Stem convolution, forward and weight gradient", label, operands, contenders, None, backward=True)


def convolution_work(conv: Conv, direction: str, size: int) -> Work:
    inputs, weights, outputs = (
        torch.Size(shape).numel() for shape in (conv.shape, conv.weight_shape, conv.output_shape)
    )
    operations = 2 * outputs * weights / conv.outputs
    read = inputs / conv.stride**2 if conv.size == 1 else inputs
    if direction == "forward":
        return Work(read + weights + size * outputs, integer_operations=operations)
    if direction == "input gradient":
        kept = size * inputs if conv.rule == SIGN else inputs / 8
        return Work(size * (inputs + weights + outputs) + kept, operations)
    return Work(read * (size if conv.rule == SIGN else 1) + 4 * weights + size * outputs, operations)
