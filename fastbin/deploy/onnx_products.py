"""A quantized layer in standard ONNX operators, in three forms."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import TensorProto

from fastbin.deploy.layers import PackedLayer
from fastbin.deploy.onnx_codes import Codes, Weights, input_codes, input_values
from fastbin.deploy.onnx_graph import GraphWriter, Value, integers
from fastbin.ops.geometry import Geometry

_LARGEST_PAIR = 2**15 - 1
_PROBE_DEPTH = 64


@dataclass(frozen=True)
class Site:
    """One call of a layer. A linear layer has no geometry and no sizes."""

    layer: PackedLayer
    x: str
    rank: int
    geometry: Geometry | None
    size: list[int]
    output_size: list[int]
    gain: np.ndarray
    """Per filter, of a BatchNorm that is folded in; otherwise 1."""
    bias: np.ndarray | None
    """What is added after the gain."""


def multiplies_integers(layer: PackedLayer) -> bool:
    """Whether a dense product of bytes does its job. Grouped convolutions are faster in float."""
    return (
        layer.input_quantizer is not None
        and getattr(layer, "groups", 1) == 1
        and Weights.of(layer).fits_a_byte
    )


class ProductWriter:
    def __init__(self, write: GraphWriter, qdq: bool) -> None:
        self.write, self.qdq = write, qdq

    def __call__(self, site: Site) -> None:
        if multiplies_integers(site.layer) and not self.qdq:
            self._integer_product(site)
        else:
            self._float_product(site)

    def _float_product(self, site: Site) -> None:
        write, weights, quantizer = self.write, Weights.of(site.layer), site.layer.input_quantizer
        x = site.x if quantizer is None else input_values(write, quantizer, site.x, site.rank, self.qdq)
        scale = (weights.scale * site.gain).astype(np.float32)
        bias = [] if site.bias is None else [site.bias.astype(np.float32)]
        if (geometry := site.geometry) is None:
            y = write("MatMul", x, self._float_weights(weights, weights.steps[:, :, 0, 0].T, scale, axis=1))
            write("Add", y, *bias) if bias else write("Identity", y)
            return
        write(
            "Conv", x, self._float_weights(weights, weights.steps, scale, axis=0), *bias,
            kernel_shape=weights.steps.shape[2:], strides=geometry[:2], pads=geometry[2:6], dilations=geometry[6:8],
            group=geometry.groups,
        )  # fmt: skip

    def _float_weights(self, weights: Weights, steps: np.ndarray, scale: np.ndarray, axis: int) -> str:
        if self.qdq and weights.fits_a_byte:
            # Scales must be positive here. Unsigned weights cannot saturate an integer kernel.
            positive = np.maximum(np.abs(scale), np.finfo(np.float32).tiny)
            signed = steps * np.sign(scale).astype(np.int16).reshape(-1, *[1] * (steps.ndim - 1 - axis))
            if signed.max() <= 127:
                zero = np.full(len(scale), 128, np.uint8)
                return self.write(
                    "DequantizeLinear", (signed + 128).astype(np.uint8), positive, zero, axis=axis
                )
        floats = self.write("Cast", weights.stored(self.write, steps), to=TensorProto.FLOAT)
        return self.write("Mul", floats, scale.reshape(-1, *[1] * (steps.ndim - 1 - axis)))

    def _integer_product(self, site: Site) -> None:
        """A matrix product of patches. QLinearConv would round the output, which training did not."""
        write, weights = self.write, Weights.of(site.layer)
        assert site.layer.input_quantizer is not None
        codes = input_codes(write, site.layer.input_quantizer, site.x, site.rank)
        rows = codes.name if site.geometry is None else self._patches(site, codes)
        matrix = weights.stored(write, weights.steps.transpose(2, 3, 1, 0).reshape(-1, len(weights.scale)))
        scale = (weights.scale * site.gain).astype(np.float32)

        def product(stored: Value, zero: np.generic) -> str:
            left = write("DequantizeLinear", rows, codes.scale, codes.zero)
            right = write("DequantizeLinear", stored, scale, np.full(len(scale), zero), axis=1)
            return write("MatMul", left, right)

        def signed() -> str:
            return product(matrix, np.int8(0))

        def unsigned() -> str:
            shifted = write("Add", write("Cast", matrix, to=TensorProto.INT32), np.int32(128))
            return product(write("Cast", shifted, to=TensorProto.UINT8), np.uint8(128))

        may_saturate = 2 * codes.largest * int(np.abs(weights.levels).max()) > _LARGEST_PAIR
        y = write.choose(self._signed_is_exact, signed, unsigned) if may_saturate else signed()
        if site.bias is not None:
            y = write("Add", y, site.bias.astype(np.float32))
        if site.geometry is not None:
            write("Transpose", y, perm=[0, 3, 1, 2])

    @cached_property
    def _signed_is_exact(self) -> str:
        """Ask the machine that loads the file, which folds the answer away.

        ONNX Runtime's uint8 x int8 kernels are its fast ones, but saturate on x86 CPUs without VNNI.
        """
        rows, columns = np.full((4, _PROBE_DEPTH), 255, np.uint8), np.full((_PROBE_DEPTH, 16), 127, np.int8)
        least = self.write("ReduceMin", self.write("MatMulInteger", rows, columns), keepdims=0)
        return self.write("Equal", least, np.int32(_PROBE_DEPTH * 255 * 127))

    def _patches(self, site: Site, codes: Codes) -> str:
        """[images, height, width, taps * channels]. A runtime cancels the transposes between layers."""
        assert site.geometry is not None
        write, geometry = self.write, site.geometry
        _, channels, *window = site.layer.weight_codes.shape
        pixels = write("Transpose", codes.name, perm=[0, 2, 3, 1])
        top, left, bottom, right = padding = geometry[2:6]
        if any(padding):
            pixels = write("Pad", pixels, integers(0, top, left, 0, 0, bottom, right, 0), codes.zero)
        elif window == [1, 1] and site.size == site.output_size:
            return pixels
        rows, columns = (
            np.arange(site.output_size[axis])[:, None] * geometry[axis]
            + np.arange(window[axis]) * geometry[6 + axis]
            for axis in (0, 1)
        )
        row_starts = rows * (site.size[1] + left + right)
        taps = write(
            "Add", row_starts[:, None, :, None].astype(np.int32), columns[:, None, :].astype(np.int32)
        )
        padded_pixels = (site.size[0] + top + bottom) * (site.size[1] + left + right)
        gathered = write(
            "Gather", write("Reshape", pixels, integers(0, padded_pixels, channels)), taps, axis=1
        )
        return write("Reshape", gathered, integers(0, *site.output_size, window[0] * window[1] * channels))
