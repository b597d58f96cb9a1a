"""The float part of an engine as an ONNX graph, with a marker node wherever something is quantized."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import onnx
import onnxscript.optimizer
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastbin.deploy.frozen import FrozenInput
from fastbin.deploy.layers import PackedConv2d, PackedLayer, PackedLinear
from fastbin.errors import FastbinError
from fastbin.layers import QuantLinear, unfused
from fastbin.ops.backend import use_backend
from fastbin.ops.conv import Convolved

OPSET = 18
MARKER_DOMAIN = "fastbin"
PRODUCT, VALUES = "Product", "Values"
INPUT, BATCH = "images", "batch"
_LARGEST_FOLDED = 8192  # elements; larger results are cheaper to store as the nodes that make them


def _marker(kind: str, module: Any, x: Tensor, shape: list[Any], **attributes: list[int]) -> Tensor:
    named = {"module": module.marker_name, "rank": x.dim(), **attributes}
    return torch.onnx.ops.symbolic(f"{MARKER_DOMAIN}::{kind}", (x,), named, dtype=x.dtype, shape=shape, version=1)


def _product(layer: Any, x: Tensor, shape: list[Any], **attributes: list[int]) -> Tensor:
    prepared = x if layer.input_quantizer is None else layer.input_quantizer.prepare(x)
    return _marker(PRODUCT, layer, prepared, shape, **attributes)


class _MarkedInput(FrozenInput):
    def forward(self, x: Tensor) -> Tensor:
        return _marker(VALUES, self, self.prepare(x), list(x.shape))


class _MarkedConv2d(PackedConv2d):
    def convolve(self, x: Tensor, *_: Any, **__: Any) -> Convolved:
        geometry, filters = self.geometry(x), self.weight_codes.shape
        size = [int(side) for side in x.shape[2:]]
        output_size = [int(side) for side in geometry.output_size(x.shape, filters)]
        shape = [x.shape[0], filters[0], *output_size]
        output = _product(self, x, shape, geometry=list(map(int, geometry)), size=size, output_size=output_size)
        return Convolved(output if self.output_scale is None else self.output_scale(output), None, x)


class _MarkedLinear(QuantLinear):
    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, 2) if x.dim() == 4 else x  # a quantizer would take four dimensions for images
        if isinstance(self, PackedLayer):
            output = _product(self, rows, [*rows.shape[:-1], self.out_features])
        else:
            values = rows if self.input_quantizer is None else self.input_quantizer(rows)
            output = F.linear(values, self.weight, self.bias)
        if self.output_scale is not None:
            output = output * self.output_scale.factors(1, 1).flatten()
        return output.unflatten(0, x.shape[:3]) if x.dim() == 4 else output


class _MarkedPackedLinear(_MarkedLinear, PackedLinear):  # type: ignore[override, misc]
    pass


_MARKED: dict[type, type] = {
    FrozenInput: _MarkedInput,
    PackedConv2d: _MarkedConv2d,
    PackedLinear: _MarkedPackedLinear,
    QuantLinear: _MarkedLinear,
}


@contextlib.contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Its notices are about its own internals, and about the markers, which do not reach the file."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)


def _rows_are_independent(engine: nn.Module, example: Tensor) -> bool:
    """Whether each output has a row for each input, which the rest of the batch does not change."""
    inputs = torch.randn(3, *example.shape[1:], generator=torch.Generator().manual_seed(0))
    outputs = (torch.utils._pytree.tree_leaves(engine(inputs[[0, other]])) for other in (1, 2))
    return all(
        isinstance(a, Tensor) and a.shape[:1] == (2,) and torch.equal(a[0], b[0]) for a, b in zip(*outputs, strict=True)
    )


def trace(engine: nn.Module, example: Tensor) -> tuple[onnx.ModelProto, bool]:
    """A graph with a dynamic batch, and whether a batch may be run in slices.

    This uses the engine up: its layers then only make markers.
    """
    try:
        with torch.no_grad():
            outputs, may_slice = engine(example[:1]), _rows_are_independent(engine, example)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise FastbinError(f"The model does not run on an input of shape {list(example.shape)}: {error}") from error
    for name, module in engine.named_modules():
        module.__class__ = _MARKED.get(type(module), type(module))
        module.marker_name = name  # type: ignore[assignment]
    is_classifier = isinstance(outputs, Tensor) and outputs.dim() == 2 and getattr(engine, "num_classes", 1) > 0
    count = len(torch.utils._pytree.tree_leaves(outputs))
    with unfused(), use_backend("torch"), torch.no_grad(), _quiet_exporter():
        try:
            batch = torch.export.Dim.DYNAMIC
            pair = torch.cat([example[:1]] * 2)  # a tracer takes a size of 1 for a constant
            program = torch.export.export(engine, (pair,), dynamic_shapes=({0: batch},), strict=False)
            exported = torch.onnx.export(
                program,
                input_names=[INPUT],
                output_names=["logits"] if is_classifier else [f"features{index}" for index in range(count)],
                dynamic_shapes=({0: BATCH},),
                opset_version=OPSET,
                optimize=False,
                verbose=False,
            )
        except Exception as error:  # anything that the model's own code or the exporter may raise
            reason = str(error.__cause__ or error).strip().splitlines()[0]
            raise FastbinError(f"PyTorch cannot export {type(engine).__name__} to ONNX: {reason}") from error
        assert exported is not None
        onnxscript.optimizer.optimize(exported.model, output_size_limit=_LARGEST_FOLDED)
    return exported.model_proto, may_slice
