"""Settings that the host can read for free.

An op on a tiny tensor costs a CPU microseconds, and a layer's settings would take a hundred of them in each step.
So the references write each formula for tensors and for the host's own numbers alike, and get whichever is cheaper.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor


def is_readable(tensor: Tensor) -> bool:
    """True for a plain CPU tensor outside torch.compile, whose numbers Python can read without waiting."""
    return type(tensor) is Tensor and tensor.is_cpu and not torch.compiler.is_compiling()


def settings_of(table: Tensor, dtype: torch.dtype) -> list[Any]:
    """The columns of a table: numbers if it is one readable row, and otherwise tensors of shape [rows, 1]."""
    if is_readable(table) and table.shape[0] == 1:
        return table.tolist()[0]
    return list(table.to(dtype).split(1, 1))


def choose(condition: Tensor | bool, make: Callable[[], Tensor], otherwise: Tensor) -> Tensor:
    """`torch.where`, which makes its first choice only if that may be needed."""
    if isinstance(condition, Tensor):
        return torch.where(condition, make(), otherwise)
    return make() if condition else otherwise


def arrays(*tensors: Tensor) -> tuple[ModuleType, list[Any]]:
    """NumPy and its views of the tensors if they are readable, and otherwise torch and the tensors."""
    if all(is_readable(tensor) for tensor in tensors):
        return np, [tensor.numpy() for tensor in tensors]
    return torch, list(tensors)


def tensor(array: Any) -> Tensor:
    """The way back from `arrays`."""
    return array if isinstance(array, Tensor) else torch.from_numpy(array)
