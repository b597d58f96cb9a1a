"""A model's method, compiled for images of one size."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from fastbin.deploy.cpu.buffers import aligned
from fastbin.deploy.cpu.graph import Graph, NotCovered
from fastbin.deploy.cpu.planning import ALARM, FIRST_OUTPUT, INPUT, WORKSPACE, Plan
from fastbin.deploy.cpu.symbols import Symbol, require
from fastbin.kernels.cpu.inference import running
from fastbin.kernels.cpu.inference.steps import link

_PAGE = 4096


class _Output(NamedTuple):
    channels: int
    height: int
    width: int
    is_flat: bool

    def empty(self, images: Tensor) -> Tensor:
        """What the kernels write: a channels-last tensor."""
        channels, height, width, is_flat = self
        if is_flat and height * width == 1:
            return images.new_empty(images.shape[0], channels)
        strides = height * width * channels, 1, width * channels, channels
        return images.new_empty_strided((images.shape[0], channels, height, width), strides)

    def finished(self, written: Tensor, channels_last: bool) -> Tensor:
        if self.is_flat:
            return written if self.height * self.width == 1 else written.flatten(1)
        return written if channels_last else written.contiguous()


class _Workspace:
    """The memory of one call at a time, with room for `count` threads that each take whole images."""

    def __init__(self, plan: Plan, count: int, bases: np.ndarray) -> None:
        self.count, self.alarm, self.bases = count, np.zeros(1, np.int32), bases.copy()
        self.memory = aligned((count, -(-plan.workspace_size // _PAGE) * _PAGE), np.uint8)
        for offset, size, fill in plan.fills:
            self.memory[:, offset : offset + size].view(np.float32)[...] = fill
        self.bases[WORKSPACE] = self.memory.ctypes.data, self.memory.shape[1]
        self.bases[ALARM] = self.alarm.ctypes.data, 0


class Program:
    """Runs `function`, as traced on a `Symbol`, on batches of images of `size` (channels, height, width).

    `is_planar` promises contiguous images. Raises NotCovered if the kernels cannot.
    Threads may call one program at once.
    """

    def __init__(self, function: Callable[[Symbol], Any], size: tuple[int, ...], threads: int, is_planar: bool) -> None:
        graph = Graph(*size)
        try:
            results, self._structure = tree_flatten(function(Symbol(graph, graph.input)))
        except NotCovered:
            raise
        except Exception as error:  # a symbol is no tensor; a real fault is raised again when PyTorch runs the model
            raise NotCovered(str(error)) from error
        require(all(isinstance(result, Symbol) for result in results), "an output that is not a feature")
        require(0 < len(results) <= running.MOST_BASES - FIRST_OUTPUT, "this many outputs")
        features = [result.feature for result in results]
        self._outputs = [_Output._make((*result.feature.size, result.is_flat)) for result in results]
        self.plan = Plan(graph, features, threads, is_planar)
        self._linked = [link(step) for step in self.plan.steps]
        self._steps = np.array(
            [
                (address, table.ctypes.data, len(step.tasks))
                for step, (address, table) in zip(self.plan.steps, self._linked, strict=True)
            ]
        )
        self._bases = np.zeros((FIRST_OUTPUT + len(features), 2), np.int64)
        self._bases[INPUT:, 1] = [4 * np.prod(feature.size) for feature in (graph.input, *features)]
        self._idle: list[_Workspace] = []

    def _workspace(self, count: int) -> _Workspace:
        try:
            workspace = self._idle.pop()
        except IndexError:
            return _Workspace(self.plan, count, self._bases)
        return workspace if workspace.count >= count else _Workspace(self.plan, count, self._bases)

    def __call__(self, x: Tensor, channels_last: bool) -> Any:
        """The outputs for float32 images [N, C, H, W], `channels_last` or not. None if a pixel is not finite."""
        images = x.shape[0]
        if not self.plan.takes_planar:
            x = x.contiguous(memory_format=torch.channels_last)
        count = running.workspaces_needed(images)
        workspace = self._workspace(count)
        outputs = [output.empty(x) for output in self._outputs]
        for base, tensor in enumerate((x, *outputs), INPUT):
            workspace.bases[base, 0] = tensor.data_ptr()
        running.run(self._steps, workspace.bases, images, count)
        is_unfit, workspace.alarm[0] = workspace.alarm[0], 0
        self._idle.append(workspace)
        if is_unfit:
            return None
        results = [kind.finished(output, channels_last) for kind, output in zip(self._outputs, outputs, strict=True)]
        return results[0] if self._structure.is_leaf() else tree_unflatten(results, self._structure)
