"""Quantizers whose results were worked out once, when the model was packed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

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


class FrozenInput(WideBuffers, InputQuantizer):
    """The rule of `trained`, on a grid that no longer moves."""

    table: Tensor

    def __init__(self, trained: InputQuantizer, bits: Tensor, grid: Tensor) -> None:
        super().__init__(trained.spec, len(grid), trained.standardize)
        self.rule, self.bits = trained.rule, bits
        self.register_buffer("table", grid)

    def grid(self) -> Tensor:
        return self.table


class FrozenWeight(WideBuffers, Quantizer):
    """Each filter's scale and the layer's zero point. The codes are the layer's own `weight_codes`."""

    scale: Tensor
    zero: Tensor | None

    def __init__(self, trained: Quantizer, bits: Tensor, scale: Tensor, zero: Tensor | None) -> None:
        super().__init__(trained.spec)
        self.bits, self.gain = bits, trained.gain
        self.register_buffer("scale", scale)
        self.register_buffer("zero", zero)

    def dequantize(self, codes: Tensor) -> Tensor:
        return (codes if self.zero is None else codes - self.zero) * self.scale.view(-1, 1, 1, 1)
