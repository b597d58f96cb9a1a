"""Noticing, on every call, that a model has changed since its programs were made."""

import gc

import numpy as np
import torch
from torch import Tensor, nn

from fastbin.deploy.cpu import marks
from fastbin.kernels.cpu.inference.checksum import RUN, checksum, still_hold
from fastbin.models.conversion.bypass import _run_bypass

_SUMMED_WHOLE = 2048
"""Words. Of a larger tensor, only this many are summed, spread over it."""


def _piece(tensor: Tensor) -> tuple[int, int, int]:
    storage = tensor.untyped_storage()
    words = storage.nbytes() // 4
    return storage.data_ptr(), words, RUN * max(1, -(-words // _SUMMED_WHOLE))


class Watch:
    """A snapshot of the attributes, children and tensors of a module and of all inside it.

    A tensor does not count changes that are made through `.data`, NumPy or inference mode. A checksum is for those.
    """

    def __init__(self, root: nn.Module) -> None:
        self._inner = [module for module in root.modules() if module is not root]
        self._hooks = [hooks for module in self._inner for hooks in (module._forward_hooks, module._forward_pre_hooks)]
        self._tables = [
            table
            for module in root.modules()
            for table in (vars(module), module._modules, module._parameters, module._buffers)
        ]
        tensors = [*root.parameters(), *root.buffers()]
        self.is_readable = all(tensor.is_cpu and tensor.layout == torch.strided for tensor in tensors)
        self._parameters = [parameter for parameter in root.parameters() if parameter.is_floating_point()]
        # Lone integers, such as a bit width, only describe what other tensors hold.
        self._tensors = [each for each in tensors if self.is_readable and (each.dim() or each.is_floating_point())]
        self._storages = [tensor.untyped_storage() for tensor in self._tensors]  # no new tensor may get an old address
        self._counting = [tensor for tensor in self._tensors if not tensor.is_inference()]
        summed = [tensor for tensor in self._tensors if tensor.is_floating_point() or tensor.is_inference()]
        self._pieces = np.array([_piece(tensor) for tensor in summed], np.int64).reshape(-1, 3)
        self._state, self._checksum = self._current_state(), checksum(self._pieces)
        self._note_hooks_and_marks()

    def _current_state(self) -> tuple[list, ...]:
        values, classes = gc.get_referents(*self._tables), list(map(type, self._inner))
        return values, classes, list(map(Tensor.data_ptr, self._tensors)), [each._version for each in self._counting]

    def _note_hooks_and_marks(self) -> None:
        self._has_hooks = any(hook is not _run_bypass for table in self._hooks if table for hook in table.values())
        if marks.CAN_MARK:
            addresses = marks.marks([*self._tables, *self._hooks], self._inner, self._tensors)
            self._marks = np.array([(address, marks.word_at(address)) for address in addresses], np.int64)

    def is_current(self) -> bool:
        if not (marks.CAN_MARK and still_hold(self._marks)):
            try:
                if self._current_state() != self._state:
                    return False
            except (RuntimeError, ValueError):  # an array was replaced, and `==` has compared its elements
                return False
            self._note_hooks_and_marks()
        return checksum(self._pieces) == self._checksum

    def must_call_modules(self) -> bool:
        """Whether a hook or autograd would miss them."""
        return self._has_hooks or (torch.is_grad_enabled() and any(each.requires_grad for each in self._parameters))
