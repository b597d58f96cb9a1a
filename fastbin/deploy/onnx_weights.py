"""A layer's weights and bias as the constants of an ONNX graph."""

from typing import NamedTuple

import numpy as np
import torch
from onnx import TensorProto

from fastbin.deploy.bit_packing import code_levels, pack_bits
from fastbin.deploy.layers import PackedLayer
from fastbin.deploy.onnx_graph import GraphWriter, integers

LARGEST_PAIR = 2**15 - 1
"""Without VNNI, an x86 CPU sums uint8 x int8 products in pairs, and saturates at this."""
_LARGEST_BIAS = 2**30
_SMALLEST_SCALE = 1e-20
_INT8_LEVELS = np.arange(-128, 128, dtype=np.int16)


class Weights(NamedTuple):
    """Whole numbers, and a scale per filter. Under a half-integer zero point they count half steps."""

    steps: np.ndarray
    """int16, as [outputs, inputs, height, width]."""
    scale: np.ndarray
    levels: np.ndarray
    """The values that a step can take, in rising order."""
    bias: np.ndarray | None

    @classmethod
    def of(cls, layer: PackedLayer) -> "Weights":
        frozen = layer.weight_quantizer
        lowest, step = code_levels(int(frozen.bits), frozen.zero is not None)
        levels = (lowest + step * np.arange(2 ** int(frozen.bits))).astype(np.int16)
        steps, scale = layer.weight_codes.numpy().astype(np.int16), frozen.scale.numpy()
        bias = None if layer.product_bias is None else layer.product_bias.detach().numpy()
        if frozen.zero is None:
            return cls(steps, scale, levels, bias)
        doubled_zero = int(2 * frozen.zero)
        return cls(2 * steps - doubled_zero, scale / 2, 2 * levels - doubled_zero, bias)

    @classmethod
    def rounding(cls, filters: np.ndarray, bias: np.ndarray | None) -> "Weights":
        """Float filters in 8 bits."""
        scale = np.maximum(np.abs(filters).max((1, 2, 3)) / 127, _SMALLEST_SCALE)
        return cls(np.rint(filters / scale[:, None, None, None]).astype(np.int16), scale, _INT8_LEVELS, bias)

    def followed_by(self, gain: np.ndarray, shift: np.ndarray) -> "Weights":
        """The weights whose output is this one's times `gain` plus `shift`, both per filter."""
        bias = shift if self.bias is None else self.bias * gain + shift
        return self._replace(scale=(self.scale * gain).astype(np.float32), bias=bias.astype(np.float32))

    @property
    def fits_a_byte(self) -> bool:
        return bool(self.levels[0] >= -128 and self.levels[-1] <= 127)

    def may_saturate(self, largest_code: int) -> bool:
        return 2 * largest_code * int(np.abs(self.levels).max()) > LARGEST_PAIR

    def for_integer_bias(self, input_scale: np.float32, largest_code: int) -> "Weights":
        """The same filters with positive scales, and with a bias in int32 that counts steps of the accumulator.

        Narrow weights are multiplied up to make those steps fine.
        """
        stretch = max(min(127, LARGEST_PAIR // (2 * largest_code)) // int(np.abs(self.levels).max()), 1)
        bias = np.zeros(len(self.scale)) if self.bias is None else self.bias.astype(float)
        scale, steps = self.scale.astype(float) / stretch, self.steps * stretch
        # Beside a bias that would overflow, the weights are next to nothing, and can be made coarser.
        wanted = np.maximum(np.abs(scale), np.maximum(np.abs(bias) / input_scale / _LARGEST_BIAS, _SMALLEST_SCALE))
        wanted = np.where((scale < 0) & (steps.min((1, 2, 3)) == -128), -wanted, wanted)  # int8 has no 128
        steps = np.rint(steps * (scale / wanted)[:, None, None, None]).astype(np.int16)
        candidates = (self.levels * stretch, self.levels[:, None] * [stretch, -stretch], _INT8_LEVELS)
        levels = next(np.unique(each) for each in candidates if np.isin(np.unique(steps), each).all())
        whole_bias = np.rint(bias / (wanted * input_scale)).astype(np.int32)
        return Weights(steps, wanted.astype(np.float32), levels[levels <= 127], whole_bias)

    def stored(self, write: GraphWriter, steps: np.ndarray) -> str:
        """An arrangement of `self.steps`. Up to 4 bits, the file holds several in a byte."""
        dtype = np.int8 if self.fits_a_byte else np.int16
        width = next(bits for bits in (1, 2, 4, 8) if len(self.levels) <= 2**bits)
        if steps.size * width % 8 or (width == 8 and self.fits_a_byte):
            return write.name_of(steps.astype(dtype))
        indices = np.zeros(1 + self.levels[-1] - self.levels[0], np.uint8)
        indices[self.levels - self.levels[0]] = np.arange(len(self.levels))
        packed = pack_bits(torch.from_numpy(indices[steps - self.levels[0]]), width).numpy()
        # Row b of the table is what byte b holds. A runtime folds the look-up when it loads the file.
        table = self.levels.take(np.arange(256)[:, None] >> np.arange(0, 8, width) & 2**width - 1, mode="clip")
        unpacked = write("Gather", table.astype(dtype), write("Cast", packed, to=TensorProto.INT32))
        return write("Reshape", unpacked, integers(*steps.shape))

    def as_floats(self, write: GraphWriter, as_matrix: bool = False) -> str:
        """Their values, which a runtime works out when it loads the file. A matrix is [inputs, outputs]."""
        steps = self.steps[:, :, 0, 0].T if as_matrix else self.steps
        floats = write("Cast", self.stored(write, steps), to=TensorProto.FLOAT)
        return write("Mul", floats, self.scale if as_matrix else self.scale.reshape(-1, 1, 1, 1))
