"""A quantized layer in standard ONNX operators, as a product of integers or of floats."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import TensorProto

from fastbin.deploy.layers import PackedLayer
from fastbin.deploy.onnx_codes import Weights, input_codes, input_scale, input_steps, input_values
from fastbin.deploy.onnx_graph import GraphWriter, integers
from fastbin.deploy.onnx_layout import as_computed, channels_first, channels_last
from fastbin.ops.geometry import Geometry

_LARGEST_PAIR = 2**15 - 1
_PROBE_DEPTH = 64


@dataclass(frozen=True)
class Site:
    """One call of a layer. A linear layer has no geometry and no sizes."""

    layer: PackedLayer
    x: str
    geometry: Geometry | None
    size: list[int]
    output_size: list[int]
    gain: np.ndarray
    """Per filter, of a BatchNorm that is folded in; otherwise 1."""
    bias: np.ndarray | None
    """What is added after the gain."""


class ProductWriter:
    def __init__(self, write: GraphWriter, qdq: bool) -> None:
        self.write, self.qdq = write, qdq

    def __call__(self, site: Site) -> None:
        weights = Weights.of(site.layer)
        weights = weights._replace(scale=(weights.scale * site.gain).astype(np.float32))
        is_dense = getattr(site.layer, "groups", 1) == 1  # grouped convolutions are faster in float
        if site.layer.input_quantizer is not None and is_dense and weights.fits_a_byte and not self.qdq:
            self._integer_product(site, weights)
        elif site.geometry is None:
            self._float_matrix_product(site, weights)
        else:
            self._float_convolution(site, weights)

    def _biased(self, y: str, site: Site, *shape: int) -> str:
        """ONNX Runtime would merge an Add into a product of DequantizeLinears, and round the bias to its grid."""
        return y if site.bias is None else self.write("Sub", y, -site.bias.astype(np.float32).reshape(-1, *shape))

    def _float_matrix_product(self, site: Site, weights: Weights) -> None:
        write, quantizer = self.write, site.layer.input_quantizer
        x = site.x if quantizer is None else input_values(write, quantizer, site.x, False, self.qdq)
        # With DequantizeLinear on the weights alone, ONNX Runtime would round the float input to 8 bits.
        matrix = self._float_weights(weights, weights.steps[:, :, 0, 0].T, 1, self.qdq and quantizer is not None)
        self._biased(write("MatMul", x, matrix), site)

    def _float_convolution(self, site: Site, weights: Weights) -> None:
        assert site.geometry is not None
        write, quantizer, geometry, x = self.write, site.layer.input_quantizer, site.geometry, site.x
        if quantizer is not None and self.qdq:
            x = input_values(write, quantizer, x, True, self.qdq)
        elif quantizer is not None:
            x, is_first = as_computed(write, x)
            x = input_steps(write, quantizer, x, is_first)
            x = x if is_first else channels_first(write, x)
            weights = weights._replace(scale=weights.scale * input_scale(quantizer))
        inner_bias = [] if site.bias is None or self.qdq else [site.bias.astype(np.float32)]
        y = write(
            "Conv", x, self._float_weights(weights, weights.steps, 0, self.qdq), *inner_bias, group=geometry.groups,
            kernel_shape=weights.steps.shape[2:], strides=geometry[:2], pads=geometry[2:6], dilations=geometry[6:8],
        )  # fmt: skip
        if self.qdq:
            self._biased(y, site, 1, 1)

    def _float_weights(self, weights: Weights, steps: np.ndarray, axis: int, dequantize: bool) -> str:
        if dequantize and weights.fits_a_byte:
            unsigned = (steps + 128).astype(np.uint8)  # these cannot saturate an integer kernel
            zero = np.full(len(weights.scale), 128, np.uint8)
            return self.write("DequantizeLinear", unsigned, weights.scale, zero, axis=axis)
        floats = self.write("Cast", weights.stored(self.write, steps), to=TensorProto.FLOAT)
        return self.write("Mul", floats, weights.scale.reshape(-1, *[1] * (steps.ndim - 1 - axis)))

    def _integer_product(self, site: Site, weights: Weights) -> None:
        """A matrix product of patches. QLinearConv would round the output, which training did not."""
        write = self.write
        assert site.layer.input_quantizer is not None
        x, is_first = (site.x, False) if site.geometry is None else as_computed(write, site.x)
        codes = input_codes(write, site.layer.input_quantizer, x, is_first)
        pixels = channels_last(write, codes.name) if is_first else codes.name
        rows = pixels if site.geometry is None else self._patches(site, pixels, codes.zero)
        matrix = weights.stored(write, weights.steps.transpose(2, 3, 1, 0).reshape(-1, len(weights.scale)))

        def signed() -> str:
            return write("MatMulInteger", rows, matrix, codes.zero, np.int8(0))

        def unsigned() -> str:
            shifted = write("Add", write("Cast", matrix, to=TensorProto.INT32), np.int32(128))
            return write("MatMulInteger", rows, write("Cast", shifted, to=TensorProto.UINT8), codes.zero, np.uint8(128))

        may_saturate = 2 * codes.largest * int(np.abs(weights.levels).max()) > _LARGEST_PAIR
        sums = write.choose(self._signed_is_exact, signed, unsigned) if may_saturate else signed()
        # ONNX Runtime does all of this in the product's kernel, provided that the scale is itself a Mul.
        y = write("Mul", write("Cast", sums, to=TensorProto.FLOAT), write.unfolded(weights.scale * codes.scale))
        if site.bias is not None:
            y = write("Add", y, site.bias.astype(np.float32))
        if site.geometry is not None:
            channels_first(write, y)

    @cached_property
    def _signed_is_exact(self) -> str:
        """Ask the machine that loads the file, which folds the answer away.

        ONNX Runtime's uint8 x int8 kernels are its fast ones, but saturate on x86 CPUs without VNNI.
        """
        rows, columns = np.full((4, _PROBE_DEPTH), 255, np.uint8), np.full((_PROBE_DEPTH, 16), 127, np.int8)
        least = self.write("ReduceMin", self.write("MatMulInteger", rows, columns), keepdims=0)
        return self.write("Equal", least, np.int32(_PROBE_DEPTH * 255 * 127))

    def _patches(self, site: Site, pixels: str, zero: np.uint8) -> str:
        """[images, height, width, taps * channels]."""
        assert site.geometry is not None
        write, geometry = self.write, site.geometry
        _, channels, *window = site.layer.weight_codes.shape
        top, left, bottom, right = padding = geometry[2:6]
        if any(padding):
            pixels = write("Pad", pixels, integers(0, top, left, 0, 0, bottom, right, 0), zero)
        elif window == [1, 1] and site.size == site.output_size:
            return pixels
        rows, columns = (
            np.arange(site.output_size[axis])[:, None] * geometry[axis] + np.arange(window[axis]) * geometry[6 + axis]
            for axis in (0, 1)
        )
        row_starts = rows * (site.size[1] + left + right)
        taps = write("Add", row_starts[:, None, :, None].astype(np.int32), columns[:, None, :].astype(np.int32))
        padded_pixels = (site.size[0] + top + bottom) * (site.size[1] + left + right)
        gathered = write("Gather", write("Reshape", pixels, integers(0, padded_pixels, channels)), taps, axis=1)
        return write("Reshape", gathered, integers(0, *site.output_size, window[0] * window[1] * channels))
