"""CUDA graphs' rules on a CPU.

A capture records operators with their tensors' addresses and their Python arguments, and leaves no
trace in the tensors. A replay runs those operators again and no Python. Reading a tensor is an error.
"""

from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_NEEDS_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


def _needs_the_host(operator, args):
    if operator is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    copies_python_values = operator is torch.ops.aten.lift_fresh.default
    return copies_python_values or _NEEDS_THE_HOST & set(operator.tags)


class EmulatedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.before = [], {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert not _needs_the_host(operator, args), f"{operator} cannot be captured"
        inputs = _tensors((args, kwargs))
        for tensor in inputs:
            if _address(tensor) not in self.before:
                self.before[_address(tensor)] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        output = operator(*args, **kwargs or {})
        if inputs or _tensors(output):
            # detach() pins the address: `weight.data = ...` must not reach a replay.
            self.calls.append((operator, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs, output))))
        return output

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, output in self.calls:
            if not _tensors((args, kwargs, output)) or operator.is_view:
                continue
            for old, new in zip(_tensors(output), _tensors(operator(*args, **kwargs or {})), strict=True):
                if _address(old) != _address(new):
                    old.copy_(new)


@contextmanager
def _capture(graph, stream, capture_error_mode):
    with torch.random.fork_rng(devices=[]), graph:
        yield
    for storage, content in graph.before.values():
        storage.copy_(content)


def emulate(monkeypatch, free_bytes):
    """Put the emulation in the place of torch.cuda's graphs, streams and memory counters."""
    for name, stand_in in {
        "CUDAGraph": EmulatedGraph,
        "graph": _capture,
        "Stream": Mock(),
        "current_stream": Mock(),
        "stream": nullcontext,
        "mem_get_info": lambda device: (free_bytes, 100),
        "memory_reserved": lambda device: 100 - free_bytes,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
