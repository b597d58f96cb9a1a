"""One forward pass that shows which layers run, on what, and what becomes of their outputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from fastbin.errors import FastbinError
from fastbin.layers import unfused
from fastbin.ops.backend import use_backend

WEIGHTED = (nn.Linear, nn.modules.conv._ConvNd, nn.MultiheadAttention)
_IMAGE_CHANNELS = 4  # at most, as a rule
_NORMS = {"batch_norm", "layer_norm", "group_norm", "rms_norm", "instance_norm"}
_PRODUCTS = {"linear", "conv2d", "matmul", "einsum", "embedding", "multi_head_attention_forward"}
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
    centred_input: bool = True
    """Whether its input always came straight from a normalisation or from a hardtanh around 0."""
    clipped_input: bool = True
    """Whether it always came from such a hardtanh, which marks a net that was built for signs."""
    normalized_output: bool = False
    """Whether its output went straight into a normalisation, which makes its size irrelevant."""
    weight_read: bool = False
    """Whether another module multiplied by its weight without calling it."""


@dataclass(frozen=True)
class _Trace:
    """What is known of a tensor. The defaults are safe for one whose making was not seen."""

    origin: Origin = Origin.FEATURES
    centred: bool = False
    clipped: bool = False
    output_of: nn.Module | None = None
    weight_of: nn.Module | None = None


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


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
        for tensor in _tensors(inputs):
            self.traces[tensor] = _Trace(Origin.IMAGE)
        for layer in self.uses:
            if (weight := layer._parameters.get("weight")) is not None:
                self.traces[weight] = _Trace(Origin.CONSTANTS, weight_of=layer)

    def trace(self, tensor: Tensor) -> _Trace:
        trace = self.traces.get(tensor, _Trace())
        # Something else may have been written into the tensor that this one is a view of.
        base = self.traces.get(tensor._base, trace) if tensor._base is not None else trace
        return replace(trace, origin=max(trace.origin, base.origin))

    def enter_layer(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        self.depth += 1
        self.order.append(layer)
        use, trace = self.uses[layer], next(map(self.trace, _tensors((args, kwargs))), _Trace())
        use.origin = max(use.origin, trace.origin)
        use.centred_input &= trace.centred
        use.clipped_input &= trace.clipped

    def leave_layer(self, layer: nn.Module, _: Any, output: Any) -> None:
        use = self.uses[layer]
        if isinstance(output, Tensor):
            use.outputs.append(output.shape)
            origin = Origin.FEATURES if use.origin > Origin.CONSTANTS else Origin.CONSTANTS
            self.traces[output] = _Trace(origin, output_of=layer)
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
        if self.depth == 0 and (results := _tensors(args[0] if name == "__setitem__" else result)):
            arguments = [*args, *(kwargs or {}).values()]
            trace = self._follow(name, arguments)
            for tensor in results:
                self.traces[tensor] = trace
                if tensor._base is not None and name.endswith("_") and name != "__getitem__":
                    origin = max(trace.origin, self.trace(tensor._base).origin)
                    self.traces[tensor._base] = _Trace(origin)
        return result

    def _follow(self, name: str, arguments: list[Any]) -> _Trace:
        """Note what this operation shows of the layers, and return the trace of its result."""
        traces = [self.trace(tensor) for tensor in _tensors(arguments)] or [_Trace(Origin.CONSTANTS)]
        first, origin = traces[0], max(trace.origin for trace in traces)
        if name in _PRODUCTS:
            for trace in traces:
                if trace.weight_of is not None:
                    self.uses[trace.weight_of].weight_read = True
            return _Trace(Origin.FEATURES if origin > Origin.CONSTANTS else origin)
        if name in _REARRANGEMENTS:
            return replace(first, origin=origin)
        if name in _NORMS and first.output_of is not None:
            self.uses[first.output_of].normalized_output = True
        clipped = name == "hardtanh" and arguments[1:2] != [0.0]  # ReLU6 is a hardtanh from 0
        output_of = first.output_of if "pool2d" in name else None
        return _Trace(origin, name in _NORMS or clipped, clipped, output_of)


@dataclass
class Probe:
    uses: dict[nn.Module, LayerUse]
    order: list[nn.Module]
    """The layers as they were called."""
    shape: list[int] | None
    """The shape of the example for one sample, if that was one tensor of real numbers."""
    batch_size: int


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients, after which each module is back in its own mode."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(modes[model])  # lets modules drop what they cached for evaluation
        for module, training in modes.items():
            module.training = training


def fixed_image_size(model: nn.Module) -> list[int] | None:
    """The height and width that a transformer's patch embedding was built for."""
    sizes = (getattr(module, "img_size", None) for module in model.modules())
    return next((list(size) for size in sizes if isinstance(size, tuple | list) and len(size) == 2), None)


def usual_input_shape(model: nn.Module) -> list[int] | None:
    """The shape of one input, as far as the model tells."""
    config = getattr(model, "pretrained_cfg", None) or {}
    widths = [module.in_channels for module in model.modules() if isinstance(module, nn.Conv2d)]
    if not widths and not config:
        return next(([1, each.in_features] for each in model.modules() if isinstance(each, nn.Linear)), None)
    channels, *size = config.get("input_size", (3, 224, 224))
    if widths and config:
        channels = widths[0]
    elif widths:  # the stem need not be the first layer that a module defines
        channels = next((width for width in widths if width <= _IMAGE_CHANNELS), widths[0])
    return [1, getattr(model, "in_chans", channels), *(fixed_image_size(model) or size)]


def probe(model: nn.Module, example: Any = None) -> Probe | None:
    """Run the model on `example`: a tensor, a tuple of arguments, or a shape as a list.

    Without one it runs on the model's usual input, and returns None if the model will not take that.
    The model's state and the random state stay as they are.
    """
    parameter = next(model.parameters(), None)
    inputs = usual_input_shape(model) if example is None else example
    if parameter is None or inputs is None:
        return None
    if isinstance(inputs, list | torch.Size) and all(isinstance(side, int) for side in inputs):
        inputs = torch.randn(inputs, generator=torch.Generator().manual_seed(0), device="cpu").to(parameter)
    tracker = _Tracker(model, inputs)
    with ExitStack() as hooks, torch.random.fork_rng(devices=[]):
        for layer in tracker.uses:
            hooks.enter_context(layer.register_forward_pre_hook(tracker.enter_layer, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(tracker.leave_layer))
        try:
            with evaluating(model), unfused(), use_backend("torch"), tracker:
                model(*inputs) if isinstance(inputs, tuple) else model(inputs)
        except Exception as error:  # whatever the model's own code raises
            if example is None:
                return None
            raise FastbinError(f"The model does not run on the example: {error}") from error
    if isinstance(inputs, Tensor) and inputs.is_floating_point():
        return Probe(tracker.uses, tracker.order, [1, *inputs.shape[1:]], len(inputs))
    return Probe(tracker.uses, tracker.order, None, 1)
