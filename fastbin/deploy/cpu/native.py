"""A module's programs: made on first use, kept while the module stays as it is."""

import threading
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fastbin.deploy.cpu.graph import NotCovered
from fastbin.deploy.cpu.program import Program
from fastbin.deploy.cpu.symbols import Symbol
from fastbin.deploy.cpu.watch import Watch
from fastbin.kernels.cpu.threads import thread_count
from fastbin.ops.geometry import is_channels_last

_PROGRAMS_KEPT = 8


class Programs:
    def __init__(self, module: nn.Module) -> None:
        self.watch = Watch(module)
        self.by_input: dict[Hashable, Program | NotCovered] = {}
        self.prefers_channels_last = any(
            tensor.dim() == 4 and tensor.is_floating_point() and is_channels_last(tensor)
            for tensor in (*module.parameters(), *module.buffers())
        )
        self._lock = threading.Lock()

    def add(self, key: Hashable, make: Callable[[], Program]) -> Program | NotCovered:
        with self._lock, torch.no_grad():
            if key not in self.by_input:
                if len(self.by_input) == _PROGRAMS_KEPT:
                    del self.by_input[next(iter(self.by_input))]
                try:
                    self.by_input[key] = make()
                except NotCovered as reason:
                    self.by_input[key] = NotCovered(str(reason))  # without the frames, which hold the module
            return self.by_input[key]


_programs: WeakKeyDictionary[nn.Module, Programs] = WeakKeyDictionary()


def programs_of(module: nn.Module) -> Programs:
    programs = _programs.get(module)
    if programs is None or not programs.watch.is_current():
        programs = _programs[module] = Programs(module)
    return programs


def run_natively(module: nn.Module, name: str, trace: Callable[[Symbol], Any], x: Tensor) -> Any:
    """The result of `trace` on images x, or None if PyTorch must compute it. `name` tells a module's methods apart."""
    programs = programs_of(module)
    if not programs.watch.is_readable or programs.watch.must_call_modules():
        return None
    size, threads, is_planar = x.shape[1:], thread_count(), x.is_contiguous()
    key = name, size, threads, is_planar
    program = programs.by_input.get(key) or programs.add(key, lambda: Program(trace, size, threads, is_planar))
    if isinstance(program, NotCovered):
        return None
    return program(x, programs.prefers_channels_last or is_channels_last(x))
