"""Replay of a training step as one CUDA graph."""

import gc
import inspect
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from fastbin.data.batches import Batch

WARMUP_STEPS = 3


class GraphedStep:
    """Calls `step` once for each batch, through a graph for the first batch shape that keeps coming.

    Warm-up uses the run's own first steps, and a capture executes nothing, so there is nothing to undo.
    A batch of any other shape, such as an epoch's short last one, takes an eager step. So do all batches
    once a capture has failed, after `forget` has dropped what that left behind.

    A `step` that is a method is held weakly: its owner holds this, and the graph's memory must go with the two.
    """

    def __init__(
        self, step: Callable[[Batch], Tensor], device: torch.device, forget: Callable[[], None] = lambda: None
    ) -> None:
        self._weak_step: Callable[[], Any] = weakref.WeakMethod(step) if inspect.ismethod(step) else lambda: step
        self._forget = forget
        self._device = device
        # Autograd ties each parameter's gradient to the stream of its forward pass, so eager steps
        # run on the stream that is captured.
        self._stream = torch.cuda.Stream(device)
        self._seen: Counter[Hashable] = Counter()
        self._shapes: Hashable = None
        self._inputs: Batch = {}
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None
        self._crowded = self._failed = False
        self.replays = 0

    def __call__(self, batch: Batch, eager: bool = False) -> Tensor:
        shapes = _shapes_of(batch, self._device)
        self._seen[shapes] += 1
        if self._shapes is None and self._seen[shapes] > WARMUP_STEPS:
            self._shapes = shapes
        wanted = not (eager or self._failed or shapes is None or shapes != self._shapes)
        captured = (self._captured or self._capture(batch)) if wanted else None
        if captured is None:
            return self._run_eagerly(batch)
        graph, output = captured
        for name, value in batch.items():
            self._inputs[name].copy_(value, non_blocking=True)
        graph.replay()
        self.replays += 1
        return output.clone()

    def make_room(self) -> None:
        """Give up the graph's memory if eager work would not fit beside it. The next step captures again."""
        if self._crowded:
            self._captured = None

    def _step(self, batch: Batch) -> Tensor:
        return self._weak_step()(batch)

    def _run_eagerly(self, batch: Batch) -> Tensor:
        self.make_room()
        outer = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(outer)
        with torch.cuda.stream(self._stream):
            output = self._step(batch)
        outer.wait_stream(self._stream)
        return output

    def _capture(self, batch: Batch) -> tuple[torch.cuda.CUDAGraph, Tensor] | None:
        self._inputs = {name: value.clone() for name, value in batch.items()}
        graph = torch.cuda.CUDAGraph()
        gc.collect()  # freeing an earlier graph in the middle of this capture would break it
        outer = torch.cuda.current_stream(self._device)
        try:
            # thread_local: a loader's threads may go on pinning memory and copying meanwhile.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                output = self._step(dict(self._inputs))
        except RuntimeError as error:
            torch.cuda.set_stream(outer)  # a capture that fails as it ends leaves its own stream in force
            self._failed, self._inputs = True, {}
            self._forget()
            cause = str(error.__context__ or error).strip().splitlines()[0]
            warnings.warn(f"The step cannot be captured as a CUDA graph ({cause}), and goes on without.", stacklevel=1)
            return None
        free, _ = torch.cuda.mem_get_info(self._device)
        self._crowded = free < torch.cuda.memory_reserved(self._device)
        self._captured = graph, output
        return self._captured


def _shapes_of(batch: Batch, device: torch.device) -> Hashable:
    """None for a batch that holds anything but tensors on the device, which a graph would freeze."""
    if not all(isinstance(value, Tensor) and value.device.type == device.type for value in batch.values()):
        return None
    return tuple((name, value.shape, value.dtype) for name, value in batch.items())
