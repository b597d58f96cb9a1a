"""An exported ONNX file as a module."""

import inspect
import json
import math
import os
import platform
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten_with_path, tree_map_only
from torchvision.models.detection.roi_heads import paste_masks_in_image

from fastbin.errors import FastbinError
from fastbin.models.examples import Arguments
from fastbin.models.factory import Architecture
from fastbin.models.files.model_file import named_architecture

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it reads this as it is imported, and reports usage otherwise
import onnxruntime

METADATA_KEY, SLICES_KEY, SIGNATURE_KEY = "fastbin", "fastbin.may_slice", "fastbin.signature"
QDQ_KEY, ARCHITECTURE_KEY = "fastbin.qdq", "fastbin.architecture"
ONLY_INPUT = "images"
_INPUTS_PER_THREAD = 3 * 224 * 224  # so that the activations of one run stay in the cache


class Signature(NamedTuple):
    """How the graph's inputs and outputs stand for the arguments and the result of the model's `forward`."""

    parameters: list[str]
    """The names of the arguments that can be passed by position."""
    outputs: Any = None
    """Lists and dicts that hold the number of each output."""

    @classmethod
    def of(cls, model: nn.Module, inputs: Arguments) -> "Signature":
        parameters = inspect.signature(model.forward).parameters.values()
        names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        return cls([*names, *(f"input{place}" for place in range(len(names), len(inputs.args)))])

    def named(self, inputs: Arguments) -> dict[str, Tensor]:
        """Each tensor under the name of its input: the argument's, and then its place in lists and dicts."""
        if len(tensors := inputs.tensors()) == 1:
            return {ONLY_INPUT: tensors[0]}
        leaves, _ = tree_flatten_with_path(dict(zip(self.parameters, inputs.args, strict=False)) | inputs.kwargs)
        return {".".join(map(_key_of, path)): leaf for path, leaf in leaves if isinstance(leaf, Tensor)}


def _key_of(entry: Any) -> str:
    return str(getattr(entry, fields(entry)[0].name))


def int8_saturates() -> bool:
    """Whether this is an x86 CPU without VNNI, where the fast products of uint8 and int8 are not exact."""
    return platform.machine().lower() in ("x86_64", "amd64") and not torch.cpu._is_vnni_supported()


def open_session(model: Path | bytes, qdq: bool = False) -> onnxruntime.InferenceSession:
    """On the CPU, with as many threads as PyTorch has. The default form guards itself against saturation."""
    onnxruntime.disable_telemetry_events()  # in case it was imported before this module
    options = onnxruntime.SessionOptions()
    if qdq and int8_saturates():
        options.add_session_config_entry("session.x64quantprecision", "1")
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


class OnnxModel(nn.Module):
    """Runs the file in ONNX Runtime. It takes the tensors that the model took, and nests its outputs alike."""

    fastbin_kind = "onnx"
    slice_size: int | None
    """The most images in one run; None runs a batch whole."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        if not path.is_file():
            raise FastbinError(f"There is no model at {path}.")
        try:
            self.session = open_session(path)
        except Exception as error:  # its errors share no narrower class
            raise FastbinError(f"{path} is truncated or is not an ONNX model ({error}).") from error
        properties = self.session.get_modelmeta().custom_metadata_map
        if properties.get(QDQ_KEY) == "true" and int8_saturates():
            self.session = open_session(path, qdq=True)
        self.metadata = json.loads(properties.get(METADATA_KEY, "{}"))
        if "head" in self.metadata and "task" in self.metadata:
            self.task = self.metadata["task"]
        self._inputs = {each.name: each for each in self.session.get_inputs()}
        self.input_shape = next(iter(self._inputs.values())).shape[1:]
        """The first input's sizes, without the batch."""
        self._path, self._architecture = path, properties.get(ARCHITECTURE_KEY, "null")
        count = len(self.session.get_outputs())
        plain = {"parameters": list(self._inputs), "outputs": 0 if count == 1 else list(range(count))}
        self._signature = Signature(**json.loads(properties.get(SIGNATURE_KEY, "null")) or plain)
        self.slice_size = None
        if properties.get(SLICES_KEY) == "true":
            sample = sum(math.prod(each.shape[1:]) for each in self._inputs.values())
            self.slice_size = torch.get_num_threads() * math.ceil(_INPUTS_PER_THREAD / sample)

    @property
    def fastbin_architecture(self) -> Architecture | None:
        """How to build the float model. It is read late, as a file runs without that net being registered."""
        return named_architecture(json.loads(self._architecture), self._path)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, "task", None) == "detection":
            return [self._detect(image) for image in (*args, *kwargs.values())[0]]
        return self._run(*args, **kwargs)

    def _detect(self, image: Tensor) -> dict[str, Tensor]:
        """One image's results, as the trained detector gives them."""
        results = self._run(image[None])
        found = {name: tensor[results["labels"] > 0] for name, tensor in results.items()}
        if "masks" in found:
            found["masks"] = paste_masks_in_image(found["masks"][:, None], found["boxes"], image.shape[1:])
        return found

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        tensors = self._signature.named(Arguments(args, kwargs))
        if len(tensors) == len(self._inputs) == 1:
            tensors = dict(zip(self._inputs, tensors.values(), strict=True))
        if tensors.keys() != self._inputs.keys():
            raise FastbinError(f"The ONNX model takes the tensors {list(self._inputs)}, not {list(tensors)}.")
        arrays = {name: self._array(name, tensor) for name, tensor in tensors.items()}
        first = next(iter(tensors.values()))
        if self.slice_size is None or len(first) <= self.slice_size:
            results = self.session.run(None, arrays)
        else:
            slices = [slice(start, start + self.slice_size) for start in range(0, len(first), self.slice_size)]
            runs = [self.session.run(None, {name: x[rows] for name, x in arrays.items()}) for rows in slices]
            results = [np.concatenate(parts) for parts in zip(*runs, strict=True)]
        outputs = [torch.from_numpy(result).to(first.device) for result in results]
        return tree_map_only(int, outputs.__getitem__, self._signature.outputs)

    def _array(self, name: str, tensor: Tensor) -> np.ndarray:
        wanted = self._inputs[name]
        sizes = zip(wanted.shape, tensor.shape, strict=False)
        if len(wanted.shape) != tensor.dim() or any(isinstance(own, int) and own != size for own, size in sizes):
            raise FastbinError(f"The ONNX model takes {wanted.shape}, not {list(tensor.shape)}.")
        tensor = tensor.float() if wanted.type == "tensor(float)" else tensor
        return tensor.detach().cpu().contiguous().numpy()
