"""Keeping activations channels-last from one integer product to the next.

Every value keeps its name and layout, as a Transpose of its channels-last form. Those that nothing reads are dropped.
"""

import numpy as np
import onnx

from fastbin.deploy.onnx_graph import GraphWriter, attributes_of, integers
from fastbin.deploy.onnx_sites import Steps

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


def _averages_pixels(node: onnx.NodeProto, steps: Steps) -> bool:
    """Whether a ReduceMean is a GlobalAveragePool, which runtimes compute in their own layout and in 8 bits."""
    if node.op_type != "ReduceMean":
        return False
    before = steps.shapes.get(node.input[0], [])
    return len(before) == 4 and steps.shapes.get(node.output[0]) == [*before[:2], 1, 1]


def _prelu(write: GraphWriter, x: str, slope: str, values: np.ndarray) -> str:
    """ONNX Runtime's own PRelu takes a branch for each element, and longer than a binary convolution."""
    if (values <= 1).all():
        return write("Max", x, write("Mul", x, slope))
    return write("Add", write("Relu", x), write("Mul", write("Min", x, np.float32(0)), slope))


def write_float_node(write: GraphWriter, node: onnx.NodeProto, steps: Steps, may_transpose: bool = True) -> None:
    """A float node in its fastest form. An elementwise one follows any input that is channels-last already."""
    inputs, shapes = [x for x in node.input if x], steps.shapes
    reads_last = may_transpose and not all(as_computed(write, x)[1] for x in inputs)
    follows = reads_last and node.op_type in _ELEMENTWISE and all(x in shapes and len(shapes[x]) <= 4 for x in inputs)

    def operand(x: str) -> str:
        if not (follows and x and (rank := len(shapes[x]))):
            return x
        return channels_last(write, x if rank == 4 else write("Unsqueeze", x, integers(*range(4 - rank))))

    if _averages_pixels(node, steps):
        write("GlobalAveragePool", inputs[0])
    elif reads_last and (affine := steps.affine_of(node)) is not None:
        gain, shift = (part.astype(np.float32) for part in affine)
        channels_first(write, write("Add", write("Mul", channels_last(write, inputs[0]), gain), shift))
    elif node.op_type == "PRelu" and (slopes := steps.constant(inputs[1])) is not None:
        y = _prelu(write, operand(inputs[0]), operand(inputs[1]), slopes)
        if follows:
            channels_first(write, y)
    elif follows:
        channels_first(write, write(node.op_type, *map(operand, node.input), **attributes_of(node)))
    else:
        write.append(node)
        return
    write.rename_last(node.output[0])
