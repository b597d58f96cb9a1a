"""`fastbin summary` and `fastbin export`."""

from pathlib import Path

from timm.models import split_model_name_tag
from tyro.conf import Positional

import fastbin
from fastbin.cli.opening import is_timm_name, open_trained, preprocessing_of
from fastbin.errors import FastbinError
from fastbin.models.conversion.convert import kind_of
from fastbin.models.conversion.probe import probe, usual_input_shape


def summary(
    model: Positional[str],
    scheme: str | None = None,
    image_size: int | None = None,
    num_classes: int | None = None,
) -> None:
    """Print each layer's bits, size and operations, or why it stays float.

    Example: fastbin summary resnet18 --scheme irnet

    Args:
        model: A timm name, a run folder, a saved or packed file, or a Hugging Face Hub name.
        scheme: For a timm name: how to quantize it. `fastbin list schemes` has the choices.
        image_size: Side of the input in pixels. None is the model's own.
        num_classes: For a timm name: the size of its classifier.
    """
    if is_timm_name(model):
        network = fastbin.create_model(split_model_name_tag(model)[0], scheme or "float", num_classes=num_classes)
    elif scheme is not None or num_classes is not None:
        raise FastbinError(
            f"{model} has a scheme and classes of its own. --scheme and --num-classes go with a timm name."
        )
    else:
        network = fastbin.load(model)
    if kind_of(network) == "onnx":
        raise FastbinError("An ONNX file keeps no list of layers. Give its run folder or packed file.")
    if hasattr(network, "task"):
        print(f"The backbone of a {network.task} model; its heads are float.")
        network = network.get_submodule("backbone")
    size, shape = preprocessing_of(network, image_size).size, usual_input_shape(network)
    print(fastbin.summary(network, shape and [*shape[:2], size, size]))


def export(model: Positional[str], output: Positional[Path], image_size: int | None = None, qdq: bool = False) -> None:
    """Write a model for inference, bit-packed or as ONNX.

    Example: fastbin export runs/photos photos.onnx

    Args:
        model: A run folder, a saved or packed file, a Hugging Face Hub name, or a pretrained timm name.
        output: A .safetensors file, with weights at their true width, or an .onnx file.
        image_size: Side of the input in pixels. None is the size that the model was trained at.
        qdq: Write ONNX in the QuantizeLinear/DequantizeLinear form that compilers read. The default form is
            faster in ONNX Runtime.
    """
    network = open_trained(model)
    preprocessing = preprocessing_of(network, image_size)
    if image_size is not None and (shape := usual_input_shape(network)):
        try:
            probe(network, [*shape[:2], image_size, image_size])
        except FastbinError:
            raise FastbinError(f"{model} does not run at {image_size} px. Try another --image-size.") from None
    fastbin.export(network, output, {"preprocessing": preprocessing.to_json()}, qdq=qdq)
    print(f"Wrote {output} ({output.expanduser().stat().st_size / 1e6:.2f} MB).")
