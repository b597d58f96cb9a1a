"""`fastbin.export` and `fastbin.load`: every kind of model file, by its name."""

from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

from timm.utils import unwrap_model as unwrapped
from torch import Tensor, nn

from fastbin.deploy import hub
from fastbin.deploy.packed import PACKED, freeze, pack, unpack
from fastbin.errors import FastbinError
from fastbin.models.files import read_model_file, restore, write_atomically, write_model_file

Source = str | PathLike[str]
ONNX_SUFFIX, PACKED_SUFFIX = ".onnx", ".safetensors"


def _require(*packages: str) -> None:
    if missing := [package for package in packages if find_spec(package) is None]:
        raise FastbinError(f"ONNX needs {' and '.join(missing)}: pip install 'fastbin[onnx]'.")


def _refuse_to_lose_training_state(path: Path) -> None:
    try:
        kind = read_model_file(path).kind if path.is_file() else PACKED
    except FastbinError:
        return
    if kind != PACKED:
        raise FastbinError(
            f"{path} is a trainable model, and an export cannot be trained further. Choose another name, or delete it."
        )


def export(
    model: nn.Module,
    path: Source,
    metadata: dict[str, Any] | None = None,
    *,
    example: Tensor | None = None,
    qdq: bool = False,
) -> None:
    """Write the model for inference: bit-packed to a .safetensors file, or as an .onnx graph.

    Args:
        metadata: Any JSON, laid over the model's own. "classes" and "preprocessing" are what `predict` reads.
        example: For ONNX, an input of the shape to export; any batch size will run. The default is the
            size that the model was trained at.
        qdq: For ONNX, write float operators between QuantizeLinear and DequantizeLinear, for compilers that
            read that form, in place of the integer operators that suit ONNX Runtime.
    """
    target, model = Path(path).expanduser(), unwrapped(model)
    suffix, metadata = target.suffix.lower(), {**getattr(model, "metadata", {}), **(metadata or {})}
    if suffix not in (ONNX_SUFFIX, PACKED_SUFFIX):
        raise FastbinError(f"The name of an export ends in {PACKED_SUFFIX} or {ONNX_SUFFIX}, unlike {path}.")
    if hasattr(model, "load_heads"):
        raise FastbinError(f"This is a {model.task} model. Only classifiers and backbones can be exported.")
    if getattr(model, "fastbin_kind", None) == "onnx":
        raise FastbinError(
            "An ONNX model cannot be exported again. Start from its run folder or packed file."
        )
    _refuse_to_lose_training_state(target)
    if suffix == PACKED_SUFFIX:
        if qdq:
            raise FastbinError(f"The QDQ form is one of ONNX files, and {path} is not one.")
        write_model_file(pack(model, metadata), target)
        return
    _require("onnx", "onnxscript")
    from fastbin.deploy.onnx_export import to_onnx

    write_atomically(target, to_onnx(freeze(model), metadata, example, qdq).SerializeToString())


def locate(source: Source) -> Path:
    """The file or run folder on this machine. A Hub name is downloaded first."""
    return (
        hub.download(source)
        if isinstance(source, str) and hub.is_hub_name(source)
        else Path(source).expanduser()
    )


def load(source: Source, into: nn.Module | None = None) -> nn.Module:
    """A model in evaluation mode on the CPU, from a file, a run folder or a Hugging Face Hub name.

    A saved model can be trained further. A packed file gives the inference engine, and an .onnx file a
    module that calls ONNX Runtime. A model that is not from timm needs `into`, a float one of its kind.
    """
    path = locate(source)
    if path.suffix.lower() == ONNX_SUFFIX and not path.is_dir():
        _require("onnxruntime")
        from fastbin.deploy.onnx_model import OnnxModel

        return OnnxModel(path).eval()
    file = read_model_file(path)
    if "task" in file.metadata and file.extra and into is None:
        from fastbin.evaluation.downstream.files import load_downstream

        return load_downstream(path)
    return unpack(file, into) if file.kind == PACKED else restore(file, into)
