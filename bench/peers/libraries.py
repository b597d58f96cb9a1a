"""The wNaM peer on the arithmetic of other libraries.

Each takes the library's innermost op and none of its layer machinery. That is its fastest configuration,
and the only one with wNaM's levels and ranges. They round in the dtype of their input, as their users get it.
"""

from importlib.util import find_spec

import torch
from torch import Tensor, nn

from bench.peers.minmax import Rounding
from bench.peers.ssql import SMALLEST_SCALE


class LibraryRounding(Rounding):
    package: str

    def weight_scale(self, weight: Tensor) -> Tensor:
        largest = weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True)
        return (largest * (2 / self.levels)).clamp(min=SMALLEST_SCALE)

    def scale_and_zero(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        scale = ((high - low) / self.levels).clamp(min=SMALLEST_SCALE)
        return scale, -(low / scale).round()


class FusedFakeQuantize(LibraryRounding):
    """PyTorch's kernel that writes the values and a mask in one pass.

    Its per-channel op checks the zero points on the host, so weights are divided by their scale and take
    the per-tensor one: the step then never waits, and can be captured.
    """

    package = "torch"
    one: Tensor
    zero: Tensor
    enabled: Tensor

    def __init__(self, bits: int) -> None:
        super().__init__(bits)
        self.register_buffer("one", torch.ones(()), persistent=False)
        self.register_buffer("zero", torch.zeros((), dtype=torch.int32), persistent=False)
        self.register_buffer("enabled", torch.ones((), dtype=torch.int64), persistent=False)

    def _round(self, x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int) -> Tensor:
        fused = torch._fake_quantize_per_tensor_affine_cachemask_tensor_qparams
        return fused(x, scale.float(), zero, self.enabled, low, high)[0]

    def weight(self, weight: Tensor) -> Tensor:
        scale, half = self.weight_scale(weight), 2 ** (self.bits - 1)
        return self._round(weight / scale, self.one, self.zero, -half, half - 1) * scale

    def activation(self, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
        scale, zero = self.scale_and_zero(low, high)
        return self._round(x, scale, zero.int(), 0, 2**self.bits - 1)


class Brevitas(LibraryRounding):
    package = "brevitas"
    width: Tensor
    zero: Tensor

    def __init__(self, bits: int) -> None:
        from brevitas.core.quant import IntQuant

        super().__init__(bits)
        self.signed, self.unsigned = (IntQuant(False, signed, nn.Identity()) for signed in (True, False))
        self.register_buffer("width", torch.tensor(float(bits)), persistent=False)
        self.register_buffer("zero", torch.zeros(()), persistent=False)

    def weight(self, weight: Tensor) -> Tensor:
        return self.signed(self.weight_scale(weight), self.zero, self.width, weight)

    def activation(self, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
        return self.unsigned(*self.scale_and_zero(low, high), self.width, x)


class Torchao(LibraryRounding):
    """The op under torchao's QAT layers, which are linear ones only. It takes no float64."""

    package = "torchao"
    layers = (nn.Linear,)

    def __init__(self, bits: int) -> None:
        from torchao.quantization.quant_primitives import _fake_quantize_affine

        super().__init__(bits)
        self.round = _fake_quantize_affine

    def weight(self, weight: Tensor) -> Tensor:
        scale, half = self.weight_scale(weight), 2 ** (self.bits - 1)
        zero = torch.zeros_like(scale)
        return self.round(weight, (1, weight.shape[1]), scale, zero, torch.int32, -half, half - 1)

    def activation(self, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
        scale, zero = (value.to(x.dtype) for value in self.scale_and_zero(low, high))
        return self.round(x, tuple(x.shape), scale, zero, torch.int32, 0, 2**self.bits - 1)


LIBRARIES: dict[str, type[LibraryRounding]] = {
    "fused fake-quantize": FusedFakeQuantize,
    "Brevitas": Brevitas,
    "torchao": Torchao,
}


def installed_libraries(layer: type) -> dict[str, type[LibraryRounding]]:
    """Those that are installed and serve this kind of layer."""
    return {name: kind for name, kind in LIBRARIES.items() if layer in kind.layers and find_spec(kind.package)}
