"""`fastbin summary` and `fastbin export`."""

from pathlib import Path

import torch
from timm.models import split_model_name_tag
from torch import nn
from tyro.conf import Positional

import fastbin
from fastbin.cli.opening import is_timm_name, open_trained, preprocessing_of
from fastbin.deploy.check_inputs import DoesNotRun
from fastbin.errors import FastbinError
from fastbin.models.conversion.convert import kind_of
from fastbin.models.conversion.probe import usual_input_shape
from fastbin.tasks.any_width import load_at_width


def summary(
    model: Positional[str],
    scheme: str | None = None,
    image_size: int | None = None,
    num_classes: int | None = None,
    overrides: tuple[str, ...] = (),
) -> None:
    """Print each layer's bits, size and operations, or why it stays float.

    Example: fastbin summary resnet18 --scheme irnet

    Args:
        model: A timm name, a run folder, a saved or packed file, or a Hugging Face Hub name.
        scheme: For a timm name: how to quantize it. `fastbin list schemes` has the choices.
        image_size: Side of the input in pixels. None is the model's own.
        num_classes: For a timm name: the size of its classifier.
        overrides: For a timm name: other schemes for some layers, as in 'layer1.*=w8a8' or 'last=w8a8'.
    """
    if is_timm_name(model):
        name = split_model_name_tag(model)[0]
        network = fastbin.create_model(name, scheme or "float", num_classes=num_classes, overrides=overrides)
    elif scheme is not None or num_classes is not None or overrides:
        raise FastbinError(
            f"{model} has a scheme and classes of its own. --scheme, --overrides and --num-classes go with a timm name."
        )
    else:
        network = fastbin.load(model)
    if kind_of(network) == "onnx":
        raise FastbinError("An ONNX file keeps no list of layers. Give its run folder or packed file.")
    if hasattr(network, "task"):
        print(f"The backbone of a {network.task} model; its heads are float.")
        network = network.get_submodule("backbone")
    size, shape = preprocessing_of(network, image_size).size, usual_input_shape(network)
    is_square = shape is not None and len(shape) == 4 and (image_size is not None or shape[2] == shape[3])
    print(fastbin.summary(network, [*shape[:2], size, size] if shape and is_square else None))


def _open(model: str, bits: str | None) -> nn.Module:
    if not is_timm_name(model):
        return fastbin.load(model) if bits is None else load_at_width(model, bits)
    if bits is not None:
        raise FastbinError(f"--bits goes with a saved multi-bit model. `fastbin quantize` makes one from {model}.")
    return open_trained(model)


def export(
    model: Positional[str],
    output: Positional[Path],
    image_size: int | None = None,
    image_width: int | None = None,
    qdq: bool = False,
    bits: str | None = None,
) -> None:
    """Write a model for inference, bit-packed or as ONNX, once it has been checked against the trained one.

    Example: fastbin export runs/photos photos.onnx

    Args:
        model: A run folder, a saved or packed file, a Hugging Face Hub name, or a pretrained timm name.
        output: A .safetensors file, with weights at their true width, or an .onnx file.
        image_size: Side of the input in pixels. None is the size that the model was trained at.
        image_width: For inputs that are not square, their width. --image-size is then their height.
        qdq: Write ONNX in the QuantizeLinear/DequantizeLinear form that runtimes fuse to int8. It is the fastest
            for 8-bit models, and rounds more than training did.
        bits: For a saved multi-bit model or an SSQL evaluation's run: the widths to export at, such as w3a4, or float.
    """
    if image_width is not None and image_size is None:
        raise FastbinError("--image-width needs the height too, as --image-size.")
    if any(side is not None and side < 1 for side in (image_size, image_width)):
        raise FastbinError("The image size must be positive.")
    network = _open(model, bits)
    has_heads, example = hasattr(network, "task"), None
    metadata = {} if has_heads else {"preprocessing": preprocessing_of(network, image_size).to_json()}
    shape = [1, 3] if has_heads else usual_input_shape(network)
    if image_size is not None and shape:
        example = torch.zeros(*shape[:2], image_size, image_width or image_size)
    try:
        fastbin.export(network, output, metadata, example=example, qdq=qdq)
    except DoesNotRun:
        if example is None:
            raise
        size = image_size if image_width is None else f"{image_size} x {image_width}"
        raise FastbinError(f"{model} does not run at {size} px. Try another --image-size.") from None
    print(f"Wrote {output} ({output.expanduser().stat().st_size / 1e6:.2f} MB).")
