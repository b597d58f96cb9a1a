"""An engine as an ONNX model: the traced float graph, with each marker written out in standard operators."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from fastbin.deploy.files import ONNX_METADATA_KEY, ONNX_SLICES_KEY
from fastbin.deploy.onnx_codes import input_values
from fastbin.deploy.onnx_graph import GraphWriter, attributes_of
from fastbin.deploy.onnx_layout import Shapes, write_float_node
from fastbin.deploy.onnx_products import ProductWriter, Site
from fastbin.deploy.onnx_trace import MARKER_DOMAIN, PRODUCT, VALUES, trace
from fastbin.errors import FastbinError
from fastbin.models.conversion.convert import plan_of
from fastbin.models.conversion.probe import usual_input_shape
from fastbin.ops.geometry import Geometry


def _example(engine: nn.Module, metadata: dict[str, Any]) -> Tensor:
    shape = plan_of(engine).input_shape or usual_input_shape(engine)
    if shape is None:
        raise FastbinError("The model does not tell the shape of its input. Pass one: export(..., example=x).")
    size = (metadata.get("preprocessing") or {}).get("size")
    return torch.zeros([*shape[:2], size, size] if size and len(shape) == 4 else shape)


def _all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g.node)


def _inputs(nodes: Iterable[onnx.NodeProto]) -> list[str]:
    return [name for node in _all_nodes(nodes) for name in node.input]


def _readers(graph: onnx.GraphProto) -> Counter[str]:
    return Counter([*_inputs(graph.node), *(output.name for output in graph.output)])


def _shapes(graph: onnx.GraphProto) -> Shapes:
    types = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}
    known = {name: [size.dim_value for size in of.shape.dim] for name, of in types.items() if of.HasField("shape")}
    return known | {tensor.name: list(tensor.dims) for tensor in graph.initializer}


def _keep_what_is_read(graph: onnx.GraphProto, nodes: list[onnx.NodeProto], constants: dict[str, Any]) -> None:
    read, kept = {output.name for output in graph.output}, []
    for node in reversed(nodes):
        if read.intersection(node.output):
            read.update(_inputs([node]))
            kept.append(node)
    del graph.node[:], graph.initializer[:]
    graph.node.extend(reversed(kept))
    graph.initializer.extend(tensor for name, tensor in constants.items() if name in read)


def _foldable_norms(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    """The BatchNorms of constants that are the only readers of their input, by that input."""
    readers, constants = _readers(graph), {tensor.name for tensor in graph.initializer}
    return {
        node.input[0]: node
        for node in graph.node
        if node.op_type == "BatchNormalization" and readers[node.input[0]] == 1 and constants >= set(node.input[1:])
    }


def _site(layer: Any, marker: onnx.NodeProto, norm: onnx.NodeProto | None, constants: dict[str, Any]) -> Site:
    found = attributes_of(marker)
    gain = np.ones(len(layer.weight_codes))
    bias = None if layer.bias is None else layer.bias.double().numpy()
    if norm is not None:
        weight, shift, mean, variance = (
            numpy_helper.to_array(constants[name]).astype(float) for name in norm.input[1:]
        )
        gain = weight / np.sqrt(variance + attributes_of(norm).get("epsilon", 1e-5))
        bias = ((0 if bias is None else bias) - mean) * gain + shift
    geometry = Geometry(*found["geometry"]) if "geometry" in found else None
    sizes = found.get("size", []), found.get("output_size", [])
    return Site(layer, marker.input[0], geometry, *sizes, gain, bias)


def _write_out_markers(graph: onnx.GraphProto, engine: nn.Module, qdq: bool) -> None:
    write = GraphWriter()
    write_product = ProductWriter(write, qdq)
    # Folded scales may be negative or 0, which the readers of QDQ graphs do not expect.
    norms = {} if qdq else _foldable_norms(graph)
    constants = {tensor.name: tensor for tensor in graph.initializer}
    shapes, folded = _shapes(graph), set()
    has_products = any(node.op_type == PRODUCT for node in graph.node)
    for node in graph.node:
        if node.domain != MARKER_DOMAIN:
            if qdq or not has_products:
                write.append(node)
            elif node.output[0] not in folded:
                write_float_node(write, node, shapes)
            continue
        found = attributes_of(node)
        write.scope = found["module"].decode()
        module: Any = engine.get_submodule(write.scope)
        norm = None
        if node.op_type == VALUES:
            input_values(write, module, node.input[0], found["rank"] == 4, qdq)
        else:
            # BatchNorm scales dimension 1, which holds a linear layer's outputs only in a matrix.
            norm = norms.get(node.output[0]) if "geometry" in found or found["rank"] == 2 else None
            write_product(_site(module, node, norm, constants))
        write.rename_last((norm or node).output[0])
        folded.add((norm or node).output[0])
    _keep_what_is_read(graph, write.nodes, constants | write.constants)


def _strip(model: onnx.ModelProto) -> None:
    """The exporter's notes hold stack traces, and with them this machine's paths."""
    graph = model.graph
    del graph.value_info[:]
    part: Any
    for part in (model, graph, *_all_nodes(graph.node), *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    standard = [opset for opset in model.opset_import if not opset.domain]
    del model.opset_import[:]
    model.opset_import.extend(standard)
    model.ir_version, model.producer_name = helper.find_min_ir_version_for(standard), "fastbin"
    model.ClearField("producer_version")


def to_onnx(engine: nn.Module, metadata: dict[str, Any], example: Tensor | None, qdq: bool) -> onnx.ModelProto:
    """The graph computes in float32 and has a dynamic batch. This uses the engine up."""
    example = _example(engine, metadata) if example is None else example
    if not isinstance(example, Tensor) or not example.is_floating_point() or example.dim() < 2 or not len(example):
        raise FastbinError("The example must be one batch of floats, such as torch.zeros(1, 3, 224, 224).")
    model, may_slice = trace(engine.float(), example.detach().to("cpu", torch.float32))
    _write_out_markers(model.graph, engine, qdq)
    _strip(model)
    if metadata.get("preprocessing") and example.dim() == 4 and example.shape[2] == example.shape[3]:
        metadata = metadata | {"preprocessing": metadata["preprocessing"] | {"size": example.shape[3]}}
    properties = {ONNX_METADATA_KEY: metadata, ONNX_SLICES_KEY: may_slice}
    helper.set_model_props(model, {key: json.dumps(value) for key, value in properties.items()})
    onnx.checker.check_model(model)
    return model
