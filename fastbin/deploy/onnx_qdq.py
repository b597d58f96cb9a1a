"""The QDQ form of a graph: float operators between QuantizeLinear and DequantizeLinear, which runtimes fuse."""

import numpy as np
import onnx

from fastbin.deploy.onnx_codes import Codes, FormWriter
from fastbin.deploy.onnx_layout import write_float_node
from fastbin.deploy.onnx_ranges import GATE, HARDSWISH_SLOPE, hard_sigmoid_slope
from fastbin.deploy.onnx_sites import BYTE, Grid, Interval, Site, Steps

# ONNX Runtime carries a DequantizeLinear through the rearrangements, and rounds the float weights of a product.
_MUST_SEE_FLOATS = {
    *("Conv", "ConvTranspose", "Gemm", "MatMul"),
    *("Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Slice"),
}


class QdqForm(FormWriter):
    """`grids` names the values that are rounded to 8 bits beyond what training rounded."""

    def __init__(self, steps: Steps, grids: dict[str, Grid]) -> None:
        super().__init__(steps)
        self.grids = grids

    def write_node(self, node: onnx.NodeProto) -> None:
        write, x, output = self.write, next(iter(node.input), ""), node.output[0]
        if node.op_type == "HardSigmoid" and x in self.rounded and output in self.grids:
            self.write_rounded(self._hard_gate(x, hard_sigmoid_slope(node)), output)
            return
        if node.op_type == "HardSwish" and x in self.rounded:
            write("Mul", x, self.dequantized(self._hard_gate(x, HARDSWISH_SLOPE)))
            write.rename_last(output)
        else:
            own = onnx.NodeProto()
            own.CopyFrom(node)
            if node.op_type in _MUST_SEE_FLOATS:
                own.input[0] = self._as_floats(x)
            write_float_node(write, own, self.steps, may_transpose=False)
        self._round(output)

    def _hard_gate(self, x: str, slope: Interval) -> Codes:
        """A hard sigmoid as a sum whose rounding saturates: runtimes have that in 8 bits, and not the function."""
        shift = self.write("DequantizeLinear", np.uint8(1), np.float32(-slope.low), np.uint8(0))
        step = np.float32((slope.high - slope.low) / BYTE)
        return Codes(self.write("QuantizeLinear", self.write("Add", x, shift), step, GATE.zero), GATE)

    def write_site(self, site: Site) -> None:
        write = self.write
        if site.rounding is None:
            self.write_float_product(site, self._as_floats(site.x))
        elif not site.has_integer_product:
            values = self._hidden(self.dequantized(codes := self._input_codes(site)), codes.grid)
            if site.weights is not None:
                self.write_float_product(site, values)
        elif site.geometry is None:
            self._matrix_product(site, self._input_codes(site))
        else:
            self._convolution(site, self._input_codes(site))
        write.rename_last(site.output)
        self._round(site.output)

    def _round(self, name: str) -> None:
        """Put the rounding of the value that was written last in its place, if it has one."""
        if (grid := self.grids.get(name)) is not None:
            self.write.rename_last(exact := f"{name}/exact")
            self.write_rounded(self._quantized(exact, grid), name)

    def _quantized(self, x: str, grid: Grid) -> Codes:
        maker = self.write.makers.get(x)
        # ONNX Runtime would round ahead of a float MaxPool, and then pool in a layout in which uint8 is slow.
        if maker is not None and maker.op_type == "MaxPool" and maker.input[0] not in self.rounded:
            x = self._hidden(x, grid)
        return Codes(self.write("QuantizeLinear", x, grid.scale, grid.zero), grid)

    def _hidden(self, values: str, grid: Grid) -> str:
        """The same values, of which a runtime no longer knows that they came from codes."""
        return self.write("Min", values, np.float32(grid.span.high + grid.scale))

    def _as_floats(self, x: str) -> str:
        return self._hidden(x, self.rounded[x].grid) if x in self.rounded else x

    def _input_codes(self, site: Site) -> Codes:
        assert site.rounding is not None
        write, rounding, grid = self.write, site.rounding, site.rounding.grid
        if rounding.thresholds is not None:
            return self.note(rounding, Codes(self.sign_codes(rounding, site.x, site.is_image), grid))
        if site.x in self.rounded and self.rounded[site.x].grid == grid:
            return self.note(rounding, self.rounded[site.x])
        # ONNX Runtime would merge two roundings in a row into one of another scale, which the bias does not have.
        x = self._as_floats(site.x) if grid.largest == BYTE else write("Clip", site.x, *map(np.float32, grid.span))
        return self.note(rounding, self._quantized(x, grid))

    def _per_filter(self, whole: np.ndarray, scale: np.ndarray, axis: int = 0) -> str:
        """Where ONNX Runtime makes int8 constants unsigned, it fails on any that two nodes read."""
        steps, zero = map(self.write.unshared, (whole, np.zeros(len(scale), whole.dtype)))
        return self.write("DequantizeLinear", steps, scale, zero, axis=axis)

    def _convolution(self, site: Site, codes: Codes) -> None:
        assert site.weights is not None
        weights = site.weights.for_integer_bias(codes.grid.scale, codes.grid.largest)
        assert weights.bias is not None
        filters = self._per_filter(weights.steps.astype(np.int8), weights.scale)
        bias = self._per_filter(weights.bias, weights.scale * codes.grid.scale)
        self.write("Conv", self.dequantized(codes), filters, bias, **site.window())

    def _matrix_product(self, site: Site, codes: Codes) -> None:
        assert site.weights is not None
        weights = site.weights._replace(bias=None).for_integer_bias(codes.grid.scale, codes.grid.largest)
        matrix = self._per_filter(weights.steps[:, :, 0, 0].T.astype(np.int8), weights.scale, axis=1)
        y = self.write("MatMul", self.dequantized(codes), matrix)
        if site.weights.bias is not None:
            self.write("Sub", y, -site.weights.bias)  # with an Add, ONNX Runtime would make a Gemm, and run it in float
