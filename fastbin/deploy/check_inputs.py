"""The inputs on which an export is traced and checked."""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastbin.deploy.check import require_finite, run_plainly
from fastbin.errors import FastbinError
from fastbin.models.conversion.probe import example_inputs
from fastbin.models.examples import Arguments

_OCTAVES = 5


class DoesNotRun(FastbinError):
    """No input is known on which the model runs."""


class Probe(NamedTuple):
    inputs: Arguments
    """On the CPU, with the floats in float32."""
    batched: list[bool]
    """For each of their tensors, whether its first dimension is the batch, which then holds two samples."""


class Subject(NamedTuple):
    """A trained model, the engine that was made from it, and the inputs on which they must agree."""

    model: nn.Module
    engine: nn.Module
    probe: Probe
    output_name: str | None = None
    """For a graph with one output. None leaves the name to the shape."""


def noise(shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Of deviation 1. In images it has detail at every scale, as photos do: deep layers average white noise away."""
    total = torch.randn(shape, generator=generator, device="cpu")
    if len(shape) != 4:
        return total
    for octave in range(1, _OCTAVES):
        sides = [-(-side // 2**octave) for side in shape[2:]]
        total += F.interpolate(torch.randn(*shape[:2], *sides, generator=generator, device="cpu"), shape[2:])
    return total / _OCTAVES**0.5


def is_blank(tensor: Tensor) -> bool:
    """Whether it holds one float over and over, and so only shows a shape."""
    return tensor.is_floating_point() and tensor.dim() > 0 and bool((tensor == tensor.flatten()[:1]).all())


def usual_example(model: nn.Module, metadata: dict[str, Any]) -> Arguments:
    """An input of the size that the model was trained at or converted for."""
    if (example := example_inputs(model)) is None:
        raise DoesNotRun("The model does not tell the shape of its input. Pass one: export(..., example=x).")
    size = (metadata.get("preprocessing") or {}).get("size")
    match [tensor.shape for tensor in example.tensors()]:
        case [[samples, channels, height, width]] if size and height == width:
            return example.map(lambda _: torch.zeros(samples, channels, size, size))
    return example.map(lambda tensor: torch.zeros_like(tensor) if tensor.is_floating_point() else tensor)


def _two_samples(tensor: Tensor) -> Tensor:
    return tensor[:2] if len(tensor) > 1 else torch.cat([tensor, tensor.flip(-1)])


def _candidates(example: Arguments) -> list[Probe]:
    """The most telling first: with a batch, and with noise for blank tensors."""
    size, generator = example.batch_size, torch.Generator().manual_seed(0)

    def has_batch(tensor: Tensor) -> bool:
        return tensor.shape[:1] == (size,)

    def varied(tensor: Tensor) -> Tensor:
        return noise(tensor.shape, generator) if is_blank(tensor) else tensor

    tensors = example.tensors()
    forms = [Probe(example, [False] * len(tensors))]
    if has_batch(tensors[0]) and not example.lists_images:
        pair = example.map(lambda tensor: _two_samples(tensor) if has_batch(tensor) else tensor)
        forms.insert(0, Probe(pair, [*map(has_batch, tensors)]))
    return [probe for form in forms for probe in (form._replace(inputs=form.inputs.map(varied)), form)]


def probe_for(model: nn.Module, example: Arguments) -> Probe:
    """Inputs like the example, from which the model computes finite outputs."""
    tensors = example.tensors()
    if not tensors or not all(tensor.numel() for tensor in tensors):
        raise FastbinError("The example must hold a batch of inputs, such as torch.zeros(1, 3, 224, 224).")
    if all(tensor.dtype == torch.uint8 for tensor in tensors):
        raise FastbinError("The example must be a batch of floats, such as torch.zeros(1, 3, 224, 224).")
    example = example.map(lambda t: t.detach().to("cpu", torch.float32 if t.is_floating_point() else t.dtype))
    *preferred, last = _candidates(example)
    for probe in preferred:
        with suppress(Exception):  # whatever the model's own code raises; the last try shows it
            require_finite(run_plainly(model, probe.inputs), "The model's output")
            return probe
    try:
        outputs = run_plainly(model, last.inputs)
    except Exception as error:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors)
        raise DoesNotRun(f"The model does not run on an input of shape {shapes}: {error}") from error
    require_finite(outputs, "The model's output")
    return last
