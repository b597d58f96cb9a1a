"""What every quantizer of inputs and of weights has in common."""

import zlib
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastbin.errors import FastbinError
from fastbin.ops.backend import widened
from fastbin.ops.quantize import Encoded, Encoding, encode_tensor, fake_quantize_observing
from fastbin.ops.weights import FilterRule, QuantizedWeight, quantize_weight
from fastbin.quantizers.spec import QuantizerSpec

_VARIANCE_FLOOR = 1e-5  # as in a normalisation layer: rounding noise on a constant must not be magnified


class Quantizer(nn.Module):
    """Its `signature` buffer stands for its spec, so that the state of another quantizer is refused."""

    adjustable: ClassVar[bool] = False
    """Whether the bit width can change after construction."""
    approximates: ClassVar[bool] = False
    """Whether the output is close to the input, so that a float pass shows the same ranges."""
    undecayed: ClassVar[tuple[str, ...]] = ()
    """Parameters that weight decay must not touch."""
    bits: Tensor
    signature: Tensor

    def __init__(self, spec: QuantizerSpec) -> None:
        super().__init__()
        self.spec = spec
        self.enabled = True
        self.register_buffer("bits", torch.tensor(spec.bits))
        identity = f"{spec.kind} {spec.bits} {sorted(spec.options.items())}"
        self.register_buffer("signature", torch.tensor(zlib.crc32(identity.encode())))

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.spec.options.items())

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        saved = state_dict.get(prefix + "signature")
        if saved is not None and not self.signature.is_meta and int(saved) != int(self.signature):
            raise FastbinError(
                f"{prefix[:-1]} is a {self.spec.bits}-bit {self.spec.kind} quantizer, and this state was "
                "saved from another. Use fastbin.load for the saved scheme, or fastbin.models.open_model "
                "to change it."
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class InputQuantizer(Quantizer):
    """Quantizes a layer's input. With `standardize`, each sample first gets mean 0 and deviation 1."""

    rule: str

    def __init__(self, spec: QuantizerSpec, channels: int, standardize: bool = False) -> None:
        super().__init__(spec)
        self.standardize = standardize

    def grid(self) -> Tensor:
        """The grid of this moment, in float32 or wider."""
        raise NotImplementedError

    def start_epoch(self, epoch: float, epochs: float) -> None:
        """Follow a schedule."""

    def penalty(self) -> Tensor | None:
        """A term for the loss."""
        return None

    @property
    def needs_input(self) -> bool:
        """Whether `encoding` must see the input, so that the layer before cannot emit the codes."""
        return self.standardize

    def encoding(self, x: Tensor) -> Encoding:
        """How to quantize x. Unless `needs_input`, any tensor of the same shape will do."""
        return Encoding(self.grid(), self.rule)

    def record(self, encoding: Encoding, observed: Tensor) -> None:
        """Take note of the range that an encoding asked for."""

    def watch(self, x: Tensor) -> None:
        """Take note of an input that passes unquantized."""

    def prepare(self, x: Tensor) -> Tensor:
        """The tensor that is quantized. Samples are the first dimension of images, and rows otherwise."""
        if not self.standardize:
            return x
        dimensions = (1, 2, 3) if x.dim() == 4 else (-1,)
        centred = x - x.mean(dimensions, keepdim=True, dtype=widened(x.new_empty(0)).dtype)
        count = x.shape[1:].numel() if x.dim() == 4 else x.shape[-1]
        variance = centred.square().sum(dimensions, keepdim=True) / max(count - 1, 1)
        return (centred * (variance + _VARIANCE_FLOOR).rsqrt()).to(x.dtype)

    def encode(self, prepared: Tensor) -> Encoded:
        encoded = encode_tensor(prepared, self.encoding(prepared))
        if encoded.encoding.observe:
            self.record(encoded.encoding, encoded.observed)
        return encoded

    def forward(self, x: Tensor) -> Tensor:
        if not self.enabled:
            self.watch(x)
            return x
        x = self.prepare(x)
        encoding = self.encoding(x)
        values, observed = fake_quantize_observing(x, encoding)
        if encoding.observe:
            self.record(encoding, observed)
        return values


class WeightQuantizer(Quantizer):
    """Quantizes weights of shape [outputs, inputs, height, width].

    With `unit_gain` the result is divided by the root of the filter's length. That keeps the output of
    weights near 1 at the size of the input, where no BatchNorm follows to do so.
    """

    def __init__(self, spec: QuantizerSpec, weight: Tensor, unit_gain: bool = False) -> None:
        super().__init__(spec)
        self.gain = weight[0].numel() ** -0.5 if unit_gain else None

    @classmethod
    def follows_magnitude(cls, spec: QuantizerSpec) -> bool:
        """Whether the quantized weights are about as large as the latent ones."""
        return True

    def quantize(self, weight: Tensor, dtype: torch.dtype) -> QuantizedWeight:
        raise NotImplementedError

    def start_epoch(self, weight: Tensor, epoch: float, epochs: float) -> None:
        """Follow a schedule."""

    def after_step(self, weight: Tensor) -> None:
        """Constrain the latent weights in place."""

    def forward(self, weight: Tensor, dtype: torch.dtype) -> QuantizedWeight:
        quantized = self.quantize(weight, dtype)
        return quantized if self.gain is None else rescaled(quantized, self.gain)


class FilterQuantizer(WeightQuantizer):
    """A quantizer that the filter kernel runs."""

    how: FilterRule

    def settings(self) -> Tensor:
        raise NotImplementedError

    @property
    def batchable(self) -> bool:
        """Whether that kernel is all it does, so that several layers can share a launch."""
        return type(self).quantize is FilterQuantizer.quantize and self.gain is None

    def quantize(self, weight: Tensor, dtype: torch.dtype) -> QuantizedWeight:
        return shaped_like(quantize_weight(filter_rows(weight), self.settings(), self.how, dtype), weight)


def filter_rows(weight: Tensor) -> Tensor:
    """A row per filter, in the order that the convolution kernels read."""
    return weight.permute(0, 2, 3, 1).flatten(1)


def shaped_like(rows: QuantizedWeight, weight: Tensor) -> QuantizedWeight:
    outputs, inputs, height, width = weight.shape
    value, codes = (part.view(outputs, height, width, inputs).permute(0, 3, 1, 2) for part in rows[:2])
    return QuantizedWeight(value, codes, rows.scale, rows.zero)


def rescaled(weight: QuantizedWeight, factor: Tensor | float) -> QuantizedWeight:
    """Multiply by one number, or by one for each filter."""
    if isinstance(factor, Tensor):
        value, scale = weight.value * factor.view(-1, 1, 1, 1), weight.scale * factor.detach()
    else:
        value, scale = weight.value * factor, weight.scale * factor
    return QuantizedWeight(value.to(weight.value.dtype), weight.codes, scale, weight.zero)


def with_gradient_of(value: Tensor, source: Tensor) -> Tensor:
    """Exactly `value` forward, and `source` backward."""
    return value.detach() + (source - source.detach())
