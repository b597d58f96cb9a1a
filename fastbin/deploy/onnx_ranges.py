"""The 8-bit grids of the tensors that training left in float, and that a QDQ graph must round to be fused.

A runtime's int8 convolution and sum write 8 bits. Where it can, such a tensor takes its grid from the quantizer
that follows, which cuts nothing that the quantizer would keep. Elsewhere the range is that of its BatchNorm's
statistics and of a pass of the export's probe, with a margin.
"""

import numpy as np
import onnx

from fastbin.deploy.check import Call
from fastbin.deploy.onnx_graph import attributes_of
from fastbin.deploy.onnx_sites import BYTE, Grid, Interval, Rounding, Site, Step, Steps, rounding_of
from fastbin.deploy.onnx_weights import Weights
from fastbin.ops.geometry import Geometry

_DEVIATIONS = 8
_MARGIN = 1.25
_AROUND_A_THRESHOLD = 0.05
_HARDSWISH_LEAST = -0.375
HARDSWISH_SLOPE = Interval(-3, 3)
GATE = Grid.spanning(Interval(0, 1))


def hard_sigmoid_slope(node: onnx.NodeProto) -> Interval:
    """The inputs over which it rises from 0 to 1."""
    found = {"alpha": 0.2, "beta": 0.5} | attributes_of(node)
    return Interval(-found["beta"] / found["alpha"], (1 - found["beta"]) / found["alpha"])


def estimated_range(site: Site, output: np.ndarray, codes: np.ndarray) -> Interval:
    """What a convolution's output may reach on real data, given its output and its input's codes on a probe."""
    assert site.rounding is not None and site.weights is not None  # noqa: PT018
    grid, bias = site.rounding.grid, 0 if site.weights.bias is None else site.weights.bias
    # The probe may be weaker than the data, whose reach at the layer's input the grid tells.
    reached = max(int(codes.max()) - int(grid.zero), int(grid.zero) - int(codes.min()), 1)
    gain = _MARGIN * max(grid.largest - int(grid.zero), int(grid.zero)) / reached
    low, high = (bias + gain * (extreme - bias) for extreme in (output.min((0, 2, 3)), output.max((0, 2, 3))))
    if site.norm is not None:
        mean, deviation = site.norm
        low, high = np.minimum(low, mean - _DEVIATIONS * deviation), np.maximum(high, mean + _DEVIATIONS * deviation)
    return Interval(float(low.min()), float(high.max()))


def _refined(grid: Grid) -> Grid:
    """Eight bits whose rounding, by an odd number of steps to each of the grid's, changes none of its codes."""
    factor = (BYTE // grid.largest - 1) | 1
    return Grid(grid.scale / np.float32(factor), np.uint8(int(grid.zero) * factor))


class _Planner:
    def __init__(self, steps: Steps, estimates: dict[str, Interval]) -> None:
        self.steps, self.estimates = steps, estimates
        self.grids: dict[str, Grid] = {}

    def visit(self, step: Step) -> None:
        """Choose the grid of a step's output, if it needs one. Steps come in the order in which they run."""
        if isinstance(step, Site) and step.output in self.estimates:
            needed = self.estimates[step.output].within(self.told_apart(step.output))
            self.grids[step.output] = self._next_grid(step.output) or Grid.spanning(needed)
        elif isinstance(step, onnx.NodeProto) and (grid := self._grid_after(step)) is not None:
            self.grids[step.output[0]] = grid

    def _next_grid(self, name: str) -> Grid | None:
        """The grid of a quantizer that reads the value, if that will do for its other readers too."""
        if (grid := self.steps.only_grid(name)) is not None:
            return _refined(grid)
        roundings = filter(None, map(rounding_of, self.steps.final_readers(name)))
        grids = [rounding.grid for rounding in roundings if rounding.spans_data and rounding.grid.largest == BYTE]
        return max(grids, key=lambda grid: grid.scale, default=None)

    def _grid_after(self, node: onnx.NodeProto) -> Grid | None:
        inputs, output = [self.grids.get(name) for name in node.input], node.output[0]
        readers = self.steps.readers[output]
        others = [each for each in readers if isinstance(each, onnx.NodeProto)]
        if node.op_type == "Add" and all(inputs):
            return self._next_grid(output)
        if inputs and (grid := inputs[0]) is not None:
            if node.op_type == "MaxPool" or self.steps.changes_no_code(node, grid):
                return grid
            if node.op_type == "HardSwish" and others:
                return self._next_grid(output) or Grid.spanning(Interval(_HARDSWISH_LEAST, grid.span.high))
            if node.op_type in ("HardSigmoid", "Sigmoid") and all(self._gates(each, node) for each in readers):
                return GATE
        is_shortcut = any(each.op_type == "Add" and self.estimates.keys() & each.input for each in others)
        return self._next_grid(output) if is_shortcut and len(readers) > 1 else None

    def _gates(self, reader: Step | None, gate: onnx.NodeProto) -> bool:
        """Whether the reader multiplies a rounded tensor by the gate, as squeeze-and-excite does."""
        if not isinstance(reader, onnx.NodeProto) or reader.op_type != "Mul":
            return False
        return any(name in self.grids and name != gate.input[0] for name in reader.input)

    def told_apart(self, name: str) -> Interval:
        """The interval beyond which no reader of a value can tell it from the interval's end."""
        if (grid := self._next_grid(name)) is not None:
            return grid.span
        intervals = [self._told_apart_by(reader, name) for reader in self.steps.readers[name]] or [Interval()]
        return Interval(min(each.low for each in intervals), max(each.high for each in intervals))

    def _told_apart_by(self, reader: Step | None, name: str) -> Interval:
        if isinstance(reader, Site) and reader.rounding is not None:
            if (at := reader.rounding.thresholds) is None:
                return reader.rounding.grid.span
            return Interval(float(at.min()) - _AROUND_A_THRESHOLD, float(at.max()) + _AROUND_A_THRESHOLD)
        if not isinstance(reader, onnx.NodeProto):
            return Interval()
        output = reader.output[0]
        if (bounds := self.steps.clamp_of(reader)) is not None:
            return self.told_apart(output).within(bounds)
        if reader.op_type == "MaxPool":
            return self.told_apart(output)
        if reader.op_type == "HardSwish":
            return HARDSWISH_SLOPE._replace(high=max(self.told_apart(output).high, HARDSWISH_SLOPE.high))
        if reader.op_type == "HardSigmoid":
            return hard_sigmoid_slope(reader)
        if reader.op_type == "Add" and (total := self._next_grid(output)) is not None:
            other = next((x for x in reader.input if x != name), name)
            if (addend := self.grids[other].span if other in self.grids else self.estimates.get(other)) is not None:
                return Interval(total.span.low - addend.high, total.span.high - addend.low)
        return Interval()


def _as_site(conv: onnx.NodeProto, steps: Steps, pixels: Interval) -> Site | None:
    """A float convolution of images, with its input and weights in 8 bits."""
    found, (filters, *bias) = attributes_of(conv), (steps.constant(name) for name in conv.input[1:] if name)
    if filters is None or filters.ndim != 4 or "pads" not in found or any(part is None for part in bias):
        return None
    window = (*found.get("strides", (1, 1)), *found["pads"], *found.get("dilations", (1, 1)), found.get("group", 1))
    rounding = Rounding(Call("", 0), Grid.spanning(pixels), 0, None, True)
    weights = Weights.rounding(filters, next(iter(bias), None))
    return Site(conv.name, conv.input[0], conv.output[0], True, rounding, weights, Geometry(*window))


def round_first_layer(steps: Steps, pixels: Interval) -> dict[str, Interval]:
    """Let a float first convolution run in 8 bits, if 8-bit layers follow whose grids bound its output.

    `pixels` is the range of the graph's one input. The result is what to add to the estimates.
    """
    products = [step for step in steps.all if isinstance(step, Site) and step.has_integer_product]
    if len(steps.inputs) != 1 or not products or products[0].rounding.grid.largest != BYTE:  # type: ignore[union-attr]
        return {}
    conv = steps.only_reader(steps.inputs[0], "Conv")
    if conv is None or not np.isfinite(_Planner(steps, {}).told_apart(conv.output[0])).all():
        return {}
    if (site := _as_site(conv, steps, pixels)) is None:
        return {}
    steps.all = [site if step is conv else step for step in steps.all]
    steps.index()
    return {site.output: Interval()}


def plan_grids(steps: Steps, estimates: dict[str, Interval]) -> dict[str, Grid]:
    """The grid of each value that is to be rounded, given the `estimated_range` of each int8 convolution."""
    planner = _Planner(steps, estimates)
    for step in steps.all:
        planner.visit(step)
    return planner.grids
