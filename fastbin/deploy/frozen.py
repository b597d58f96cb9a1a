"""Quantizers whose results were worked out once, when the model was packed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastbin.layers.offsets import Offsets
from fastbin.ops.weights import dequantized
from fastbin.quantizers import InputQuantizer, Quantizer


class WideBuffers(nn.Module):
    """Keeps its own buffers in float32 when the model is cast to 16 bits, which would move the codes."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, buffer in list(self.named_buffers(recurse=False)):
            if buffer.dtype in (torch.float16, torch.bfloat16):
                self._buffers[name] = before[name].to(buffer.device, torch.float32)
        return self


def needs_own_code(quantizer: InputQuantizer) -> bool:
    """Whether a rule and a grid cannot stand in for the quantizer."""
    return quantizer.has_own_forward or quantizer.has_own_prepare or quantizer.offset() is not None


class FrozenInput(WideBuffers, InputQuantizer):
    """The rule of `trained`, on a grid that no longer moves. If it prepares inputs its own way, it is the `source`."""

    table: Tensor

    def __init__(self, trained: InputQuantizer, bits: Tensor, grid: Tensor) -> None:
        super().__init__(trained.spec, len(grid), trained.standardize)
        self.rule = trained.rule
        self.source = trained if needs_own_code(trained) else None
        self.bits.copy_(bits)
        self.register_buffer("table", grid)

    @property
    def has_own_forward(self) -> bool:
        return False

    @property
    def has_own_prepare(self) -> bool:
        return self.source is not None or "prepare" in self.__dict__

    def prepare(self, x: Tensor) -> Tensor:
        return super().prepare(x) if self.source is None else self.source.prepare(x)

    def grid(self) -> Tensor:
        return self.table

    def offset(self) -> Tensor | None:
        return None if self.source is None else self.source.offset()


class FrozenWeight(WideBuffers, Quantizer):
    """The fields of a `QuantizedWeight`, but for the codes, which are the layer's own `weight_codes`."""

    has_codes = True
    scale: Tensor
    zero: Tensor | None
    offset: Tensor | None

    def __init__(
        self, trained: Quantizer, bits: Tensor, scale: Tensor, zero: Tensor | None, offset: Tensor | None = None
    ) -> None:
        super().__init__(trained.spec)
        self.gain = trained.gain
        self.bits.copy_(bits)
        self.register_buffer("scale", scale)
        self.register_buffer("zero", zero)
        self.register_buffer("offset", offset)

    @property
    def has_own_forward(self) -> bool:
        return False

    def dequantize(self, codes: Tensor) -> Tensor:
        return dequantized(codes, self.scale, self.zero, self.offset)


class FrozenOffsets(WideBuffers):
    """Holds a layer's `Offsets`, and returns them when called."""

    of_filters: Tensor | None
    of_taps: Tensor | None

    def __init__(self, offsets: Offsets) -> None:
        super().__init__()
        self.window = offsets.window
        self.register_buffer("of_filters", offsets.of_filters, persistent=False)
        self.register_buffer("of_taps", offsets.of_taps, persistent=False)

    def forward(self) -> Offsets:
        return Offsets(self.window, self.of_filters, self.of_taps)
