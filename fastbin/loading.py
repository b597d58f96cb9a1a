"""`fastbin.load`: every kind of model file, by its name."""

from os import PathLike
from pathlib import Path

from torch import nn

from fastbin.deploy import hub
from fastbin.deploy.files import ONNX_SUFFIX, require_for_onnx
from fastbin.deploy.packed import PACKED, unpack
from fastbin.models.files.model_file import read_model_file, restore


def load(source: str | PathLike[str], into: nn.Module | None = None, *, bits: str | None = None) -> nn.Module:
    """A model in evaluation mode on the CPU.

    A saved model can be trained further. A packed file gives the inference engine, and an .onnx file a module that
    calls ONNX Runtime. A detection, segmentation or depth model comes with its heads.

    Args:
        source: A file, a run folder or a Hugging Face Hub name.
        into: A float model of the same kind, if timm cannot build it.
        bits: For a saved multi-bit model, a width such as "w3a4", or "float". An SSQL classifier also gets the head
            that was trained for it.
    """
    path = hub.download(source) if isinstance(source, str) and hub.is_hub_name(source) else Path(source).expanduser()
    if bits is not None:
        from fastbin.tasks.any_width import load_at_width

        return load_at_width(path, bits, into)
    if path.suffix.lower() == ONNX_SUFFIX and not path.is_dir():
        require_for_onnx("onnxruntime")
        from fastbin.deploy.onnx_model import OnnxModel

        return OnnxModel(path).eval()
    file = read_model_file(path)
    model = unpack(file, into) if file.kind == PACKED else restore(file, into)
    if "task" in file.metadata and file.extra and into is None:
        from fastbin.tasks.downstream.files import with_heads

        return with_heads(model, file)
    return model
