"""Input codes and weight codes in standard ONNX operators."""

from typing import NamedTuple

import numpy as np
import torch
from onnx import TensorProto

from fastbin.deploy.bit_packing import code_levels, pack_bits
from fastbin.deploy.layers import PackedLayer
from fastbin.deploy.onnx_graph import GraphWriter, Value, integers
from fastbin.ops import rules
from fastbin.quantizers import InputQuantizer


class Codes(NamedTuple):
    """A uint8 tensor from 0 to `largest` that stands for scale * (code - zero)."""

    name: str
    scale: np.float32
    zero: np.uint8
    largest: int


def _is_sign(quantizer: InputQuantizer) -> bool:
    grid = quantizer.grid()
    return rules.is_sign(quantizer.rule) or bool(grid[0, rules.HIGH] - grid[0, rules.LOW] == 2)


def _signs(
    write: GraphWriter, quantizer: InputQuantizer, x: str, channels_first: bool, plus: Value, minus: Value
) -> str:
    # ONNX's Sign gives 0 for 0, and QuantizeLinear has no grid without it.
    threshold = 0 - quantizer.grid()[:, rules.SHIFT].numpy()
    shape = () if len(threshold) == 1 else (-1, 1, 1) if channels_first else (-1,)
    return write("Where", write("GreaterOrEqual", x, threshold.reshape(shape)), plus, minus)


def input_codes(
    write: GraphWriter, quantizer: InputQuantizer, x: str, channels_first: bool, qdq: bool = False
) -> Codes:
    scale, zero, low, high = quantizer.grid()[0, : rules.HIGH + 1].numpy()
    if _is_sign(quantizer):
        return Codes(_signs(write, quantizer, x, channels_first, np.uint8(2), np.uint8(0)), scale, np.uint8(1), 2)
    # ONNX Runtime moves a QuantizeLinear of constants ahead of a MaxPool, which is far slower in uint8.
    would_move = not qdq and x in write.makers and write.makers[x].op_type == "MaxPool"
    name = write("QuantizeLinear", x, write.unfolded(scale) if would_move else scale, np.uint8(zero - low))
    largest = int(high - low)
    if largest < 255:
        name = write("Clip", name, np.uint8(0), np.uint8(largest))
    return Codes(name, scale, np.uint8(zero - low), largest)


def input_steps(write: GraphWriter, quantizer: InputQuantizer, x: str, channels_first: bool) -> str:
    """The quantized input over its scale: whole numbers, as floats."""
    if _is_sign(quantizer):
        return _signs(write, quantizer, x, channels_first, np.float32(1), np.float32(-1))
    codes = input_codes(write, quantizer, x, channels_first)
    # After a DequantizeLinear, ONNX Runtime would round the next layer's float weights to 8 bits.
    return write("Sub", write("Cast", codes.name, to=TensorProto.FLOAT), np.float32(codes.zero))


def input_scale(quantizer: InputQuantizer) -> np.ndarray:
    return quantizer.grid()[0, rules.SCALE].numpy()


def input_values(write: GraphWriter, quantizer: InputQuantizer, x: str, channels_first: bool, qdq: bool) -> str:
    """The quantized input, as floats."""
    scale = input_scale(quantizer)
    if _is_sign(quantizer):
        return _signs(write, quantizer, x, channels_first, scale, -scale)
    if not qdq:
        return write("Mul", input_steps(write, quantizer, x, channels_first), scale)
    codes = input_codes(write, quantizer, x, channels_first, qdq)
    return write("DequantizeLinear", codes.name, codes.scale, codes.zero)


class Weights(NamedTuple):
    """Whole numbers, and a scale per filter. Under a half-integer zero point they count half steps."""

    steps: np.ndarray
    """int16, as [outputs, inputs, height, width]."""
    scale: np.ndarray
    levels: np.ndarray
    """The values that a step can take, in rising order."""

    @classmethod
    def of(cls, layer: PackedLayer) -> "Weights":
        frozen = layer.weight_quantizer
        lowest, step = code_levels(int(frozen.bits), frozen.zero is not None)
        levels = (lowest + step * np.arange(2 ** int(frozen.bits))).astype(np.int16)
        steps, scale = layer.weight_codes.numpy().astype(np.int16), frozen.scale.numpy()
        if frozen.zero is None:
            return cls(steps, scale, levels)
        doubled_zero = int(2 * frozen.zero)
        return cls(2 * steps - doubled_zero, scale / 2, 2 * levels - doubled_zero)

    @property
    def fits_a_byte(self) -> bool:
        return bool(self.levels[0] >= -128 and self.levels[-1] <= 127)

    def stored(self, write: GraphWriter, steps: np.ndarray) -> str:
        """An arrangement of `self.steps`. Up to 4 bits, the file holds several in a byte."""
        dtype = np.int8 if self.fits_a_byte else np.int16
        width = next(bits for bits in (1, 2, 4, 8) if len(self.levels) <= 2**bits)
        if steps.size * width % 8 or (width == 8 and self.fits_a_byte):
            return write.name_of(steps.astype(dtype))
        indices = (steps - self.levels[0]) // (self.levels[1] - self.levels[0])
        packed = pack_bits(torch.from_numpy(indices.astype(np.uint8)), width).numpy()
        # Row b of the table is what byte b holds. A runtime folds the look-up when it loads the file.
        table = self.levels.take(np.arange(256)[:, None] >> np.arange(0, 8, width) & 2**width - 1, mode="clip")
        unpacked = write("Gather", table.astype(dtype), write("Cast", packed, to=TensorProto.INT32))
        return write("Reshape", unpacked, integers(*steps.shape))
