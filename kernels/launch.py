"""The one place where kernels are launched."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

_compiles_only = ContextVar("compiles_only", default=False)


@contextmanager
def compiling_only() -> Iterator[None]:
    """In this thread, launches compile their kernels and run nothing."""
    token = _compiles_only.set(True)
    try:
        yield
    finally:
        _compiles_only.reset(token)


def launch(kernel: Any, programs: tuple[int, ...], first: Tensor, *args: Any, **options: Any) -> None:
    """Launch on the device of the first argument. Fake and meta tensors only need the outputs' shapes."""
    if first.untyped_storage().device.type == "meta" or 0 in programs:
        return
    # Triton launches on the current device, wherever the tensors are. A negative index changes nothing.
    with torch.cuda.device(first.get_device()):
        if _compiles_only.get():
            kernel.run(first, *args, grid=programs, warmup=True, **options)
        else:
            kernel[programs](first, *args, **options)


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def tile(count: int, smallest: int, largest: int) -> int:
    """The least power of two that covers `count`, kept within the two bounds."""
    size = smallest
    while size < largest and size < count:
        size *= 2
    return size
