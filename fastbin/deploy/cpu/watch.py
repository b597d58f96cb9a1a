"""Noticing that a model has changed since its programs were made. It runs on every call, so it is kept cheap."""

import gc
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor, nn

from fastbin.kernels.cpu.inference.checksum import RUN, checksum
from fastbin.models.conversion.bypass import _run_bypass

_SUMMED_WHOLE = 4096
"""Words. Of a larger tensor, only this many are summed, spread over it."""
_version_of, _needs_gradient = attrgetter("_version"), attrgetter("requires_grad")


def _piece(tensor: Tensor) -> tuple[int, int, int]:
    storage = tensor.untyped_storage()
    words = storage.nbytes() // 4
    return storage.data_ptr(), words, RUN * max(1, -(-words // _SUMMED_WHOLE))


class Watch:
    """A snapshot of the attributes, children and tensors of a module and of all inside it.

    A tensor counts its own changes, except those made through `.data`, NumPy or inference mode. The checksum is for
    those.
    """

    def __init__(self, root: nn.Module) -> None:
        modules = list(root.modules())
        self._inner = modules[1:]
        hooks = [hooks for module in self._inner for hooks in (module._forward_hooks, module._forward_pre_hooks)]
        self._hooks = [table for table in hooks if list(table.values()) != [_run_bypass]]
        self._bypasses = [table for table in hooks if list(table.values()) == [_run_bypass]]
        self._tables = [
            table
            for module in modules
            for table in (vars(module), module._modules, module._parameters, module._buffers)
        ]
        tensors = [*root.parameters(), *root.buffers()]
        self.is_readable = all(tensor.is_cpu and tensor.layout == torch.strided for tensor in tensors)
        self._parameters = [parameter for parameter in root.parameters() if parameter.is_floating_point()]
        self._tensors = [
            tensor for tensor in tensors if self.is_readable and (tensor.dim() or tensor.is_floating_point())
        ]
        self._storages = [tensor.untyped_storage() for tensor in self._tensors]  # no new tensor may get an old address
        summed = [tensor for tensor in self._tensors if tensor.is_floating_point() or tensor.is_inference()]
        self._pieces = np.array([_piece(tensor) for tensor in summed], np.int64).reshape(-1, 3)
        large = [tensor for tensor in self._tensors if _piece(tensor)[2] > RUN or not tensor.is_floating_point()]
        self._counting = [tensor for tensor in large if not tensor.is_inference()]
        self._structure, self._contents = self._current_structure(), self._current_contents()

    def _current_structure(self) -> tuple[list, ...]:
        return (
            gc.get_referents(*self._tables, *self._bypasses),
            list(map(type, self._inner)),
            list(map(Tensor.data_ptr, self._tensors)),
        )

    def _current_contents(self) -> tuple[list[int], int]:
        return list(map(_version_of, self._counting)), checksum(self._pieces)

    def is_current(self) -> bool:
        try:
            is_same = self._current_structure() == self._structure
        except (RuntimeError, ValueError):  # an array was replaced, and `==` has compared its elements
            return False
        return is_same and self._current_contents() == self._contents

    def must_call_modules(self) -> bool:
        """Whether a hook or autograd would miss them."""
        return any(self._hooks) or (torch.is_grad_enabled() and any(map(_needs_gradient, self._parameters)))
