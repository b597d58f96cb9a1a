"""An exported ONNX file as a module."""

import json
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor, nn

from fastbin.deploy.files import ONNX_METADATA_KEY
from fastbin.errors import FastbinError


class OnnxModel(nn.Module):
    """Runs the file in ONNX Runtime on the CPU, with as many threads as PyTorch has."""

    fastbin_kind = "onnx"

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
        self.metadata = json.loads(self.session.get_modelmeta().custom_metadata_map.get(ONNX_METADATA_KEY, "{}"))
        self._input = self.session.get_inputs()[0]

    def forward(self, images: Tensor) -> Tensor | list[Tensor]:
        if list(images.shape[1:]) != self._input.shape[1:]:
            raise FastbinError(f"The ONNX model takes {self._input.shape}, not {list(images.shape)}.")
        feed = {self._input.name: images.detach().float().cpu().contiguous().numpy()}
        outputs = [torch.from_numpy(output).to(images.device) for output in self.session.run(None, feed)]
        return outputs[0] if len(outputs) == 1 else outputs
