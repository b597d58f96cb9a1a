"""How the CPU's kernels are compiled and kept on disk."""

import contextlib
import functools
import hashlib
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache

from fastbin.kernels.cpu.target import FEATURES

# No reference counts, so kernels cannot allocate; no checks for division by zero.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


@functools.cache
def source_digest() -> str:
    """Changes with any source file of the CPU's kernels."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class _Cache(FunctionCache):
    """Numba's own cache would miss a change in another file that a kernel calls into."""

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return signature, codegen.magic_tuple(), tuple(sorted(FEATURES)), source_digest()


def _describe(captured: Any) -> str:
    function = getattr(captured, "py_func", None) or getattr(captured, "_defn", None) or captured
    return distinct_name(function) if isinstance(function, types.FunctionType) else repr(captured)


def distinct_name(function: Callable) -> str:
    """The function's name, with a digest of what it closes over: compiled code is filed and linked by name."""
    captured = [_describe(cell.cell_contents) for cell in function.__closure__ or ()]
    digest = hashlib.sha256(repr(captured).encode()).hexdigest()[:16]
    return f"{function.__qualname__}_{digest}" if captured else function.__qualname__


def helper(function: Callable) -> Any:
    """Compile a function that only other compiled functions call."""
    function.__qualname__ = distinct_name(function)
    return numba.njit(function, no_cpython_wrapper=True, **_OPTIONS)


def kernel(function: Callable, named_after: Callable | None = None, from_python: bool = True) -> Any:
    """Compile a function and keep it on disk. A closure is compiled once for each set of values."""
    if named_after is None:
        function.__qualname__ = distinct_name(function)
    else:
        function.__qualname__, function.__module__ = f"{named_after.__qualname__}_start", named_after.__module__
    compiled = numba.njit(function, no_cpython_wrapper=not from_python, **_OPTIONS)
    with contextlib.suppress(RuntimeError):  # no folder can be written, so each process compiles
        compiled._cache = _Cache(named_after or function)
    return compiled
