"""A traced graph as a list of steps: its float nodes, and a site for each marker."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import onnx
from onnx import numpy_helper
from torch import nn

from fastbin.deploy.check import Call
from fastbin.deploy.onnx_graph import attributes_of, inputs_of
from fastbin.deploy.onnx_trace import CHOICE, MARKER_DOMAIN, RESULT, VALUES
from fastbin.deploy.onnx_weights import Weights
from fastbin.ops import rules
from fastbin.ops.geometry import Geometry
from fastbin.quantizers import InputQuantizer

BYTE = 255
_KEEP_ORDER = ("Relu", "Clip", "MaxPool", "Reshape", "Flatten")  # rounding before these is rounding after them


class Interval(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    def within(self, other: "Interval") -> "Interval":
        """Both ends clamped to the other interval."""
        return Interval(*(min(max(end, other.low), other.high) for end in self))


class Grid(NamedTuple):
    """Codes from 0 to `largest` that stand for scale * (code - zero)."""

    scale: np.float32
    zero: np.uint8
    largest: int = BYTE

    @classmethod
    def spanning(cls, values: Interval) -> Self:
        """The finest 8-bit grid that holds these values and 0."""
        low, high = min(values.low, 0), max(values.high, 0)
        scale = max((high - low) / BYTE, rules.SMALLEST_SCALE)
        return cls(np.float32(scale), np.uint8(round(-low / scale)))

    @property
    def span(self) -> Interval:
        return Interval(float(self.scale) * -int(self.zero), float(self.scale) * (self.largest - int(self.zero)))


class Rounding(NamedTuple):
    """What one call of an input quantizer does."""

    call: Call
    grid: Grid
    lowest: int
    """The quantizer's own code for the grid's code 0."""
    thresholds: np.ndarray | None
    """For a sign, where its code goes from 0 to 2: one value, or one for each channel."""
    spans_data: bool
    """Whether its range was fitted to hold the input. PACT's and DoReFa's cut it on purpose."""

    @classmethod
    def of(cls, quantizer: InputQuantizer, call: Call) -> Self:
        table = quantizer.grid().numpy()
        scale, zero, low, high = table[0, : rules.HIGH + 1]
        if rules.is_sign(quantizer.rule) or rules.Columns(*table[0]).takes_sign:
            return cls(call, Grid(scale, np.uint8(1), 2), -1, 0 - table[:, rules.SHIFT], False)
        grid = Grid(scale, np.uint8(zero - low), int(high - low))
        return cls(call, grid, int(low), None, quantizer.rule in ("round", "round_lsq"))


@dataclass(frozen=True)
class Site:
    """One call of a layer with its BatchNorm, or without `weights` of a quantizer on its own."""

    scope: str
    x: str
    output: str
    is_image: bool
    rounding: Rounding | None
    weights: Weights | None = None
    geometry: Geometry | None = None
    """None for a linear layer, which has no sizes either."""
    size: tuple[int, ...] = ()
    output_size: tuple[int, ...] = ()
    norm: tuple[np.ndarray, np.ndarray] | None = None
    """The mean and the deviation of each output channel on the training data, if a BatchNorm measured them."""

    @property
    def has_integer_product(self) -> bool:
        return self.rounding is not None and self.weights is not None and self.weights.fits_a_byte

    @property
    def is_grouped(self) -> bool:
        return self.geometry is not None and self.geometry.groups > 1

    def window(self) -> dict[str, Any]:
        """The attributes of its Conv node."""
        assert self.geometry is not None and self.weights is not None  # noqa: PT018
        of = self.geometry
        return {
            "group": of.groups,
            "kernel_shape": self.weights.steps.shape[2:],
            "strides": (of.stride_y, of.stride_x),
            "pads": (of.top, of.left, of.bottom, of.right),
            "dilations": (of.dilation_y, of.dilation_x),
        }


class ChoiceSite(NamedTuple):
    """One call of a `Choice`, or without `module` the values that a user's quantizer has computed."""

    call: Call
    module: Any
    node: onnx.NodeProto


Step = Site | ChoiceSite | onnx.NodeProto


class Steps:
    """The steps of a traced graph in order, with who reads each value and what is known of it."""

    def __init__(self, graph: onnx.GraphProto, engine: nn.Module) -> None:
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.outputs = [output.name for output in graph.output]
        types = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}
        self.shapes = {name: [d.dim_value for d in of.shape.dim] for name, of in types.items() if of.HasField("shape")}
        """A size that is not fixed counts as 0."""
        self.shapes |= {name: list(tensor.dims) for name, tensor in self.constants.items()}
        self.all: list[Step] = [_step(node, engine) if node.domain == MARKER_DOMAIN else node for node in graph.node]
        self.inputs = [value.name for value in graph.input]
        for fold in (self._fold_norm, self._fold_gains):
            self.index()
            folded = {id(fold(place, step)) for place, step in enumerate(self.all) if _is_product(step)}
            self.all = [step for step in self.all if id(step) not in folded]
        self.index()

    def index(self) -> None:
        """Find each value's readers again, after a change of the steps."""
        self.readers: dict[str, list[Step | None]] = defaultdict(list, {name: [None] for name in self.outputs})
        """None stands for the graph's caller."""
        for step in self.all:
            node = step.node if isinstance(step, ChoiceSite) else step
            for name in [node.x] if isinstance(node, Site) else inputs_of([node]):
                self.readers[name].append(step)

    def constant(self, name: str) -> np.ndarray | None:
        return numpy_helper.to_array(self.constants[name]) if name in self.constants else None

    def only_reader(self, name: str, *operators: str) -> onnx.NodeProto | None:
        """The node that alone reads a value, if it is one of these and its other inputs are constants."""
        node, *others = self.readers[name] or [None]
        if others or not isinstance(node, onnx.NodeProto) or node.op_type not in operators or node.input[0] != name:
            return None
        return node if node.op_type == "Reshape" or all(x in self.constants for x in node.input[1:] if x) else None

    def clamp_of(self, node: onnx.NodeProto) -> Interval | None:
        """The bounds of a Relu or a Clip."""
        if node.op_type == "Relu":
            return Interval(0)
        if node.op_type != "Clip" or not all(name in self.constants for name in node.input[1:] if name):
            return None
        given = {end: self.constant(name) for end, name in zip(Interval._fields, node.input[1:], strict=False)}
        return Interval(**{end: value.item() for end, value in given.items() if value is not None})

    def changes_no_code(self, node: onnx.NodeProto, grid: Grid) -> bool:
        """Whether the node is a clamp that leaves values on this grid as they are."""
        if (bounds := self.clamp_of(node)) is None:
            return False
        return bool(np.abs(np.subtract(grid.span.within(bounds), grid.span)).max() < grid.scale / 4)

    def affine_of(self, node: onnx.NodeProto) -> tuple[np.ndarray, np.ndarray] | None:
        """The gain and the shift of each channel, if the node is a BatchNorm of constants."""
        if node.op_type != "BatchNormalization" or not self.constants.keys() >= set(node.input[1:]):
            return None
        weight, bias, mean, variance = (np.asarray(self.constant(name), float) for name in node.input[1:])
        gain = weight / np.sqrt(variance + attributes_of(node).get("epsilon", 1e-5))
        return gain, bias - mean * gain

    def final_readers(self, name: str) -> list[Step | None]:
        """The readers of a value, past a chain of steps that keep the order of values."""
        while (node := self.only_reader(name, *_KEEP_ORDER)) is not None:
            name = node.output[0]
        return self.readers[name]

    def only_grid(self, name: str) -> Grid | None:
        """The grid to which a value is rounded before anything else can tell."""
        grids = {None if each is None else each.grid for each in map(rounding_of, self.final_readers(name))}
        return grids.pop() if len(grids) == 1 else None

    def _fold_norm(self, place: int, site: Any) -> onnx.NodeProto | None:
        """Let the site do the work of a BatchNorm that follows, and return that."""
        norm = self.only_reader(site.output, "BatchNormalization")
        # BatchNorm scales dimension 1, which holds a linear layer's outputs only in a matrix.
        is_per_filter = site.is_image or len(self.shapes[site.output]) == 2
        if norm is None or not is_per_filter or (affine := self.affine_of(norm)) is None:
            return None
        _, bias, mean, variance = (np.asarray(self.constant(name)) for name in norm.input[1:])
        spread = (bias, np.abs(affine[0]) * np.sqrt(variance)) if mean.any() or (variance != 1).any() else None
        self.all[place] = replace(site, output=norm.output[0], weights=site.weights.followed_by(*affine), norm=spread)
        return norm

    def _fold_gains(self, place: int, site: Any) -> onnx.NodeProto | None:
        """The same for positive factors per channel, even past a Relu, such as the next quantizer's."""
        relu = self.only_reader(site.output, "Relu")
        product = self.only_reader(site.output if relu is None else relu.output[0], "Mul")
        gains = np.empty(0) if product is None else np.asarray(self.constant(product.input[1]))
        if product is None or not site.is_image or gains.shape != (len(site.weights.scale), 1, 1) or gains.min() <= 0:
            return None
        gains = gains.flatten()
        if relu is not None:
            relu.output[0] = product.output[0]
        self.all[place] = replace(
            site,
            output=product.output[0] if relu is None else site.output,
            weights=site.weights.followed_by(gains, 0 * gains),
            norm=site.norm and (site.norm[0] * gains, site.norm[1] * gains),
        )
        return product


def _is_product(step: Step) -> bool:
    return isinstance(step, Site) and step.weights is not None


def rounding_of(step: Step | None) -> Rounding | None:
    """The `Rounding` with which a step starts, if it is one to a grid of evenly spaced levels."""
    rounding = step.rounding if isinstance(step, Site) else None
    return rounding if rounding is not None and rounding.thresholds is None else None


def _step(marker: onnx.NodeProto, engine: nn.Module) -> Site | ChoiceSite:
    found = attributes_of(marker)
    scope, call = found["module"].decode(), Call(found.get("decider", b"").decode(), found.get("call", 0))
    module: Any = engine.get_submodule(scope)
    if marker.op_type in (CHOICE, RESULT):
        return ChoiceSite(call, module if marker.op_type == CHOICE else None, marker)
    quantizer = module if marker.op_type == VALUES else module.input_quantizer
    rounding = None if quantizer is None else Rounding.of(quantizer, call)
    site = Site(scope, marker.input[0], marker.output[0], found["rank"] == 4, rounding)
    if marker.op_type == VALUES:
        return site
    if "geometry" not in found:
        return replace(site, weights=Weights.of(module))
    geometry, size, output_size = Geometry(*found["geometry"]), tuple(found["size"]), tuple(found["output_size"])
    return replace(site, weights=Weights.of(module), geometry=geometry, size=size, output_size=output_size)
