"""Checking a packed file: it holds a model's tensors, and nothing of the Python that was attached to it."""

import inspect
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from fastbin.deploy.check import Differs, compare, record
from fastbin.deploy.check_inputs import Subject, noise
from fastbin.deploy.packed import freeze, is_packed, unpack
from fastbin.errors import FastbinError
from fastbin.layers import QuantLayer, quantized_layers
from fastbin.layers.derived import plain_copy
from fastbin.models.examples import Arguments
from fastbin.models.files.model_file import ModelFile, read_model_file, write_model_file

_REBUILT_HOOKS = ("fastbin.", "torch.nn.utils.", "timm.")  # conversion, packing and timm's constructors see to these


class _Attachment(NamedTuple):
    description: str
    remove: Callable[[], Any]


def _function_of(call: Any) -> Any:
    """The function or class whose code a callable runs."""
    while isinstance(call, partial):
        call = call.func
    return call if inspect.isroutine(call) else type(call)


def _attachments(model: nn.Module) -> Iterator[_Attachment]:
    """The hooks and replaced `forward`s that the model's own classes did not put there."""
    classes = {kind for module in model.modules() for kind in type(module).__mro__}
    own = tuple(f"{kind.__qualname__}." for kind in classes if not kind.__module__.startswith("torch."))

    def is_own(call: Any) -> bool:
        return getattr(_function_of(call), "__qualname__", "").startswith(own)

    for name, module in model.named_modules():
        if "forward" in vars(module) and not is_own(module.forward):
            yield _Attachment(f"the replaced forward of {name or 'the model'}", partial(delattr, module, "forward"))
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in list(hooks.items()):
                if not (is_own(hook) or str(_function_of(hook).__module__).startswith(_REBUILT_HOOKS)):
                    yield _Attachment(f"the hook on {name or 'the model'}", partial(hooks.pop, key))


def likely_cause(model: nn.Module) -> str:
    """A sentence on what a packed file of the model would lose, or nothing."""
    lost = [attachment.description for attachment in _attachments(model)]
    if not lost:
        return ""
    return (
        f" A packed file does not hold {' or '.join(lost[:3])}. Move that code into the model's class, "
        "pass the `into` that will load the file, or export to ONNX."
    )


def as_stored(file: ModelFile) -> ModelFile:
    """The file as it will be read from disk."""
    with tempfile.TemporaryDirectory() as folder:
        write_model_file(file, path := Path(folder) / "packed.safetensors")
        return read_model_file(path)


def engine_of(file: ModelFile, model: nn.Module, into: nn.Module | None) -> nn.Module:
    """What `fastbin.load(path, into)` will give. If it needs an `into`, assume a fresh model of the same class."""
    if into is not None or file.architecture is not None:
        return unpack(file, into)
    fresh = plain_copy(model)
    for attachment in _attachments(fresh):
        attachment.remove()
    return freeze(fresh) if is_packed(fresh) else unpack(file, fresh)


def compare_whole(subject: Subject) -> None:
    """Raise `Differs` unless the engine computes what the model does."""
    try:
        result = record(subject.engine, subject.probe.inputs)
    except Exception as error:  # whatever the model's own code raises without what was attached to it
        raise Differs(f"It does not run ({error})") from error
    compare(result, subject.model, subject.probe.inputs)


def _input_of(layer: QuantLayer) -> torch.Size:
    if isinstance(layer, nn.modules.conv._ConvNd):
        reaches = zip(layer.kernel_size, layer.dilation, layer._reversed_padding_repeated_twice[::-2], strict=True)
        return torch.Size([2, layer.in_channels, *(taps * dilation + pad for taps, dilation, pad in reaches)])
    return torch.Size([2, layer.latent_weight().shape[1]])


def compare_layers(engine: nn.Module, model: nn.Module) -> None:
    """Compare each quantized layer on its own, for a model whose input is not known."""
    if (attachment := next(_attachments(model), None)) is not None:
        raise FastbinError(
            f"A packed file does not hold {attachment.description}, and the model does not tell the shape of its "
            "input, so the export cannot be checked. Pass one: export(..., example=x)."
        )
    generator = torch.Generator().manual_seed(0)
    for name, layer in quantized_layers(model).items():
        inputs = Arguments((noise(_input_of(layer), generator),))
        try:
            compare(record(engine.get_submodule(name), inputs), layer, inputs)
        except Differs as difference:
            raise Differs(f"{difference}, in {name}") from None
