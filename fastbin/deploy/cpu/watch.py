"""Noticing, on every call, that a model has changed since its programs were made."""

import gc
import operator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastbin.kernels.cpu.inference.checksum import checksum
from fastbin.models.conversion.bypass import _run_bypass

_SMALL = 8192
"""Bytes. Summing this many costs about as much as asking whether they were written."""
_torch: Any = torch._C


class _Memory:
    """The bytes of some tensors, which must keep their addresses."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._storages = [tensor.untyped_storage() for tensor in tensors]  # so that no new tensor gets an old address
        addresses = map(_torch._data_address, tensors)  # of the storages; `data_ptr` would count as a write
        pieces = [(address, storage.nbytes()) for address, storage in zip(addresses, self._storages, strict=True)]
        self._pieces = np.array(pieces, np.int64).reshape(-1, 2)
        self._checksum = checksum(self._pieces)

    def is_unchanged(self) -> bool:
        return checksum(self._pieces) == self._checksum


class _FlaggedMemory(_Memory):
    """Memory that is too large to sum on every call, and is summed only once something could have written it.

    `_version` misses writes through `.data`, NumPy and inference mode. But a storage that was cloned lazily stays
    flagged as copy-on-write until any of those asks for its address. The clone is dropped, so nothing is ever copied.
    """

    _last_flagging = object()
    """Changes whenever flags are set, since several watches share a tensor."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors
        self._seen = self._flag()
        super().__init__(tensors)

    @staticmethod
    def suits(tensor: Tensor) -> bool:
        """A NumPy view or another process could write without asking. The first makes a storage fixed in size."""
        storage = tensor.untyped_storage()
        return storage.nbytes() > _SMALL and storage.resizable() and not storage.is_shared()

    def _flag(self) -> object:
        for tensor in self._tensors:
            if not _torch._is_cow_tensor(tensor):
                _FlaggedMemory._last_flagging = object()
                with suppress(RuntimeError):  # pinned memory takes no flag, and so is always summed
                    tensor.detach()._lazy_clone()
        return _FlaggedMemory._last_flagging

    def is_unchanged(self) -> bool:
        if all(map(_torch._is_cow_tensor, self._tensors)) and self._seen is _FlaggedMemory._last_flagging:
            return True
        if not all(map(self.suits, self._tensors)):
            return False
        seen = self._flag()
        if _Memory(self._tensors)._checksum != self._checksum:
            return False
        self._seen = seen
        return True


class Watch:
    """A snapshot of the attributes, children and tensors of a module and of all inside it."""

    def __init__(self, root: nn.Module) -> None:
        self._inner = [module for module in root.modules() if module is not root]
        self._hooks = [hooks for module in self._inner for hooks in (module._forward_hooks, module._forward_pre_hooks)]
        modules = [root, *self._inner]
        parents = [each for each in modules if each._modules or isinstance(each, nn.Sequential | nn.ModuleList)]
        self._tables = [*map(vars, modules), *(parent._modules for parent in parents)]
        self._tensor_tables = [table for each in modules for table in (each._parameters, each._buffers) if table]
        self._members = gc.get_referents(*self._tensor_tables)
        tensors = [*root.parameters(), *root.buffers()]
        self.is_readable = all(tensor.is_cpu and tensor.layout == torch.strided for tensor in tensors)
        self._parameters = [parameter for parameter in root.parameters() if parameter.is_floating_point()]
        # Lone integers, such as a bit width, only describe what other tensors hold.
        tensors = [each for each in tensors if self.is_readable and (each.dim() or each.is_floating_point())]
        flagged = [tensor for tensor in tensors if _FlaggedMemory.suits(tensor)]
        self._summed = [tensor for tensor in tensors if not _FlaggedMemory.suits(tensor)]
        # Filters may be cut or turned, and still start where they did.
        self._shaped = flagged + [each for each in self._summed if each.dim() > 1 and isinstance(each, nn.Parameter)]
        self._views = [tensor.detach() for tensor in self._shaped]
        self._state = self._current_state()
        self._memories = _Memory(self._summed), _FlaggedMemory(flagged)

    def _current_state(self) -> tuple[list, ...]:
        """`get_referents` lists the values of all the tables in one call."""
        return gc.get_referents(*self._tables), list(map(type, self._inner)), list(map(Tensor.data_ptr, self._summed))

    def is_current(self) -> bool:
        members = gc.get_referents(*self._tensor_tables)
        if len(members) != len(self._members) or not all(map(operator.is_, members, self._members)):
            return False
        try:
            if self._current_state() != self._state or not all(map(Tensor.is_set_to, self._shaped, self._views)):
                return False
        except (RuntimeError, ValueError):  # an array was replaced, and `==` has compared its elements
            return False
        return all(memory.is_unchanged() for memory in self._memories)

    def must_call_modules(self) -> bool:
        """Whether a hook or autograd would miss them."""
        if any(hook is not _run_bypass for table in filter(None, self._hooks) for hook in table.values()):
            return True
        return torch.is_grad_enabled() and any(each.requires_grad for each in self._parameters)
