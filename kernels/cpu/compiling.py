"""How the CPU's kernels are compiled and kept on disk."""

import contextlib
import functools
import hashlib
import pickle
import types
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import serialize
from numba.core.caching import FunctionCache

from fastbin.kernels.cpu.target import FEATURES

# No reference counts, so kernels cannot allocate; no checks for division by zero.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_njit: Any = functools.partial(numba.njit, **_OPTIONS)


@functools.cache
def source_digest() -> str:
    """Changes with any source file of the CPU's kernels."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class _Files:
    """A file for each compiled form. Numba's own index can mix forms up when processes compile at once."""

    def __init__(self, folder: str, name: str) -> None:
        self._folder, self._name = Path(folder), name

    def _path(self, key: Any) -> Path:
        return self._folder / f"{self._name}.{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}.nbc"

    def load(self, key: Any) -> Any:
        try:
            return pickle.loads(self._path(key).read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):
            return None

    def save(self, key: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # on a full disk, the next process compiles again
            partial = self._folder / f"{uuid.uuid4().hex}.partial"
            partial.write_bytes(serialize.dumps(compiled))
            partial.replace(self._path(key))


class _Cache(FunctionCache):
    """Numba's own key would miss a change in another file that a kernel calls into."""

    def __init__(self, function: Callable) -> None:
        super().__init__(function)
        self._cache_file = _Files(self.cache_path, self._impl.filename_base)

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        versions = numba.__version__, llvmlite.__version__, source_digest(), self._impl.locator.get_source_stamp()
        return signature, codegen.magic_tuple(), sorted(FEATURES), versions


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
    return _njit(function, no_cpython_wrapper=True)


def kernel(function: Callable, named_after: Callable | None = None, from_python: bool = True) -> Any:
    """Compile a function and keep it on disk. A closure is compiled once for each set of values."""
    if named_after is None:
        function.__qualname__ = distinct_name(function)
    else:
        function.__qualname__, function.__module__ = f"{named_after.__qualname__}_start", named_after.__module__
    compiled = _njit(function, no_cpython_wrapper=not from_python)
    with contextlib.suppress(RuntimeError):  # no folder can be written, so each process compiles
        compiled._cache = _Cache(named_after or function)
    return compiled
