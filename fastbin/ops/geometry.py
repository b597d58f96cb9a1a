"""Where a convolution's window goes, and PyTorch's own convolution over that geometry."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastbin.errors import FastbinError


class Geometry(NamedTuple):
    """A convolution's strides, the zeros added on each side, its dilations and its groups."""

    stride_y: int = 1
    stride_x: int = 1
    top: int = 0
    left: int = 0
    bottom: int = 0
    right: int = 0
    dilation_y: int = 1
    dilation_x: int = 1
    groups: int = 1

    def output_size(self, shape: Sequence[int], weight_shape: Sequence[int]) -> list[int]:
        """The output's height and width, after checking that the input fits the weights."""
        if len(shape) != 4 or shape[1] != weight_shape[1] * self.groups:
            raise FastbinError(
                f"The layer takes {weight_shape[1] * self.groups} channels, not the input {tuple(shape)}."
            )
        height = shape[2] + self.top + self.bottom - self.dilation_y * (weight_shape[2] - 1) - 1
        width = shape[3] + self.left + self.right - self.dilation_x * (weight_shape[3] - 1) - 1
        if height < 0 or width < 0:
            raise FastbinError(
                f"The input {tuple(shape)} is smaller than the layer's window {tuple(weight_shape[2:])}."
            )
        return [height // self.stride_y + 1, width // self.stride_x + 1]

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        x = self.a_stride_wide(x, weight.shape) if torch.is_grad_enabled() else x
        return F.conv2d(self.evened(x), weight, bias, *self.options())

    def input_gradient(
        self, upstream: Tensor, weight: Tensor, shape: Sequence[int], as_convolution: bool = False
    ) -> Tensor:
        """The gradient of an input of this shape."""
        if self.is_matmul(weight.shape) and not as_convolution:
            return (upstream.movedim(1, -1) @ weight.flatten(1)).movedim(-1, 1)
        if self.is_linear(upstream, weight.shape):
            pixels = self.input_gradient(upstream.transpose(0, 2), weight, (1, shape[1], shape[0], 1), True)
            return pixels.transpose(0, 2)
        top, left, bottom, right = self._uneven_padding()
        padded = (shape[0], shape[1], shape[2] + top + bottom, shape[3] + left + right)
        # Never read: it gives the gradient its shape and layout.
        x = torch.empty(padded, dtype=upstream.dtype, device=upstream.device, memory_format=torch.channels_last)
        gradient = self._backward(upstream, x, weight, 0)
        return F.pad(gradient, (-left, -right, -top, -bottom)) if top + left + bottom + right else gradient

    def weight_gradient(
        self, upstream: Tensor, x: Tensor, shape: Sequence[int], as_convolution: bool = False
    ) -> Tensor:
        """The gradient of weights of this shape. The 1x1 case is a matmul, unless `as_convolution`."""
        if self.is_matmul(shape) and not as_convolution:
            return (upstream.movedim(1, -1).flatten(0, 2).T @ x.movedim(1, -1).flatten(0, 2))[:, :, None, None]
        if self.is_linear(upstream, shape):
            upstream, x = upstream.transpose(0, 2), x.transpose(0, 2)
        weight = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
        return self._backward(upstream, self.evened(self.a_stride_wide(x, shape)), weight, 1)

    def a_stride_wide(self, x: Tensor, weight_shape: Sequence[int]) -> Tensor:
        """x with some of its padding spelt out, if it is narrower than the stride.

        For such an input, oneDNN's bfloat16 weight gradient leaves the taps that see only padding uninitialised.
        """
        if x.shape[-1] >= self.stride_x or not x.is_cpu:
            return x
        keeps_width = 0 < self.left + self.right <= self.dilation_x * (weight_shape[3] - 1)
        return F.pad(x, (0, self.stride_x - x.shape[-1])) if keeps_width else x

    def is_matmul(self, weight_shape: Sequence[int]) -> bool:
        return weight_shape[2] * weight_shape[3] == 1 and self == _POINTWISE

    def is_linear(self, x: Tensor, weight_shape: Sequence[int]) -> bool:
        """Such a layer's rows go several times faster as the pixels of one image."""
        return x.shape[0] > 1 and x.shape[2:].numel() == 1 and self.is_matmul(weight_shape)

    def _backward(self, upstream: Tensor, x: Tensor, weight: Tensor, wanted: int) -> Tensor:
        stride, padding, dilation, groups = self.options()
        outputs = [index == wanted for index in range(3)]
        return torch.ops.aten.convolution_backward.default(
            upstream, x, weight, None, stride, padding, dilation, False, [0, 0], groups, outputs
        )[wanted]

    def options(self) -> tuple[list[int], list[int], list[int], int]:
        """Stride, padding, dilation and groups, as PyTorch takes them."""
        padding = [min(self.top, self.bottom), min(self.left, self.right)]
        return [self.stride_y, self.stride_x], padding, [self.dilation_y, self.dilation_x], self.groups

    def _uneven_padding(self) -> tuple[int, int, int, int]:
        """What is left once PyTorch has padded both sides alike."""
        vertical, horizontal = self.options()[1]
        return self.top - vertical, self.left - horizontal, self.bottom - vertical, self.right - horizontal

    def evened(self, x: Tensor, value: int = 0) -> Tensor:
        """x with the padding that `options` cannot express."""
        top, left, bottom, right = self._uneven_padding()
        return F.pad(x, (left, right, top, bottom), value=value) if top + left + bottom + right else x


_POINTWISE = Geometry()


def is_channels_last(tensor: Tensor) -> bool:
    """True for a 4-D tensor whose channels lie side by side, unless it is contiguous too."""
    return tensor.stride(1) == 1 and not tensor.is_contiguous()


def in_layout(tensor: Tensor, dtype: torch.dtype, channels_last: bool) -> Tensor:
    """A 4-D tensor in this dtype, channels-last or contiguous. It is copied only if need be."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return tensor.to(dtype).contiguous(memory_format=layout)
