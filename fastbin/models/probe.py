"""One forward pass that shows which layers run, on what, and what becomes of their outputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fastbin.errors import FastbinError
from fastbin.layers import unfused
from fastbin.ops.backend import use_backend

WEIGHTED = (nn.Linear, nn.modules.conv._ConvNd, nn.MultiheadAttention)
_NORMS = {"batch_norm", "layer_norm", "group_norm", "rms_norm", "instance_norm"}
_PRODUCTS = {"linear", "conv2d", "matmul", "einsum", "multi_head_attention_forward"}
_REARRANGEMENTS = {
    "view", "reshape", "permute", "transpose", "flatten", "unflatten", "contiguous", "squeeze", "unsqueeze",
    "roll", "__getitem__", "dropout", "to",
}  # fmt: skip


@dataclass
class LayerUse:
    """What a pass showed of one layer."""

    outputs: list[torch.Size] = field(default_factory=list)
    """The shape of its output at each call."""
    centred_input: bool = True
    """Whether its input always came straight from a normalisation or from a hardtanh around 0."""
    normalized_output: bool = False
    """Whether its output went straight into a normalisation, which makes its size irrelevant."""
    weight_read: bool = False
    """Whether another module multiplied by its weight without calling it."""


class _Tracker(TorchFunctionMode):
    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self.uses = {layer: LayerUse() for layer in layers}
        self.order: list[nn.Module] = []
        self.depth = 0
        self.centred, self.producer, self.owner = (
            WeakIdKeyDictionary(),
            WeakIdKeyDictionary(),
            WeakIdKeyDictionary(),
        )
        for layer in layers:
            if (weight := layer._parameters.get("weight")) is not None:
                self.owner[weight] = layer

    def enter_layer(self, layer: nn.Module, args: tuple[Any, ...]) -> None:
        self.depth += 1
        self.uses[layer].centred_input &= (
            bool(args) and isinstance(args[0], Tensor) and args[0] in self.centred
        )
        self.order.append(layer)

    def leave_layer(self, layer: nn.Module, _: Any, output: Any) -> None:
        self.depth -= 1
        if isinstance(output, Tensor):
            self.uses[layer].outputs.append(output.shape)
            self.producer[output] = layer

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        tensors = [value for value in (*args, *(kwargs or {}).values()) if isinstance(value, Tensor)]
        if self.depth == 0 and tensors:
            self._note(
                getattr(function, "__name__", ""), tensors, result, [*args[1:], *(kwargs or {}).values()]
            )
        return result

    def _note(self, name: str, tensors: list[Tensor], result: Any, options: list[Any]) -> None:
        if name in _PRODUCTS:
            for layer in filter(None, map(self.owner.get, tensors)):
                self.uses[layer].weight_read = True
        if not isinstance(result, Tensor):
            return
        producer, centred = self.producer.pop(tensors[0], None), tensors[0] in self.centred
        if producer is not None and result is not tensors[0]:
            self.producer[tensors[0]] = producer
        if name in _NORMS and producer is not None:
            self.uses[producer].normalized_output = True
        if producer is not None and (name in _REARRANGEMENTS or "pool2d" in name):
            self.producer[result] = producer
        if (
            name in _NORMS
            or (name == "hardtanh" and options[:1] != [0.0])
            or (centred and name in _REARRANGEMENTS)
        ):
            self.centred[result] = True
        else:
            self.centred.pop(result, None)  # an activation may work in place


@dataclass
class Probe:
    uses: dict[nn.Module, LayerUse]
    order: list[nn.Module]
    shape: list[int] | None
    """The shape of the example, if that was one tensor of real numbers."""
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


def usual_input_shape(model: nn.Module) -> list[int] | None:
    """The shape of one input, as far as the model tells."""
    first = next((module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)), None)
    config = getattr(model, "pretrained_cfg", None) or {}
    if first is None or (isinstance(first, nn.Linear) and not config):
        return first and [1, first.in_features]  # type: ignore[list-item, return-value]
    channels, *size = config.get("input_size", (3, 224, 224))
    sized = (getattr(module, "img_size", None) for module in model.modules())
    size = next((list(pair) for pair in sized if isinstance(pair, tuple | list) and len(pair) == 2), size)
    return [
        1,
        getattr(model, "in_chans", first.in_channels if isinstance(first, nn.Conv2d) else channels),
        *size,
    ]


def probe(model: nn.Module, example: Any = None) -> Probe | None:
    """Run the model on `example`: a tensor, a tuple of arguments, or a shape as a list.

    Without one it runs on the model's usual input, and returns None if the model will not take that.
    The model's state and the random state stay as they are.
    """
    parameter = next(model.parameters(), None)
    shape = usual_input_shape(model) if example is None else example
    if parameter is None or shape is None:
        return None
    inputs = shape
    if isinstance(shape, list | torch.Size):
        inputs = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(parameter)
    tracker = _Tracker([module for module in model.modules() if isinstance(module, WEIGHTED)])
    with ExitStack() as stack:
        for layer in tracker.uses:
            stack.enter_context(layer.register_forward_pre_hook(tracker.enter_layer))
            stack.enter_context(layer.register_forward_hook(tracker.leave_layer))
        for context in (
            torch.random.fork_rng(devices=[]),
            evaluating(model),
            unfused(),
            use_backend("torch"),
            tracker,
        ):
            stack.enter_context(context)
        try:
            model(*inputs) if isinstance(inputs, tuple) else model(inputs)
        except Exception as error:
            if example is None:
                return None
            raise FastbinError(f"The model does not run on the example: {error}") from error
    is_plain = isinstance(inputs, Tensor) and inputs.is_floating_point()
    return Probe(
        tracker.uses,
        tracker.order,
        [1, *inputs.shape[1:]] if is_plain else None,
        len(inputs) if is_plain else 1,
    )
