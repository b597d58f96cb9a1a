"""Making ONNX files, and looking at what ONNX Runtime makes of them."""

from collections import Counter

import onnx

import fastbin
from fastbin.deploy.onnx_model import onnxruntime


def exported(model, folder, metadata=None, **options):
    fastbin.export(model, folder / "model.onnx", metadata, **options)
    return fastbin.load(folder / "model.onnx")


def operators_that_run(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    onnxruntime.InferenceSession(path, options)
    return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


def error(found, expected):
    """Relative to the part of the output that depends on the input."""
    return float((found - expected).norm() / (expected - expected.mean(0)).norm())
