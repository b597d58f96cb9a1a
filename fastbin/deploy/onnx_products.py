"""The default form of a graph: integer operators that give the accumulators of training, for ONNX Runtime."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
import onnx
from onnx import TensorProto

from fastbin.deploy.onnx_codes import Codes, FormWriter
from fastbin.deploy.onnx_graph import integers
from fastbin.deploy.onnx_layout import as_computed, channels_first, channels_last, write_float_node
from fastbin.deploy.onnx_sites import Grid, Site
from fastbin.deploy.onnx_weights import Weights

_PROBE_DEPTH = 64
_FEWEST_REQUANTIZED = 2**16  # elements of an image's tensor; smaller ones cost little in float
_COARSEST_BIAS = 1 / 32  # of a step of the next codes


class IntegerForm(FormWriter):
    """Products are matrix products of patches with float outputs, and activations stay channels-last."""

    def write_node(self, node: onnx.NodeProto) -> None:
        write_float_node(self.write, node, self.steps)

    def write_site(self, site: Site) -> None:
        write = self.write
        if site.rounding is None:
            self.write_float_product(site, site.x)
            write.rename_last(site.output)
            return
        codes = self._input_codes(site)
        if (grid := self._grid_to_emit(site)) is not None:
            self.write_rounded(self._requantized_convolution(site, codes, grid), site.output)
            return
        if site.has_integer_product and not site.is_grouped:  # grouped convolutions are faster in float
            self._integer_product(site, codes)
        else:
            x = self.steps_of(codes)
            x = channels_first(write, x) if codes.is_channels_last else x
            if site.weights is None:
                write("Mul", x, codes.grid.scale)
            else:
                self.write_float_product(site, x, codes.grid.scale)
        write.rename_last(site.output)

    def _input_codes(self, site: Site) -> Codes:
        assert site.rounding is not None
        write, rounding, grid = self.write, site.rounding, site.rounding.grid
        if site.x in self.rounded and self.rounded[site.x].grid == grid:
            return self.note(rounding, self.rounded[site.x])
        x, is_first = as_computed(write, site.x) if site.is_image else (site.x, False)
        if rounding.thresholds is not None:
            name = self.sign_codes(rounding, x, is_first)
        else:
            # ONNX Runtime moves a QuantizeLinear of constants ahead of a MaxPool, which is far slower in uint8.
            would_move = x in write.makers and write.makers[x].op_type == "MaxPool"
            name = write("QuantizeLinear", x, write.unfolded(grid.scale) if would_move else grid.scale, grid.zero)
            name = self.clipped_codes(name, grid)
        return self.note(rounding, Codes(name, grid, site.is_image and not is_first))

    def _grid_to_emit(self, site: Site) -> Grid | None:
        """The next layer's grid, if this one should go straight from codes to codes.

        That rounds the bias to a step of the accumulator, so it is kept for where floats would cost more than the
        integer products save: the large tensors on either side of a depthwise layer.
        """
        grid = self.steps.only_grid(site.output)
        if grid is None or site.geometry is None or not site.has_integer_product:
            return None
        assert site.rounding is not None and site.weights is not None  # noqa: PT018
        if not site.is_grouped:
            readers = self.steps.final_readers(site.output)
            if not all(isinstance(each, Site) and each.is_grouped and self._grid_to_emit(each) for each in readers):
                return None
        elif len(site.weights.scale) * math.prod(site.size) < _FEWEST_REQUANTIZED:
            return None
        own = site.rounding.grid
        step = np.median(np.abs(site.weights.for_integer_bias(own.scale, own.largest).scale)) * own.scale
        return grid if step <= _COARSEST_BIAS * grid.scale else None

    def _requantized_convolution(self, site: Site, codes: Codes, grid: Grid) -> Codes:
        assert site.weights is not None
        write, own = self.write, codes.grid
        weights = site.weights.for_integer_bias(own.scale, own.largest)
        x = channels_first(write, codes.name) if codes.is_channels_last else codes.name

        def convolution(filters: str, zero: np.generic) -> str:
            assert weights.bias is not None
            operands = x, own.scale, own.zero, filters, weights.scale, zero, grid.scale, grid.zero, weights.bias
            return write("QLinearConv", *operands, **site.window())

        name = self._without_saturation(convolution, weights, weights.steps, own, TensorProto.UINT8)
        name = self.clipped_codes(channels_last(write, name), grid)
        return Codes(name, grid, True, float(np.abs(weights.scale).max() * own.scale / 2))

    def dequantized(self, codes: Codes) -> str:
        return channels_first(self.write, self.write("Mul", self.steps_of(codes), codes.grid.scale))

    def _integer_product(self, site: Site, codes: Codes) -> None:
        """QLinearConv would round the output, which training did not."""
        assert site.weights is not None
        write, weights, rows = self.write, site.weights, codes.name
        if site.geometry is not None:
            rows = self._patches(site, rows if codes.is_channels_last else channels_last(write, rows), codes.grid.zero)
        matrix = weights.steps.transpose(2, 3, 1, 0).reshape(-1, len(weights.scale))

        def product(filters: str, zero: np.generic) -> str:
            return write("MatMulInteger", rows, filters, codes.grid.zero, zero)

        sums = self._without_saturation(product, weights, matrix, codes.grid, TensorProto.INT32)
        # ONNX Runtime does all of this in the product's kernel, provided that the scale is itself a Mul.
        y = write("Mul", write("Cast", sums, to=TensorProto.FLOAT), write.unfolded(weights.scale * codes.grid.scale))
        if weights.bias is not None:
            y = write("Add", y, weights.bias)
        if site.geometry is not None:
            channels_first(write, y)

    def _without_saturation(
        self, product: Callable[[str, np.generic], str], weights: Weights, steps: np.ndarray, grid: Grid, dtype: int
    ) -> str:
        """The `product` of filters and their zero point, in int8 where that is exact and otherwise in uint8."""
        write, filters = self.write, weights.stored(self.write, steps)

        def signed() -> str:
            return product(filters, np.int8(0))

        def unsigned() -> str:
            shifted = write("Add", write("Cast", filters, to=TensorProto.INT32), np.int32(128))
            return product(write("Cast", shifted, to=TensorProto.UINT8), np.uint8(128))

        if not weights.may_saturate(grid.largest):
            return signed()
        return write.choose(self._signed_is_exact, signed, unsigned, dtype)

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
        assert site.geometry is not None and site.weights is not None  # noqa: PT018
        write, window = self.write, site.window()
        _, channels, *taps = site.weights.steps.shape
        top, left, bottom, right = window["pads"]
        if any(window["pads"]):
            pixels = write("Pad", pixels, integers(0, top, left, 0, 0, bottom, right, 0), zero)
        elif taps == [1, 1] and site.size == site.output_size:
            return pixels
        axes = zip(site.output_size, window["strides"], taps, window["dilations"], strict=True)
        rows, columns = (np.arange(size)[:, None] * stride + np.arange(n) * gap for size, stride, n, gap in axes)
        height, width = site.size[0] + top + bottom, site.size[1] + left + right
        places = write("Add", (rows * width)[:, None, :, None].astype(np.int32), columns[:, None, :].astype(np.int32))
        gathered = write("Gather", write("Reshape", pixels, integers(0, height * width, channels)), places, axis=1)
        return write("Reshape", gathered, integers(0, *site.output_size, math.prod(taps) * channels))
