"""Calling any model on an example or a batch, be that a tensor, a tuple, a list or a dict."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fastbin.errors import FastbinError

_IMAGE_KEYS = ("images", "image", "pixel_values", "img", "input", "inputs", "x")


@dataclass(frozen=True)
class Arguments:
    """The arguments of one call of a model. Wherever an example is taken, this says exactly how to pass it."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    def call(self, model: Callable[..., Any]) -> Any:
        return model(*self.args, **self.kwargs)

    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Arguments":
        """The same arguments with each tensor changed, however deep it lies."""
        return Arguments(*tree_map_only(Tensor, change, (self.args, self.kwargs)))

    def to(self, model: nn.Module) -> "Arguments":
        """On the model's device, with the floats in its dtype."""
        like = next((each for each in model.parameters() if each.is_floating_point()), None)
        if like is None:
            return self
        return self.map(lambda tensor: tensor.to(like) if tensor.is_floating_point() else tensor.to(like.device))

    @property
    def lists_images(self) -> bool:
        """Whether the first argument is a list of [C, H, W] images, as detectors take."""
        first = next(iter((*self.args, *self.kwargs.values())), None)
        return isinstance(first, list | tuple) and all(isinstance(each, Tensor) and each.dim() == 3 for each in first)

    @property
    def batch_size(self) -> int:
        if self.lists_images:
            return len((*self.args, *self.kwargs.values())[0])
        return next((len(tensor) for tensor in self.tensors() if tensor.dim()), 1)


def described(arguments: Arguments) -> dict[str, Any] | None:
    """The arguments as JSON, with each tensor's shape for one sample. None if they hold other objects."""
    size = arguments.batch_size

    def describe(value: Any) -> Any:
        if isinstance(value, Tensor):
            shape = [1, *value.shape[1:]] if is_batch and value.dim() else list(value.shape)
            return {"tensor": shape, "dtype": str(value.dtype).removeprefix("torch.")}
        if type(value) in (list, tuple):
            return {type(value).__name__: [describe(item) for item in value]}
        if type(value) is dict and all(isinstance(key, str) for key in value):
            return {"dict": {key: describe(item) for key, item in value.items()}}
        if value is None or isinstance(value, int | float | str):
            return value
        raise TypeError

    is_batch = not arguments.lists_images and all(len(each) == size for each in arguments.tensors() if each.dim())
    with suppress(TypeError):
        return {"args": describe(arguments.args), "kwargs": describe(arguments.kwargs)}
    return None


def noise_like(description: dict[str, Any]) -> Arguments:
    """Arguments of the `described` form: the same noise each time, zeros for integers and True for masks."""
    generator = torch.Generator().manual_seed(0)

    def make(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if "tensor" in node:
            dtype = getattr(torch, node["dtype"])
            if dtype.is_floating_point:
                return torch.randn(node["tensor"], generator=generator, device="cpu")
            return torch.full(node["tensor"], dtype == torch.bool, dtype=dtype, device="cpu")
        if "dict" in node:
            return {key: make(item) for key, item in node["dict"].items()}
        return [*map(make, node["list"])] if "list" in node else tuple(map(make, node["tuple"]))

    return Arguments(make(description["args"]), make(description["kwargs"]))


def tensors_in(tree: Any) -> list[Tensor]:
    """The tensors in nested tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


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


def unwrapped(model: Any) -> nn.Module:
    """The model inside torch.compile's and the data-parallel wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if hasattr(model, "_orig_mod") else model


def _fits(signature: inspect.Signature, arguments: Arguments) -> bool:
    try:
        signature.bind(*arguments.args, **arguments.kwargs)
    except TypeError:
        return False
    return True


def _readings_of_sequence(model: nn.Module, items: tuple | list, labelled: bool) -> list[Arguments]:
    whole, spread = Arguments((items,)), Arguments(tuple(items))
    if not labelled:
        return [spread, whole] if isinstance(items, tuple) else [whole, spread]
    # Labels must not land in an optional argument, so take the fewest items that the model is known to need.
    fewest = getattr(getattr(model, "fastbin_plan", None), "input_count", 1)
    leading = [Arguments(tuple(items[:count])) for count in range(fewest, len(items) + 1)]
    return [whole, *leading] if fewest == 1 else leading


def _readings_of_mapping(signature: inspect.Signature, items: Mapping, labelled: bool) -> list[Arguments]:
    items = dict(items)  # a Hugging Face batch is no dict, and would hide its tensors
    named = {key: value for key, value in items.items() if key in signature.parameters}
    tensors = [value for value in items.values() if isinstance(value, Tensor)]
    images = [items[key] for key in _IMAGE_KEYS if key in items] or [each for each in tensors if each.dim() == 4]
    readings = [Arguments(kwargs=named)] if named else []
    readings.insert(len(readings) if labelled else 0, Arguments(kwargs=items))
    return [*readings, Arguments((items,)), *([Arguments((images[0],))] if len(images) == 1 else [])]


def arguments_of(model: nn.Module, example: Any, labelled: bool = False) -> Arguments:
    """How to pass `example` to the model.

    Args:
        example: A tensor; a tuple or list, of arguments or as one argument; or a dict, of keywords or as
            one argument. If the model's signature allows several readings, the first that runs is taken.
        labelled: Whether it is a loader's batch, whose labels and other extras are to be left out.
    """
    if isinstance(example, Arguments):
        return example
    if not isinstance(example, tuple | list | Mapping):
        return Arguments((example,))
    model = unwrapped(model)
    signature = inspect.signature(model.forward)
    if isinstance(example, Mapping):
        readings = _readings_of_mapping(signature, example, labelled)
    else:
        readings = _readings_of_sequence(model, example, labelled)
    readings = [reading for reading in readings if _fits(signature, reading)]
    if not readings:
        given = f"the keys {list(example)}" if isinstance(example, Mapping) else f"{len(example)} items"
        raise FastbinError(f"{type(model).__name__} takes {signature}, which {given} do not fit.")
    for reading in readings[:-1]:
        # A wrong reading fails in the model's own code, with any error. The last one's error is left to show.
        with suppress(Exception), evaluating(model), torch.random.fork_rng(devices=[]):
            reading.to(model).call(model)
            return reading
    return readings[-1]


def call(model: nn.Module, example: Any) -> Any:
    """The model's output for an example in any form that `arguments_of` reads."""
    return arguments_of(model, example).call(model)
