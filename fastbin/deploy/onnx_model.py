"""An exported ONNX file as a module."""

import json
import math
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from fastbin.deploy.files import ONNX_METADATA_KEY, ONNX_SLICES_KEY
from fastbin.errors import FastbinError

_INPUTS_PER_THREAD = 3 * 224 * 224  # so that the activations of one run stay in the cache


class OnnxModel(nn.Module):
    """Runs the file in ONNX Runtime on the CPU, with as many threads as PyTorch has."""

    fastbin_kind = "onnx"
    slice_size: int | None
    """The most images in one run; None runs a batch whole."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        if not path.is_file():
            raise FastbinError(f"There is no model at {path}.")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        try:
            self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # its errors share no narrower class
            raise FastbinError(f"{path} is truncated or is not an ONNX model ({error}).") from error
        properties = self.session.get_modelmeta().custom_metadata_map
        self.metadata = json.loads(properties.get(ONNX_METADATA_KEY, "{}"))
        self._input = self.session.get_inputs()[0]
        self.slice_size = None
        if properties.get(ONNX_SLICES_KEY) == "true":
            self.slice_size = torch.get_num_threads() * math.ceil(_INPUTS_PER_THREAD / math.prod(self._input.shape[1:]))

    def forward(self, images: Tensor) -> Tensor | list[Tensor]:
        if list(images.shape[1:]) != self._input.shape[1:]:
            raise FastbinError(f"The ONNX model takes {self._input.shape}, not {list(images.shape)}.")
        batch = images.detach().float().cpu().contiguous()
        slices = [batch] if self.slice_size is None else batch.split(self.slice_size)
        runs = [self.session.run(None, {self._input.name: part.numpy()}) for part in slices]
        outputs = [_joined(parts).to(images.device) for parts in zip(*runs, strict=True)]
        return outputs[0] if len(outputs) == 1 else outputs


def _joined(parts: tuple[np.ndarray, ...]) -> Tensor:
    return torch.from_numpy(parts[0] if len(parts) == 1 else np.concatenate(parts))
