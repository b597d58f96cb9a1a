"""The base of the quantizers of a layer's input."""

from typing import ClassVar

import torch
from einops import rearrange
from torch import Tensor

from fastbin.ops.backend import widened
from fastbin.ops.critic_views import pooled_views
from fastbin.ops.quantize import Encoded, Encoding, encode_tensor, fake_quantize, fake_quantize_observing
from fastbin.ops.rules import checked_rule, make_grid
from fastbin.quantizers.base import Quantizer
from fastbin.quantizers.fit import LayerFit
from fastbin.quantizers.registry import INPUT_QUANTIZERS
from fastbin.quantizers.spec import QuantizerSpec

_VARIANCE_FLOOR = 1e-5  # as in a normalisation layer: rounding noise on a constant must not be magnified


class InputQuantizer(Quantizer):
    """Quantizes a layer's input, [N, C, H, W]. A linear layer's is [rows, features, 1, 1].

    The codes are those of `prepare(x)` under `rule` and `grid()`, and the values are theirs plus `offset()`.
    A subclass may override any of these and keep the integer product, or override `forward` and get a float one.
    With `standardize`, each sample first gets mean 0 and deviation 1.
    """

    registry: ClassVar = INPUT_QUANTIZERS
    rule: str = "sign_clip"
    """One of `fastbin.ops.rules.RULES`."""
    fit: LayerFit | None = None
    """Its layer's."""

    def __init__(self, spec: QuantizerSpec, channels: int, standardize: bool = False) -> None:
        super().__init__(spec)
        self.standardize = standardize

    def prepare(self, x: Tensor) -> Tensor:
        """The tensor that the rule is applied to, in the shape of x."""
        if not self.standardize:
            return x
        dimensions = (1, 2, 3) if x.dim() == 4 else (-1,)
        centred = x - x.mean(dimensions, keepdim=True, dtype=widened(x.new_empty(0)).dtype)
        count = x.shape[1:].numel() if x.dim() == 4 else x.shape[-1]
        variance = centred.square().sum(dimensions, keepdim=True) / max(count - 1, 1)
        return (centred * (variance + _VARIANCE_FLOOR).rsqrt()).to(x.dtype)

    def grid(self) -> Tensor:
        """The rule's numbers at this moment, from `fastbin.ops.rules.make_grid`, in float32 or wider."""
        return make_grid(torch.ones(1, device=self.signature.device))

    def fitted(self, grid: Tensor) -> Tensor:
        """The grid that calibration put in place of this one, if there is one for the present bit widths."""
        return grid if self.fit is None else self.fit.grid(grid)

    def offset(self) -> Tensor | None:
        """One number that is added to every value, though not to the padding."""
        return None

    def for_backward(self, prepared: Tensor) -> Tensor:
        """A tensor with the same codes as `prepared`, through which their gradient is to flow."""
        return prepared

    def start_epoch(self, epoch: float, epochs: float) -> None:
        """Follow a schedule, by writing to buffers in place. `fastbin.start_epoch` calls it."""

    def penalty(self) -> Tensor | None:
        """A 0-d term for the loss."""
        return None

    @property
    def has_own_forward(self) -> bool:
        return self.overrides("forward", InputQuantizer)

    @property
    def has_codes(self) -> bool:
        """Whether a layer may multiply its codes. If not, the layer calls it and multiplies its values."""
        return not (self.has_own_forward or self.is_hooked)

    @property
    def has_own_prepare(self) -> bool:
        return self.overrides("prepare", InputQuantizer)

    @property
    def prepares(self) -> bool:
        """Whether `prepare` does anything."""
        return self.standardize or self.has_own_prepare

    @property
    def needs_input(self) -> bool:
        """Whether it must see its input, so that the layer before cannot emit the codes."""
        return self.prepares or not self.has_codes

    def encoding(self, x: Tensor) -> Encoding:
        """How to quantize the prepared x. Unless `needs_input`, any tensor of the same shape will do."""
        return Encoding(self.grid(), checked_rule(self.rule))

    def record(self, encoding: Encoding, observed: Tensor, elements: int = 1) -> None:
        """Take note of the range parts that an encoding asked for, of a tensor of this many elements."""

    def watch(self, x: Tensor) -> None:
        """Take note of an input that passes unquantized."""

    def pass_by(self, x: Tensor) -> None:
        """`watch`, in place of a call to a `forward` of its own while it is off."""

    def encode(self, prepared: Tensor) -> Encoded:
        """The int8 codes of a prepared input."""
        encoded = encode_tensor(prepared, self.encoding(prepared))
        if encoded.encoding.observe:
            self.record(encoded.encoding, encoded.observed, prepared.numel())
        return encoded

    def forward(self, x: Tensor) -> Tensor:
        """The quantized values of x, in its shape and dtype."""
        if not self.enabled:
            self.watch(x)
            return x
        return self.with_offset(self.values_of(self.prepare(x))).to(x.dtype)

    def values_of(self, prepared: Tensor) -> Tensor:
        """The values of a prepared input's codes, without the offset."""
        encoding = self.encoding(prepared)
        values, observed = fake_quantize_observing(self.for_backward(prepared), encoding)
        if encoding.observe:
            self.record(encoding, observed, prepared.numel())
        return values

    def with_offset(self, values: Tensor) -> Tensor:
        offset = self.offset()
        return values if offset is None else values + offset.reshape(())

    def requantize(self, x: Tensor, encoding: Encoding | None = None) -> Tensor:
        """The values of an input that its layer quantizes too, by this encoding if given. No range moves."""
        if not self.has_codes:
            return self.forward(x)
        grid = self.grid() if encoding is None else encoding.grid
        return self.with_offset(fake_quantize(self.for_backward(self.prepare(x)), grid, self.rule)).to(x.dtype)

    def real_view(self, x: Tensor) -> Tensor:
        """The real numbers that the quantized values stand for."""
        return self.prepare(x)

    def views(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """x after and before quantization, both in its shape. No range moves."""
        return self.requantize(x), self.real_view(x)

    def pooled_views(self, x: Tensor, images: int) -> tuple[Tensor, Tensor]:
        """The means of both `views` over each image's pixels or tokens, both [images, channels]."""
        is_plain = not any(self.overrides(method, InputQuantizer) for method in ("real_view", "offset"))
        if self.has_codes and is_plain:
            real = self.prepare(x)
            if self.for_backward(real) is real:
                return pooled_views(_by_image(real, images), self.grid(), self.rule)
        quantized, real = (widened(_by_image(view, images)).mean((2, 3)) for view in self.views(x))
        return quantized, real


def _by_image(x: Tensor, images: int) -> Tensor:
    """Gather the rows that an image has for its tokens or windows."""
    return x if len(x) == images else rearrange(x, "(n rows) c h w -> n c (rows h w) 1", n=images)
