"""`fastbin bench`."""

import json as json_format
import statistics
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import torch
from timm.models import split_model_name_tag
from torch import Tensor, nn
from tyro.conf import Positional

import fastbin
from fastbin.cli.opening import is_timm_name, preprocessing_of
from fastbin.deploy import freeze
from fastbin.errors import FastbinError
from fastbin.models.conversion.convert import kind_of
from fastbin.models.conversion.probe import usual_input_shape

_WARMUP_CALLS, _FEWEST_CALLS = 2, 5


@torch.no_grad()
def _median_ms(model: nn.Module, images: Tensor, seconds: float) -> float:
    try:
        for _ in range(_WARMUP_CALLS):  # the first compiles
            model(images)
    except (RuntimeError, AssertionError) as error:
        raise FastbinError(f"The model does not take images of {list(images.shape)}: {error}") from None
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < _FEWEST_CALLS or time.perf_counter() < end:
        start = time.perf_counter()
        model(images)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def _open(source: str) -> nn.Module:
    if is_timm_name(source):
        raise FastbinError(f"There is no file or folder {source!r}. Give a run folder, a model file or an export.")
    model = fastbin.load(source)
    if kind_of(model) == "onnx":
        if hasattr(model, "task"):
            raise FastbinError(f"{source} is a {model.task} model. Give its packed file to time the backbone.")
        return model
    return freeze(model.get_submodule("backbone") if hasattr(model, "task") else model)


def _input_shape(model: nn.Module, image_size: int | None) -> list[int]:
    shape = getattr(model, "input_shape", None)
    if shape is not None:
        return list(shape) if image_size is None else [shape[0], image_size, image_size]
    usual, size = usual_input_shape(model), preprocessing_of(model, image_size).size
    if usual is None:
        raise FastbinError("The model does not tell the shape of its input.")
    return [usual[1], size, size]


def _float_model(model: nn.Module, against: str | None) -> nn.Module:
    if against is not None:
        return fastbin.create_model(split_model_name_tag(against)[0], "float").eval()
    architecture = getattr(model, "fastbin_architecture", None)
    if architecture is None:
        raise FastbinError("The file does not say which float model it comes from. Name one: --against resnet18.")
    return architecture.create().eval()


def _float_times(model: nn.Module, images: Tensor, seconds: float) -> dict[str, float]:
    """PyTorch gets the layout that is faster there."""
    layout = torch.channels_last
    times = {"float, PyTorch": _median_ms(model.to(memory_format=layout), images.to(memory_format=layout), seconds)}  # type: ignore[call-overload]
    if all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        with tempfile.TemporaryDirectory() as folder:
            fastbin.export(model, Path(folder, "float.onnx"), example=images[:1])
            times["float, ONNX Runtime"] = _median_ms(fastbin.load(Path(folder, "float.onnx")), images, seconds)
    return times


def bench(
    model: Positional[str],
    batch_size: int = 1,
    image_size: int | None = None,
    threads: int | None = None,
    seconds: float = 2.0,
    against: str | None = None,
    json: bool = False,
) -> None:
    """Time a model on this CPU, beside its float model.

    Example: fastbin bench photos.safetensors

    Args:
        model: A packed or ONNX file, or a Hugging Face Hub name. A run folder or saved model is timed as if packed.
        batch_size: Images in one call.
        image_size: Side of the input in pixels. None is the size that the model was trained at.
        threads: None is PyTorch's choice, one for each core.
        seconds: Time spent on each line.
        against: The timm name of the float model. None is the one that the file was made from.
        json: Print the medians in milliseconds as JSON.
    """
    for name, number in {"batch-size": batch_size, "image-size": image_size, "threads": threads}.items():
        if number is not None and number < 1:
            raise FastbinError(f"--{name} must be at least 1, not {number}.")
    if not 0 <= seconds < float("inf"):
        raise FastbinError(f"--seconds must be a time of 0 or more, not {seconds}.")
    torch.set_num_threads(threads or torch.get_num_threads())
    network = _open(model)
    float_model = _float_model(network, against)
    images = torch.randn(batch_size, *_input_shape(network, image_size))
    label = "this file, ONNX Runtime" if kind_of(network) == "onnx" else "packed, fastbin"
    times = {label: _median_ms(network, images, seconds)} | _float_times(float_model, images, seconds)
    if json:
        print(json_format.dumps({"input": list(images.shape), "threads": torch.get_num_threads(), "ms": times}))
        return
    print(f"Input {list(images.shape)}, threads: {torch.get_num_threads()}. The median of each call:")
    for name, ms in times.items():
        ratio = "" if name == label else f"  {ms / times[label]:5.2f}x as long"
        print(f"{name:<24}{ms:9.2f} ms{1000 * batch_size / ms:9.0f} images/s{ratio}")
