"""The float part of an engine as an ONNX graph, with a marker node wherever something is quantized or chosen."""

import contextlib
import logging
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx
import onnxscript.optimizer
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastbin.deploy.check import Choice, flattened, has_own_rounding, trained_name
from fastbin.deploy.check_inputs import Probe
from fastbin.deploy.frozen import FrozenInput
from fastbin.deploy.layers import PackedLayer
from fastbin.errors import FastbinError
from fastbin.layers import QuantLayer, unfused
from fastbin.layers.mixing import mix_in
from fastbin.models.examples import Arguments
from fastbin.ops.backend import use_backend
from fastbin.ops.conv import Convolved
from fastbin.ops.rules import SCALE

OPSET = 18
MARKER_DOMAIN = "fastbin"
PRODUCT, VALUES, CHOICE, RESULT = "Product", "Values", "Choice", "Result"
BATCH = "batch"
_LARGEST_FOLDED = 8192  # elements; larger results are cheaper to store as the nodes that make them


class _Markers:
    """Makes the marker nodes. Each names its module, and which call it is of the module that decides there."""

    def __init__(self, engine: nn.Module) -> None:
        self.names = {id(module): name for name, module in engine.named_modules()}
        self.calls: Counter[str] = Counter()

    def __call__(
        self, kind: str, module: nn.Module, inputs: list[Tensor], shape: list[Any], **attributes: list[int]
    ) -> Tensor:
        named: dict[str, Any] = {"module": self.names[id(module)], "rank": inputs[0].dim(), **attributes}
        if (decider := module.input_quantizer if kind == PRODUCT else module) is not None:
            named |= {"decider": (name := trained_name(self.names[id(decider)])), "call": self.calls[name]}
            self.calls[name] += 1
        dtype = torch.int64 if kind == CHOICE else inputs[0].dtype
        return torch.onnx.ops.symbolic(f"{MARKER_DOMAIN}::{kind}", inputs, named, dtype=dtype, shape=shape, version=1)


def _channel_gains(quantizer: Any, x: Tensor) -> Tensor | None:
    """For a grid with a scale per channel, the factors that bring x to the first one, which is a marker's."""
    gains = getattr(quantizer, "channel_gains", None)
    return gains[:, None, None] if gains is not None and x.dim() == 4 else gains


def _on_one_grid(quantizer: Any, x: Tensor) -> Tensor:
    return x if (gains := _channel_gains(quantizer, x)) is None else x * gains


class _MarkedInput:
    def forward(self: Any, x: Tensor) -> Tensor:
        return self.with_offset(self.values_of(self.prepare(x)))

    def requantize(self: Any, x: Tensor, *_: Any) -> Tensor:
        return self.forward(x)

    def values_of(self: Any, prepared: Tensor) -> Tensor:
        values = self.mark(VALUES, self, [_on_one_grid(self, prepared)], list(prepared.shape))
        return values if (gains := _channel_gains(self, prepared)) is None else values / gains


class _MarkedResult:
    def forward(self: Any, x: Tensor) -> Tensor:
        values = super().forward(x)  # type: ignore[misc]
        return self.mark(RESULT, self, [values], list(values.shape))


class _MarkedChoice:
    def forward(self: Any, *inputs: Tensor) -> Tensor:
        return self.mark(CHOICE, self, list(inputs), [self.count])


class _MarkedConvolution:
    def convolve(self: Any, x: Tensor, *_: Any, **__: Any) -> Convolved:
        prepared, geometry, filters = self.prepare(x), self.geometry(x), self.weight_codes.shape
        size = [int(side) for side in x.shape[2:]]
        output_size = [int(side) for side in geometry.output_size(x.shape, filters)]
        shape = [x.shape[0], filters[0], *output_size]
        window = list(map(int, geometry))
        inputs = [_on_one_grid(self.input_quantizer, prepared)]
        output = self.mark(PRODUCT, self, inputs, shape, geometry=window, size=size, output_size=output_size)
        return Convolved(self.complete(output, prepared), None, x)


class _MarkedLinear:
    def forward(self: Any, input: Tensor) -> Tensor:
        is_plain = self.starts_with_product and self.ends_with_product
        # `prepare` and `complete` work on images, and a quantizer would take four dimensions for those.
        rows = input if is_plain and input.dim() != 4 else input.reshape(-1, self.in_features)
        prepared = rows if is_plain else self.prepare(rows[:, :, None, None])
        rows, mark = rows if is_plain else prepared.flatten(1), self.mark
        if isinstance(self, PackedLayer):
            inputs = [_on_one_grid(self.input_quantizer, rows)]
            output = mark(PRODUCT, self, inputs, [*rows.shape[:-1], self.out_features])
        elif isinstance(self.input_quantizer, FrozenInput):
            output = F.linear(
                self.input_quantizer.with_offset(self.input_quantizer.values_of(rows)), self.weight, self.bias
            )
        else:
            output = F.linear(rows, self.weight, self.bias)
        output = output if is_plain else self.complete(output[:, :, None, None], prepared)
        return output if is_plain and input.dim() != 4 else output.reshape(*input.shape[:-1], self.out_features)


def _mixin_for(module: nn.Module) -> type | None:
    """What makes markers in place of the module's quantized work."""
    if isinstance(module, QuantLayer) and isinstance(module, nn.Linear):
        return _MarkedLinear
    if has_own_rounding(module):
        return _MarkedResult
    mixins = {PackedLayer: _MarkedConvolution, FrozenInput: _MarkedInput, Choice: _MarkedChoice}
    return next((mixin for kind, mixin in mixins.items() if isinstance(module, kind)), None)


class _Flat(nn.Module):
    """The engine as a function from tensors to tensors."""

    def __init__(self, engine: nn.Module, inputs: Arguments, start: Any) -> None:
        super().__init__()
        self.model, self._inputs, self._start = engine, lambda: inputs, start

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        layout, outputs = flattened(self._inputs().map(lambda _: next(given)).call(self.model))
        self._start(layout)
        return outputs


@contextlib.contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Its notices are about its own internals, and about the markers, which do not reach the file."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)


class Traced(NamedTuple):
    model: onnx.ModelProto
    layout: Any
    """How the graph's outputs nest, as `flattened` gives it."""


def _output_names(engine: nn.Module, layout: Any, outputs: list[Any], taken: list[str]) -> list[str]:
    if isinstance(layout, dict) and list(layout.values()) == list(range(len(outputs))) and not {*layout} & {*taken}:
        return list(layout)
    if layout == 0 and len(outputs[0].shape) == 2 and getattr(engine, "num_classes", 1) > 0:
        return ["logits"]
    return [f"features{index}" for index in range(len(outputs))]


def trace(engine: nn.Module, probe: Probe, input_names: list[str], output_name: str | None = None) -> Traced:
    """The graph for inputs like the probe's, with a dynamic batch. The engine then only makes markers."""
    markers, layouts = _Markers(engine), []

    def end_of_pass(layout: Any) -> None:
        markers.calls.clear()
        layouts.append(layout)

    module: Any
    for module in engine.modules():
        if (mixin := _mixin_for(module)) is not None:
            mix_in(module, mixin)
            module.mark = markers
        if isinstance(module, FrozenInput) and len((scales := module.grid()[:, SCALE]).unique()) > 1:
            module.register_buffer("channel_gains", scales[0] / scales)
    tensors = tuple(tensor.contiguous().clone() for tensor in probe.inputs.tensors())

    def dimensions(batch: Any) -> tuple:
        return (tuple({0: batch} if is_batched else None for is_batched in probe.batched),)

    with unfused(), use_backend("torch"), torch.no_grad(), _quiet_exporter():
        try:
            flat = _Flat(engine, probe.inputs, end_of_pass).eval()
            shapes = dimensions(torch.export.Dim.DYNAMIC)
            program = torch.export.export(flat, tensors, dynamic_shapes=shapes, strict=False)
            exported = torch.onnx.export(program, opset_version=OPSET, optimize=False, verbose=False)
        except Exception as error:  # anything that the model's own code or the exporter may raise
            reason = (str(error.__cause__ or error).strip() or repr(error)).splitlines()[0]
            raise FastbinError(f"PyTorch cannot export {type(engine).__name__} to ONNX: {reason}") from error
        assert exported is not None
        onnxscript.optimizer.optimize(exported.model, output_size_limit=_LARGEST_FOLDED)
    graph = exported.model.graph
    if not graph.outputs:
        raise FastbinError(f"{type(engine).__name__} returns no tensor, alone or in lists and dicts.")
    names = [output_name] if output_name else _output_names(engine, layouts[-1], list(graph.outputs), input_names)
    _rename(graph, [*input_names, *names])
    return Traced(exported.model_proto, layouts[-1])


def _rename(graph: Any, names: list[str]) -> None:
    """Name the inputs, the outputs and their batch dimension."""
    ends = [*graph.inputs, *graph.outputs]
    for node in graph:
        for value in node.outputs:
            value.name = f"{value.name}_" if value.name in names else value.name
    batches = {str(value.shape[0]) for value in graph.inputs if value.shape and not isinstance(value.shape[0], int)}
    for value, name in zip(ends, names, strict=True):
        value.name = name
        if value.shape is not None:
            value.shape = type(value.shape)([BATCH if str(size) in batches else size for size in value.shape])
