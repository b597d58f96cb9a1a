"""The words in memory that change whenever a dictionary, a class or a tensor does.

Asking a model's thousands of Python objects on every call would take a fifth of a binary ResNet's time, and reading
these words takes next to none. Their places are no public interface, so each is found by experiment when this module
is imported. If one is not, `CAN_MARK` is false.
"""

import ctypes
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

_WORD = 8
_PYTHON_WORDS, _TENSOR_WORDS, _STORAGE_WORDS, _COUNTER_WORDS = 4, 8, 6, 3
"""No more than each kind of object is known to have."""


def word_at(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def _words(address: int, count: int) -> dict[int, int]:
    return {offset: word_at(address + offset) for offset in range(0, count * _WORD, _WORD)}


def _holding(address: int, count: int, value: int) -> int:
    """The offset of the first word with this value."""
    return list(_words(address, count).values()).index(value) * _WORD


def _moved_by(address: int, count: int, changes: Iterable[Callable[[], Any]]) -> int:
    """The offset of the one word that every change gives a new value."""
    states = [_words(address, count)]
    for change in changes:
        change()
        states.append(_words(address, count))
    (offset,) = (offset for offset in states[0] if len({state[offset] for state in states}) == len(states))
    return offset


def _find_offsets() -> tuple[int, ...]:
    module, tensor = nn.Module(), torch.zeros(2, device="cpu")
    edits = [(setattr, "training", False), (setattr, "new", 1), (setattr, "new", 2), (delattr, "new")]
    changes = [lambda edit=edit: edit[0](module, *edit[1:]) for edit in edits]
    # A detached tensor shares the counter of changes, and `.data` gets its own.
    twins = [tensor, tensor.detach(), tensor.data]
    own, detached, data = (_words(twin._cdata, _TENSOR_WORDS) for twin in twins)
    (counter,) = (offset for offset in own if offset > _WORD and own[offset] == detached[offset] != data[offset])
    storage = tensor.untyped_storage()
    return (
        _moved_by(id(vars(module)), _PYTHON_WORDS, changes),
        _holding(id(module), _PYTHON_WORDS, id(nn.Module)),
        _holding(id(tensor), _PYTHON_WORDS, tensor._cdata),
        _holding(tensor._cdata, _TENSOR_WORDS, storage._cdata),
        _holding(storage._cdata, _STORAGE_WORDS, storage.data_ptr()),
        counter,
        _moved_by(own[counter], _COUNTER_WORDS, [tensor.neg_] * 2),
    )


try:
    with torch.inference_mode(False):
        _DICT_VERSION, _CLASS, _TENSOR, _STORAGE, _DATA, _COUNTER, _COUNT = _find_offsets()
    CAN_MARK = True
except ValueError:  # as in Python 3.14, whose dictionaries have no version
    CAN_MARK = False


def marks(tables: Iterable[dict], modules: Iterable[nn.Module], tensors: Iterable[Tensor]) -> list[int]:
    """Their addresses. Read them in order and stop at the first change: a later one may lie in what it has freed."""
    addresses = [id(table) + _DICT_VERSION for table in tables] + [id(module) + _CLASS for module in modules]
    for tensor in tensors:
        inner = tensor._cdata
        addresses += [id(tensor) + _TENSOR, inner + _STORAGE, tensor.untyped_storage()._cdata + _DATA, inner + _COUNTER]
        if counter := word_at(inner + _COUNTER):
            addresses.append(counter + _COUNT)
    return addresses
