"""Writing ONNX nodes as function calls."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

Value = str | np.ndarray | np.generic
"""The name of a value in the graph, or a constant."""


class GraphWriter:
    """Collects `nodes` in order, and `constants`, of which equal ones are stored once."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, onnx.TensorProto] = {}
        self.makers: dict[str, onnx.NodeProto] = {}
        self.scope = ""
        self._numbers = count()
        self._factors: dict[int, str] = {}
        self._unfolded: Counter[str] = Counter()

    def name_of(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()
        name = f"{array.dtype}_{digest[:16]}"
        self.constants[name] = numpy_helper.from_array(array, name)
        return name

    def unshared(self, array: np.ndarray) -> str:
        """A constant of its own, though others may be equal."""
        name = f"{self.scope}/{array.dtype}_{next(self._numbers)}"
        self.constants[name] = numpy_helper.from_array(array, name)
        return name

    def __call__(self, operator: str, *inputs: Value, **attributes: Any) -> str:
        """Add a node, and return the name of its output."""
        name = f"{self.scope}/{operator}_{next(self._numbers)}"
        self.append(helper.make_node(operator, [*map(self.name_of, inputs)], [name], name, **attributes))
        return name

    def append(self, node: onnx.NodeProto) -> None:
        self.nodes.append(node)
        self.makers.update(dict.fromkeys(node.output, node))

    def rename_last(self, name: str) -> None:
        self.makers.pop(self.nodes[-1].output[0], None)
        self.nodes[-1].output[0] = name
        self.makers[name] = self.nodes[-1]

    def unfolded(self, constant: np.ndarray | np.floating) -> str:
        """A float constant that ONNX Runtime does not know to be one, so its rules for constants leave it alone."""
        # It would merge equal nodes, and then fuse none of their readers. So each repeat has another factor.
        repeat = self._unfolded[name := self.name_of(constant)] % 64
        self._unfolded[name] += 1
        if repeat not in self._factors:  # it folds no DequantizeLinear, but would copy one for each reader
            self._factors[repeat] = self("Abs", self("DequantizeLinear", np.uint8(1), np.float32(2.0**-repeat)))
        return self("Mul", self._factors[repeat], constant * np.float32(2.0**repeat))

    def choose(self, condition: str, if_true: Callable[[], str], if_false: Callable[[], str], dtype: int) -> str:
        """An If node over the values of this type that the two functions write."""
        outer, branches = self.nodes, {}
        for key, write in (("then_branch", if_true), ("else_branch", if_false)):
            self.nodes = []
            output = helper.make_tensor_value_info(write(), dtype, None)
            branches[key] = helper.make_graph(self.nodes, output.name, [], [output])
        self.nodes = outer
        return self("If", condition, **branches)


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes, and those of their branches."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g.node)


def inputs_of(nodes: Iterable[onnx.NodeProto]) -> list[str]:
    return [name for node in all_nodes(nodes) for name in node.input]


def integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)
