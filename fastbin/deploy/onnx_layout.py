"""Keeping activations channels-last from one integer product to the next.

Every value keeps its name and layout, as a Transpose of its channels-last form. Those that nothing reads are dropped.
"""

import onnx

from fastbin.deploy.onnx_graph import GraphWriter, attributes_of, integers

Shapes = dict[str, list[int]]
"""A size that is not fixed counts as 0."""

_TO_LAST, _TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Max", "Min", "Greater", "GreaterOrEqual", "Less", "Where"),
    *("Relu", "LeakyRelu", "PRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Erf", "Tanh", "Softplus"),
}


def as_computed(write: GraphWriter, x: str) -> tuple[str, bool]:
    """The form of an image that needs no Transpose, and whether that is channels-first."""
    maker = write.makers.get(x)
    if maker is not None and maker.op_type == "Transpose" and attributes_of(maker).get("perm") == _TO_FIRST:
        return maker.input[0], False
    return x, True


def channels_last(write: GraphWriter, x: str) -> str:
    name, is_first = as_computed(write, x)
    return write("Transpose", name, perm=_TO_LAST) if is_first else name


def channels_first(write: GraphWriter, pixels: str) -> str:
    return write("Transpose", pixels, perm=_TO_FIRST)


def write_float_node(write: GraphWriter, node: onnx.NodeProto, shapes: Shapes) -> None:
    """An elementwise node follows any of its inputs that is channels-last already."""
    inputs = [x for x in node.input if x]

    def operand(x: str) -> str:
        if not x or not (rank := len(shapes[x])):
            return x
        return channels_last(write, x if rank == 4 else write("Unsqueeze", x, integers(*range(4 - rank))))

    if _averages_pixels(node, shapes):
        write("GlobalAveragePool", inputs[0])  # it reads a convolution's output in ONNX Runtime's own layout
    elif (
        node.op_type in _ELEMENTWISE
        and all(x in shapes and len(shapes[x]) <= 4 for x in inputs)
        and not all(as_computed(write, x)[1] for x in inputs)
    ):
        channels_first(write, write(node.op_type, *map(operand, node.input), **attributes_of(node)))
    else:
        write.append(node)
    write.rename_last(node.output[0])


def _averages_pixels(node: onnx.NodeProto, shapes: Shapes) -> bool:
    if node.op_type != "ReduceMean":
        return False
    before = shapes.get(node.input[0], [])
    return len(before) == 4 and shapes.get(node.output[0]) == [*before[:2], 1, 1]
