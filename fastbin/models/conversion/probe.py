"""One forward pass that shows which layers run, on what, and what becomes of their outputs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import chain
from typing import Any

import torch
from timm.layers import to_2tuple
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fastbin.errors import FastbinError
from fastbin.layers import unfused
from fastbin.models.examples import Arguments, arguments_of, evaluating, noise_like, tensors_in
from fastbin.ops.backend import use_backend

WEIGHTED = (nn.Linear, nn.modules.conv._ConvNd)
_IMAGE_CHANNELS = 4  # at most, as a rule
_OTHER_SIDES = (32, 28, 64, 96, 128, 256)
_NORMS = {"batch_norm", "layer_norm", "group_norm", "rms_norm", "instance_norm"}
_PRODUCTS = {
    "linear", "conv1d", "conv2d", "conv3d", "conv_transpose2d", "matmul", "mm", "bmm", "addmm", "einsum", "embedding",
    "multi_head_attention_forward",
}  # fmt: skip
_READOUTS = {"softmax", "log_softmax", "sigmoid", "interpolate", "cat", "stack"}
_REARRANGEMENTS = {
    "view", "reshape", "permute", "transpose", "flatten", "unflatten", "contiguous", "squeeze", "unsqueeze",
    "roll", "__getitem__", "dropout", "to", "t",
}  # fmt: skip


class Origin(IntEnum):
    """What a tensor was made from. A mixture counts as the highest of its parts."""

    CONSTANTS = 0
    IMAGE = 1
    FEATURES = 2


@dataclass
class LayerUse:
    """What a pass showed of one layer."""

    outputs: list[torch.Size] = field(default_factory=list)
    """The shape of its output at each call."""
    origin: Origin = Origin.CONSTANTS
    """Of its input."""
    inputs: list[torch.Size] = field(default_factory=list)
    centred_input: bool = True
    """Whether its input always came straight from a normalisation or from a hardtanh around 0."""
    clipped_input: bool = True
    """Whether it always came from such a hardtanh, which marks a net that was built for signs."""
    normalized_output: bool = False
    """Whether its output went straight into a normalisation, which makes its size irrelevant."""
    weight_read: bool = False
    """Whether another module multiplied by its weight without calling it."""
    feeds_layer: bool = False
    """Whether another layer works on what it gives."""
    is_returned: bool = False
    """Whether the model returns its output, at most reshaped, resized or turned into probabilities."""

    @property
    def is_output(self) -> bool:
        return bool(self.outputs) and self.origin > Origin.CONSTANTS and (self.is_returned or not self.feeds_layer)


@dataclass(frozen=True)
class _Trace:
    """What is known of a tensor. The defaults are safe for one whose making was not seen."""

    origin: Origin = Origin.FEATURES
    centred: bool = False
    clipped: bool = False
    output_of: nn.Module | None = None
    weight_of: nn.Module | None = None
    sources: frozenset[nn.Module] = frozenset()
    """The last layers on the ways to it."""
    readout_of: frozenset[nn.Module] = frozenset()
    """The layers whose outputs it holds, with nothing added."""


class _Tracker(TorchFunctionMode):
    """Follows tensors through the operations between a model's layers."""

    def __init__(self, model: nn.Module, inputs: Any) -> None:
        super().__init__()
        self.uses: dict[nn.Module, LayerUse] = {
            layer: LayerUse() for layer in model.modules() if isinstance(layer, WEIGHTED)
        }
        self.order: list[nn.Module] = []
        self.depth = 0
        self.traces = WeakIdKeyDictionary()
        for tensor in chain(model.parameters(), model.buffers()):
            self.traces[tensor] = _Trace(Origin.CONSTANTS)
        for tensor in tensors_in(inputs):
            self.traces[tensor] = _Trace(Origin.IMAGE)
        for layer in self.uses:
            if (weight := layer._parameters.get("weight")) is not None:
                self.traces[weight] = _Trace(Origin.CONSTANTS, weight_of=layer)

    def trace(self, tensor: Tensor) -> _Trace:
        trace = self.traces.get(tensor, _Trace())
        # Something else may have been written into the tensor that this one is a view of.
        base = self.traces.get(tensor._base, trace) if tensor._base is not None else trace
        return replace(trace, origin=max(trace.origin, base.origin), sources=trace.sources | base.sources)

    def enter_layer(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        self.depth += 1
        self.order.append(layer)
        use, given = self.uses[layer], tensors_in((args, kwargs))[:1]
        trace = self.trace(given[0]) if given else _Trace()
        use.inputs += [tensor.shape for tensor in given]
        use.origin = max(use.origin, trace.origin)
        for source in trace.sources:
            self.uses[source].feeds_layer = True
        use.centred_input &= trace.centred
        use.clipped_input &= trace.clipped

    def leave_layer(self, layer: nn.Module, _: Any, output: Any) -> None:
        use = self.uses[layer]
        if isinstance(output, Tensor):
            use.outputs.append(output.shape)
            origin = Origin.FEATURES if use.origin > Origin.CONSTANTS else Origin.CONSTANTS
            self.traces[output] = _Trace(
                origin, output_of=layer, sources=frozenset([layer]), readout_of=frozenset([layer])
            )
        self.depth -= 1

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        if self.depth == 0 and (results := tensors_in(args[0] if name == "__setitem__" else result)):
            arguments = [*args, *(kwargs or {}).values()]
            trace = self._follow(name, arguments)
            for tensor in results:
                self.traces[tensor] = trace
                if tensor._base is not None and name.endswith("_") and name != "__getitem__":
                    base = self.trace(tensor._base)
                    origin, sources = max(trace.origin, base.origin), trace.sources | base.sources
                    self.traces[tensor._base] = _Trace(origin, sources=sources)
        return result

    def _follow(self, name: str, arguments: list[Any]) -> _Trace:
        """Note what this operation shows of the layers, and return the trace of its result."""
        traces = [self.trace(tensor) for tensor in tensors_in(arguments)] or [_Trace(Origin.CONSTANTS)]
        first, origin = traces[0], max(trace.origin for trace in traces)
        # What is detached, and the boxes of a detector, only steer the layers that follow.
        carriers = [] if name == "detach" else traces[:1] if "roi_" in name else traces
        sources = frozenset().union(*(trace.sources for trace in carriers))
        if name in _PRODUCTS:
            for trace in traces:
                if trace.weight_of is not None:
                    self.uses[trace.weight_of].weight_read = True
            return _Trace(Origin.FEATURES if origin > Origin.CONSTANTS else origin, sources=sources)
        if name in _REARRANGEMENTS:
            return replace(first, origin=origin)
        if name in _NORMS and first.output_of is not None:
            self.uses[first.output_of].normalized_output = True
        clipped = name == "hardtanh" and arguments[1:2] != [0.0]  # ReLU6 is a hardtanh from 0
        output_of = first.output_of if "pool2d" in name else None
        readout_of = frozenset().union(*(trace.readout_of for trace in traces if name in _READOUTS))
        return _Trace(origin, name in _NORMS or clipped, clipped, output_of, sources=sources, readout_of=readout_of)

    def note_result(self, result: Any) -> None:
        for tensor in tensors_in(result):
            for layer in self.trace(tensor).readout_of:
                self.uses[layer].is_returned = True


@dataclass
class Probe:
    uses: dict[nn.Module, LayerUse]
    order: list[nn.Module]
    """The layers as they were called."""
    arguments: Arguments

    @property
    def shape(self) -> list[int] | None:
        """The shape of the example for one sample, if that was one tensor of real numbers."""
        only = self.arguments.args[0] if len(self.arguments.args) == 1 and not self.arguments.kwargs else None
        return [1, *only.shape[1:]] if isinstance(only, Tensor) and only.is_floating_point() else None


def fixed_image_size(model: nn.Module) -> list[int] | None:
    """The height and width that a transformer's patch embedding was built for."""
    sizes = (getattr(module, "img_size", None) for module in model.modules())
    return next((list(size) for size in sizes if isinstance(size, tuple | list) and len(size) == 2), None)


def _flat_input_shape(layer: nn.Module) -> list[int] | None:
    if isinstance(layer, nn.Conv1d):
        return [1, layer.in_channels, 224]
    return [1, layer.in_features] if isinstance(layer, nn.Linear) else None


def usual_input_shape(model: nn.Module) -> list[int] | None:
    """The shape of one input, as far as the model tells."""
    config = getattr(model, "pretrained_cfg", None) or {}
    widths = [module.in_channels for module in model.modules() if isinstance(module, nn.Conv2d)]
    if not widths and not config:
        return next(filter(None, map(_flat_input_shape, model.modules())), None)
    channels, *size = config.get("input_size", (3, 224, 224))
    architecture = getattr(model, "fastbin_architecture", None)
    if asked := (architecture and architecture.arguments.get("img_size")) or getattr(model, "image_size", None):
        size = list(to_2tuple(asked))
    if widths and config:
        channels = widths[0]
    elif widths:  # the stem need not be the first layer that a module defines
        channels = next((width for width in widths if width <= _IMAGE_CHANNELS), widths[0])
    return [1, getattr(model, "in_chans", channels), *(fixed_image_size(model) or size)]


def _noise(shape: Sequence[int]) -> Arguments:
    return Arguments((torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu"),))


def example_inputs(model: nn.Module) -> Arguments | None:
    """Noise in the form of the example that the model was converted with, or else of its usual input."""
    plan = getattr(model, "fastbin_plan", None)
    if plan is not None and plan.inputs is not None:
        return noise_like(plan.inputs).to(model)
    shape = (plan and plan.input_shape) or usual_input_shape(model)
    if shape and len(shape) == 4 and (size := fixed_image_size(model)):
        shape = [*shape[:2], *size]  # a transformer's may have been changed since it was converted
    return _noise(shape).to(model) if shape else None


def probe(model: nn.Module, example: Any = None, around: AbstractContextManager | None = None) -> Probe | None:
    """Run the model on `example`: anything that `arguments_of` reads, or a shape as a list.

    Without one it runs on `example_inputs`, and returns None if the model will not take those. The pass runs
    inside the context `around`. The model's state and the random state stay as they are.
    """
    if isinstance(example, list | tuple) and example and all(isinstance(side, int) for side in example):
        example = _noise(example)
    inputs = example_inputs(model) if example is None else arguments_of(model, example).to(model)
    if inputs is None or next(model.parameters(), None) is None:
        return None
    tracker = _Tracker(model, inputs.tensors())
    with ExitStack() as hooks, torch.random.fork_rng(devices=[]):
        for layer in tracker.uses:
            hooks.enter_context(layer.register_forward_pre_hook(tracker.enter_layer, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(tracker.leave_layer))
        try:
            with evaluating(model), unfused(), use_backend("torch"), around or nullcontext(), tracker:
                result = inputs.call(model)
        except Exception as error:  # whatever the model's own code raises
            if example is None:
                return None
            raise FastbinError(f"The model does not run on the example: {error}") from error
    tracker.note_result(result)
    return Probe(tracker.uses, tracker.order, inputs)


def probe_any_size(model: nn.Module) -> Probe | None:
    """`probe` without an example. A net that flattens its features takes one size only, so common ones are tried."""
    seen, shape = probe(model), usual_input_shape(model)
    if seen is not None or shape is None or len(shape) != 4 or hasattr(model, "pretrained_cfg"):
        return seen
    for side in _OTHER_SIDES:
        with suppress(FastbinError):
            return probe(model, [*shape[:2], side, side])
    return None
