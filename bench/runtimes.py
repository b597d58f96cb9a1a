"""ONNX Runtime and OpenVINO as peers. Each gives several ways to run a batch, and is credited with the fastest."""

import copy
import logging
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fastbin

Runner = Callable[[Tensor], Tensor]
HAS_OPENVINO = find_spec("openvino") is not None


def in_onnx_runtime(path: Path, batch: int) -> list[Runner]:
    """In slices, as `fastbin.load` runs a batch, and whole."""
    sliced = fastbin.load(path)
    whole: Any = copy.copy(sliced)
    whole.slice_size = None
    return [sliced, whole] if batch > 1 else [sliced]


def quantize_with_onnx_runtime(source: Path, target: Path, images: Tensor) -> None:
    """Its own static int8, as its manual advises: BatchNorm folded, QDQ, uint8 inputs, a scale for each filter."""
    import fastbin.deploy.onnx_model  # noqa: F401, I001  (it turns telemetry off first)
    from onnxruntime import quantization

    class Images(quantization.CalibrationDataReader):
        batches = iter([{"images": images.numpy()}])

        def get_next(self) -> Any:
            return next(self.batches, None)

    logging.getLogger().setLevel(logging.ERROR)
    quantization.quant_pre_process(source, target, skip_symbolic_shape=True)
    quantization.quantize_static(
        target, target, Images(), per_channel=True, activation_type=quantization.QuantType.QUInt8
    )


def in_openvino(path: Path, shape: torch.Size) -> list[Runner]:
    """Tuned for the latency of one call, and for a batch also for the throughput of single images in a queue."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # it then takes its own silent stub
    import openvino

    def compiled(shape: Any, hint: str) -> Any:
        model = openvino.Core().read_model(path)
        model.reshape(list(shape))
        settings = {"PERFORMANCE_HINT": hint, "INFERENCE_NUM_THREADS": torch.get_num_threads()}
        return openvino.Core().compile_model(model, "CPU", settings)

    request = compiled(shape, "LATENCY").create_infer_request()

    def whole(images: Tensor) -> Tensor:
        return torch.from_numpy(request.infer([images.numpy()], share_inputs=True)[0])

    if shape[0] == 1:
        return [whole]
    queue, results = openvino.AsyncInferQueue(compiled((1, *shape[1:]), "THROUGHPUT")), {}
    queue.set_callback(lambda done, index: results.update({index: done.get_output_tensor().data.copy()}))

    def queued(images: Tensor) -> Tensor:
        for index, image in enumerate(images.numpy()):
            queue.start_async([image[None]], index, share_inputs=True)
        queue.wait_all()
        return torch.from_numpy(np.concatenate([results[index] for index in range(len(images))]))

    return [whole, queued]
