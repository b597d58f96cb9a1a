"""What both forms of a graph share: input codes, choices, and products that stay in float."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto

from fastbin.deploy.check import Call
from fastbin.deploy.onnx_graph import GraphWriter
from fastbin.deploy.onnx_sites import BYTE, ChoiceSite, Grid, Rounding, Site, Steps


class Codes(NamedTuple):
    """A uint8 tensor in the graph, and what it stands for."""

    name: str
    grid: Grid
    is_channels_last: bool = False
    slack: float = 0.0
    """How far the value was moved on purpose before it was rounded."""


class Decided(NamedTuple):
    """Where a graph holds the result of a decision, and what to add to get the quantizer's own codes."""

    name: str
    lowest: int = 0
    is_channels_last: bool = False
    slack: float = 0.0


class FormWriter:
    """Writes the steps of a traced graph in standard operators. Each value keeps its name, layout and type."""

    def __init__(self, steps: Steps) -> None:
        self.steps, self.write = steps, GraphWriter()
        self.decided: dict[Call, Decided] = {}
        self.rounded: dict[str, Codes] = {}
        """The values that were made from codes."""

    def write_all(self) -> None:
        for step in self.steps.all:
            if isinstance(step, ChoiceSite):
                self.write.scope = step.call.module
                if step.module is None:
                    self.write("Identity", *step.node.input)
                else:
                    step.module.write_onnx(self.write, *step.node.input)
                self.write.rename_last(step.node.output[0])
                self.decided[step.call] = Decided(step.node.output[0])
            elif isinstance(step, Site):
                self.write.scope = step.scope
                self.write_site(step)
            elif self._changes_no_code(step):
                self.write_rounded(self.rounded[step.input[0]], step.output[0])
            else:
                self.write_node(step)

    def write_site(self, site: Site) -> None:
        raise NotImplementedError

    def write_node(self, node: onnx.NodeProto) -> None:
        raise NotImplementedError

    def _changes_no_code(self, node: onnx.NodeProto) -> bool:
        codes = self.rounded.get(next(iter(node.input), ""))
        return codes is not None and self.steps.changes_no_code(node, codes.grid)

    def dequantized(self, codes: Codes) -> str:
        return self.write("DequantizeLinear", codes.name, codes.grid.scale, codes.grid.zero)

    def write_rounded(self, codes: Codes, output: str) -> None:
        """Write the values of these codes as `output`. A quantizer with their grid will read the codes."""
        self.dequantized(codes)
        self.write.rename_last(output)
        self.rounded[output] = codes

    def note(self, rounding: Rounding, codes: Codes) -> Codes:
        """Tell the check where a quantizer's codes are, and return them."""
        self.decided[rounding.call] = Decided(codes.name, rounding.lowest, codes.is_channels_last, codes.slack)
        return codes

    def sign_codes(self, rounding: Rounding, x: str, channels_first: bool) -> str:
        """ONNX's Sign gives 0 for 0, and QuantizeLinear has no grid without it."""
        assert rounding.thresholds is not None
        shape = () if len(rounding.thresholds) == 1 else (-1, 1, 1) if channels_first else (-1,)
        is_plus = self.write("GreaterOrEqual", x, rounding.thresholds.reshape(shape))
        return self.write("Where", is_plus, np.uint8(2), np.uint8(0))

    def clipped_codes(self, name: str, grid: Grid) -> str:
        return name if grid.largest == BYTE else self.write("Clip", name, np.uint8(0), np.uint8(grid.largest))

    def steps_of(self, codes: Codes) -> str:
        """Values over their scale. After a DequantizeLinear, ONNX Runtime would round float weights to 8 bits."""
        floats = self.write("Cast", codes.name, to=TensorProto.FLOAT)
        return self.write("Sub", floats, np.float32(codes.grid.zero)) if codes.grid.zero else floats

    def write_float_product(self, site: Site, x: str, input_scale: float | np.floating = 1.0) -> None:
        """Write the site's layer in floats, for an input of `input_scale` times x."""
        assert site.weights is not None
        weights = site.weights._replace(scale=site.weights.scale * np.float32(input_scale))
        bias = [] if weights.bias is None else [weights.bias]
        if site.geometry is not None:
            self.write("Conv", x, weights.as_floats(self.write), *bias, **site.window())
            return
        y = self.write("MatMul", x, weights.as_floats(self.write, as_matrix=True))
        if bias:
            self.write("Add", y, *bias)
