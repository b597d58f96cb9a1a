"""`fastbin.export`."""

from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fastbin.deploy.packed import PACKED, freeze, pack
from fastbin.errors import FastbinError
from fastbin.models.conversion.convert import kind_of
from fastbin.models.files.model_file import IMAGE_RECORD, read_model_file, unwrapped, write_atomically, write_model_file

ONNX_SUFFIX, PACKED_SUFFIX = ".onnx", ".safetensors"
ONNX_METADATA_KEY, ONNX_SLICES_KEY = "fastbin", "fastbin.may_slice"


def require_for_onnx(*packages: str) -> None:
    if missing := [package for package in packages if find_spec(package) is None]:
        raise FastbinError(f"ONNX needs {' and '.join(missing)}: pip install 'fastbin[onnx]'.")


def _refuse_to_lose_weights(path: Path) -> None:
    """Of safetensors files only an earlier export is replaced, since it can be made again."""
    if not path.is_file() or path.stat().st_size == 0:
        return
    try:
        kind = read_model_file(path).kind
    except FastbinError:
        raise FastbinError(f"{path} exists and is no earlier export. Choose another name, or delete it.") from None
    if kind != PACKED:
        raise FastbinError(
            f"{path} is a trainable model, and an export cannot be trained further. Choose another name, or delete it."
        )


def export(
    model: nn.Module,
    path: str | PathLike[str],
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
    if IMAGE_RECORD in metadata:  # the training images' part may outweigh a packed model
        metadata[IMAGE_RECORD] = metadata[IMAGE_RECORD] | {"trained_on": ""}
    if suffix not in (ONNX_SUFFIX, PACKED_SUFFIX):
        raise FastbinError(f"The name of an export ends in {PACKED_SUFFIX} or {ONNX_SUFFIX}, unlike {path}.")
    if hasattr(model, "load_heads"):
        raise FastbinError(f"This is a {model.task} model. Only classifiers and backbones can be exported.")
    if kind_of(model) == "onnx":
        raise FastbinError("An ONNX model cannot be exported again. Start from its run folder or packed file.")
    if suffix == PACKED_SUFFIX:
        if qdq:
            raise FastbinError(f"The QDQ form is one of ONNX files, and {path} is not one.")
        _refuse_to_lose_weights(target)
        write_model_file(pack(model, metadata), target)
        return
    require_for_onnx("onnx", "onnxscript")
    from fastbin.deploy.onnx_export import to_onnx

    write_atomically(target, to_onnx(freeze(model), metadata, example, qdq).SerializeToString())
