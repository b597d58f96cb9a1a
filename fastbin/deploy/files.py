"""`fastbin.export`."""

import json
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastbin.data.record import for_export
from fastbin.deploy import check_packed
from fastbin.deploy.check import Differs
from fastbin.deploy.check_inputs import DoesNotRun, Subject, probe_for, usual_example
from fastbin.deploy.packed import PACKED, freeze, pack
from fastbin.errors import FastbinError
from fastbin.models.conversion.convert import kind_of
from fastbin.models.examples import Arguments, arguments_of, unwrapped
from fastbin.models.files.labels import metadata_of
from fastbin.models.files.model_file import read_model_file, write_atomically, write_model_file

ONNX_SUFFIX, PACKED_SUFFIX = ".onnx", ".safetensors"
_ANOTHER_NAME = "Choose another name, or delete it."


def require_for_onnx(*packages: str) -> None:
    if missing := [package for package in packages if find_spec(package) is None]:
        raise FastbinError(f"ONNX needs {' and '.join(missing)}: pip install 'fastbin[onnx]'.")


def _refuse_to_lose(path: Path) -> None:
    """Only an earlier export is replaced, since it can be made again."""
    if not path.is_file() or path.stat().st_size == 0:
        return
    foreign = FastbinError(f"{path} exists and is no earlier export. {_ANOTHER_NAME}")
    if path.suffix.lower() == ONNX_SUFFIX:
        from fastbin.deploy.onnx_export import is_export

        if not is_export(path.read_bytes()):
            raise foreign
        return
    try:
        kind = read_model_file(path).kind
    except FastbinError:
        raise foreign from None
    if kind != PACKED:
        raise FastbinError(f"{path} is a trainable model, and an export cannot be trained further. {_ANOTHER_NAME}")


def check_target(path: Path, qdq: bool = False) -> None:
    """Refuse a path that `export` could not or would not write."""
    is_onnx = path.suffix.lower() == ONNX_SUFFIX
    if not is_onnx and path.suffix.lower() != PACKED_SUFFIX:
        raise FastbinError(f"The name of an export ends in {PACKED_SUFFIX} or {ONNX_SUFFIX}, unlike {path}.")
    if qdq and not is_onnx:
        raise FastbinError(f"The QDQ form is one of ONNX files, and {path} is not one.")
    if is_onnx:
        require_for_onnx("onnx", "onnxscript", "onnxruntime")
    _refuse_to_lose(path)


def _has_heads(model: nn.Module) -> bool:
    """Whether it is a detection, segmentation or depth model. Importing their class would slow every `load`."""
    return hasattr(model, "load_heads")


def _metadata(model: Any, given: dict[str, Any] | None) -> dict[str, Any]:
    metadata = {**metadata_of(model.backbone if _has_heads(model) else model), **(given or {})}
    if _has_heads(model):
        metadata |= model.description()
    try:
        return json.loads(json.dumps(for_export(metadata)))
    except TypeError as error:
        raise FastbinError(f"Metadata must be JSON: {error}.") from error


def _subject(model: nn.Module, engine: nn.Module, example: Arguments | None, metadata: dict[str, Any]) -> Subject:
    return Subject(model, engine, probe_for(model, example or usual_example(model, metadata)))


def _write_packed(
    model: Any, target: Path, metadata: dict[str, Any], example: Arguments | None, into: nn.Module | None
) -> None:
    packs = model.backbone if _has_heads(model) else model
    file = replace(pack(packs, metadata), extra=model.head_state() if _has_heads(model) else {})
    stored = check_packed.as_stored(file)
    engine = check_packed.engine_of(stored, packs, into)
    try:
        if _has_heads(model):
            from fastbin.deploy.tasks import packed_subject

            check_packed.compare_whole(packed_subject(model, engine, stored, example))
        else:
            check_packed.compare_whole(_subject(model, engine, example, metadata))
    except DoesNotRun:
        if example is not None:
            raise
        check_packed.compare_layers(engine, packs)
    except Differs as difference:
        raise Differs(f"{difference}.{check_packed.likely_cause(model)}".removesuffix(".")) from None
    write_model_file(file, target)


def _write_onnx(model: Any, target: Path, metadata: dict[str, Any], example: Arguments | None, qdq: bool) -> None:
    from fastbin.deploy.onnx_export import to_onnx

    if _has_heads(model):
        from fastbin.deploy.tasks import task_subject

        subject = task_subject(model, freeze(model), example)
    else:
        subject = _subject(model, freeze(model), example, metadata)
    match [tensor.shape for tensor in subject.probe.inputs.tensors()]:
        case [[_, _, height, width]] if height == width and metadata.get("preprocessing"):
            metadata = metadata | {"preprocessing": metadata["preprocessing"] | {"size": width}}
    write_atomically(target, to_onnx(subject, metadata, qdq).SerializeToString())


def export(
    model: nn.Module,
    path: str | PathLike[str],
    metadata: dict[str, Any] | None = None,
    *,
    example: Any = None,
    qdq: bool = False,
    into: nn.Module | None = None,
) -> None:
    """Write the model for inference: bit-packed to a .safetensors file, or as an .onnx graph.

    The export is run and compared with the model first. If it differs, is not finite or rests on guessed
    ranges, a FastbinError says so and `path` stays as it was. Of existing files, only an export is replaced.

    Args:
        metadata: Any JSON, laid over the model's own. "classes" and "preprocessing" are what `predict` reads.
        example: An input for that comparison: a tensor, or a tuple, list or dict of them. An ONNX graph takes
            inputs of its shapes, in batches of any size. The default is noise of the size of training.
        qdq: For ONNX, write float operators between QuantizeLinear and DequantizeLinear, which runtimes fuse
            to int8. This also rounds the convolutions' outputs and the shortcuts to 8 bits.
        into: For a packed file, what `fastbin.load(path, into)` will be given, if that has hooks or a replaced
            `forward` which its class does not add.
    """
    target, model = Path(path).expanduser(), unwrapped(model)
    is_onnx, metadata = target.suffix.lower() == ONNX_SUFFIX, _metadata(model, metadata)
    if kind_of(model) == "onnx":
        raise FastbinError("An ONNX model cannot be exported again. Start from its run folder or packed file.")
    if into is not None and is_onnx:
        raise FastbinError("An ONNX file holds the model's code too, so it is not loaded `into` anything.")
    check_target(target, qdq)
    with ExitStack() as stack:
        devices = {"cpu", *(tensor.device.type for tensor in chain(model.parameters(), model.buffers()))}
        for device in filter(torch.amp.is_autocast_available, devices):
            stack.enter_context(torch.autocast(device, enabled=False))
        if example is not None:
            example = Arguments((example,)) if _has_heads(model) else arguments_of(model, example)
        try:
            if is_onnx:
                _write_onnx(model, target, metadata, example, qdq)
            else:
                _write_packed(model, target, metadata, example, into)
        except Differs as difference:
            raise FastbinError(f"The export differs from the model, so {path} was not written. {difference}.") from None
