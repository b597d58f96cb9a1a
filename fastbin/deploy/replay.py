"""Inference as one CUDA graph for each shape of input."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fastbin.errors import FastbinError

_WARMUP_CALLS = 2


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    images: Tensor
    outputs: Any


class Replay:
    """Calls a model on its GPU with one launch. It keeps the graphs of the `shapes` last used input shapes.

    The float layers and the shortcuts use `autocast` if it is given. The graphs point at the model's
    tensors, so make a new Replay after moving or casting it. Call it from one thread at a time.
    """

    def __init__(self, model: nn.Module, autocast: torch.dtype | None = None, shapes: int = 4) -> None:
        if shapes < 1:
            raise FastbinError(f"A Replay keeps at least one shape, not {shapes}.")
        self._model, self._autocast, self._shapes = model.eval(), autocast, shapes
        self._device = _gpu_of(model)
        self._stream = torch.cuda.Stream(self._device)
        self._graphs: dict[Hashable, _Captured] = {}

    @torch.inference_mode(False)  # the graph's tensors must stay writable for callers in either mode
    @torch.no_grad()
    def __call__(self, images: Tensor) -> Any:
        key = images.shape, images.dtype
        captured = self._graphs.pop(key, None)
        if captured is None:
            if len(self._graphs) == self._shapes:
                del self._graphs[next(iter(self._graphs))]
            captured = self._capture(images)
        self._graphs[key] = captured
        captured.images.copy_(images)
        captured.graph.replay()
        return tree_map_only(Tensor, torch.clone, captured.outputs)

    def _run(self, images: Tensor) -> Any:
        with torch.autocast(self._device.type, self._autocast, self._autocast is not None, cache_enabled=False):
            return self._model(images)

    def _capture(self, images: Tensor) -> _Captured:
        layout = torch.channels_last if images.dim() == 4 else torch.contiguous_format
        images = images.to(self._device, copy=True, memory_format=layout)
        outer = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(outer)
        with torch.cuda.stream(self._stream):
            for _ in range(_WARMUP_CALLS):  # compiles the kernels and lets cuDNN choose
                self._run(images)
        outer.wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            outputs = self._run(images)
        return _Captured(graph, images, outputs)


def _gpu_of(model: nn.Module) -> torch.device:
    device = next(model.parameters(), torch.empty(0)).device
    if device.type != "cuda":
        raise FastbinError(f"A CUDA graph needs the model on a GPU, and it is on {device}. Call model.cuda().")
    return device
