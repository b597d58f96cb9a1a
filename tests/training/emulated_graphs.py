"""CUDA graphs' rules on a CPU.

A capture records operators and kernels with their tensors' addresses and their Python arguments, and leaves
no trace in the tensors. A replay runs them again and no Python. Reading a tensor is an error.
"""

from contextlib import contextmanager, nullcontext
from unittest.mock import Mock, patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

_NEEDS_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


def _needs_the_host(operator, args):
    if operator is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    return _NEEDS_THE_HOST & set(operator.tags)


class EmulatedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.before, self.from_python = [], {}, set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert not _needs_the_host(operator, args), f"{operator} cannot be captured"
        # A GPU would copy a tensor of Python values from the host, except in `tensor[...] = number`.
        if operator is torch.ops.aten.lift_fresh.default:
            self.from_python.add(_address(args[0]))
        elif operator is not torch.ops.aten.fill_.Tensor:
            assert self.from_python.isdisjoint(map(_address, _tensors(args))), "a copy cannot be captured"
        return self.record(operator, args, kwargs or {})

    def record(self, function, args, kwargs):
        for tensor in _tensors((args, kwargs)):
            if _address(tensor) not in self.before:
                self.before[_address(tensor)] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        output = function(*args, **kwargs)
        if _tensors((args, kwargs, output)) and not getattr(function, "is_view", False):
            # detach() pins the address: `weight.data = ...` must not reach a replay.
            self.calls.append((function, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs, output))))
        return output

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, output in self.calls:
            for old, new in zip(_tensors(output), _tensors(function(*args, **kwargs)), strict=True):
                if _address(old) != _address(new):
                    old.copy_(new)


@contextmanager
def _capture(graph, stream, capture_error_mode):
    unseen_read = AssertionError("tolist cannot be captured")  # it bypasses the dispatcher
    with torch.random.fork_rng(devices=[]), patch.object(torch.Tensor, "tolist", side_effect=unseen_read), graph:
        yield
    for storage, content in graph.before.values():
        storage.copy_(content)


def _record_kernels(monkeypatch):
    interpreted = pytest.importorskip("triton.runtime.interpreter").InterpretedFunction
    run = interpreted.run

    def run_and_record(*args, **kwargs):
        graph = _get_current_dispatch_mode()
        with _disable_current_modes():
            return graph.record(run, args, kwargs) if graph else run(*args, **kwargs)

    monkeypatch.setattr(interpreted, "run", run_and_record)


def emulate(monkeypatch, free_bytes):
    """Put the emulation in the place of torch.cuda's graphs, streams and memory counters."""
    _record_kernels(monkeypatch)
    # The references take shortcuts on a CPU, where reading a value is free. Call this before eager runs too.
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    for name, stand_in in {
        "CUDAGraph": EmulatedGraph,
        "graph": _capture,
        "Stream": Mock(),
        "current_stream": Mock(),
        "set_stream": Mock(),
        "stream": nullcontext,
        "mem_get_info": lambda device: (free_bytes, 100),
        "memory_reserved": lambda device: 100 - free_bytes,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
