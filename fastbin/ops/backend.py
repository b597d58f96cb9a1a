"""The choice between an op's kernels and its PyTorch reference."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, get_args

import torch
from torch import Tensor

from fastbin.errors import FastbinError, unknown_choice

Backend = Literal["auto", "triton", "torch"]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_HAS_TRITON = find_spec("triton") is not None
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_LIBRARY = torch.library.Library("fastbin", "FRAGMENT")
_backend: str = "auto"
_obstacles: dict[int, str | None] = {}
_CPU_DTYPES = (torch.float32, torch.bfloat16)

REFERENCE, TRITON, AUTO = range(3)
"""What `uses_kernels` answers. AUTO is the device's own kernels, and for a product its fastest route."""


@contextmanager
def use_backend(name: Backend) -> Iterator[None]:
    """Run ops on "triton" (the kernels or an error), "torch" (the references) or "auto" (the fastest).

    A backward pass uses the backend of its forward pass, wherever it is called.
    """
    global _backend
    if name not in get_args(Backend):
        raise unknown_choice("backend", name, get_args(Backend))
    if name == "triton" and not _HAS_TRITON:
        raise FastbinError("The triton backend needs the triton package, which runs on Linux.")
    previous, _backend = _backend, name
    try:
        yield
    finally:
        _backend = previous


def current_backend() -> str:
    """The name that `use_backend` has set."""
    return _backend


def _find_obstacle(index: int) -> str | None:
    if torch.cuda.get_device_capability(index) < (8, 0):
        return "a GPU of compute capability 8.0 (Ampere) or later"
    try:
        import_module("triton").runtime.driver.active.get_current_target()  # its first use builds a C module
    except Exception as error:
        missing = f"a C compiler and Python's headers, to build its launcher ({str(error).strip()[:200]})"
        warnings.warn(f"Triton needs {missing}. fastbin goes on with its slower PyTorch references.", stacklevel=1)
        return missing
    return None


@torch.compiler.assume_constant_result
def _triton_obstacle(index: int) -> str | None:
    """What Triton lacks to run the kernels on this GPU, if anything."""
    if index not in _obstacles:
        _obstacles[index] = _find_obstacle(index)
    return _obstacles[index]


def _has_cpu_data(tensor: Tensor) -> bool:
    """The CPU's kernels go by addresses, which a tracer's tensors lack and its modes would not see."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack():
        return False
    return type(tensor) in (Tensor, torch.nn.Parameter)


def uses_kernels(tensor: Tensor) -> int:
    """REFERENCE (which is false), TRITON or AUTO: what an op on this tensor runs under the current backend."""
    if _backend == "torch":
        return REFERENCE
    if _backend == "auto":
        if tensor.is_cpu:
            return AUTO if tensor.dtype in _CPU_DTYPES and _has_cpu_data(tensor) else REFERENCE
        possible = _HAS_TRITON and tensor.is_cuda and tensor.dtype != torch.float64
        return AUTO if possible and not _triton_obstacle(tensor.device.index) else REFERENCE
    if tensor.dtype == torch.float64:
        raise FastbinError("The Triton kernels take float32, float16 and bfloat16; float64 needs backend torch.")
    if tensor.is_cpu and not _INTERPRETED:
        raise FastbinError("The triton backend needs a GPU, or TRITON_INTERPRET=1 set before Python starts.")
    if tensor.is_cuda and (obstacle := _triton_obstacle(tensor.device.index)):
        raise FastbinError(f"The triton backend needs {obstacle}.")
    return TRITON


def product_kernels(tensor: Tensor) -> int:
    """`uses_kernels` for a product. On a CPU torch.compile fuses the other ops' references, and calls these."""
    is_compiled = torch.compiler.is_compiling() and not torch.compiler.is_exporting()
    if is_compiled and _backend == "auto" and tensor.is_cpu and tensor.dtype in _CPU_DTYPES:
        return AUTO
    return uses_kernels(tensor)


def uses_triton(tensor: Tensor) -> bool:
    """Whether ops on this tensor run Triton kernels, and not the CPU's or the references."""
    kernels = uses_kernels(tensor)
    return kernels == TRITON or (kernels == AUTO and not tensor.is_cpu)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Run float32 products in full on a GPU, as evaluation does: TF32's rounding would move codes."""
    libraries: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv]  # type: ignore[attr-defined]
    previous = [library.fp32_precision for library in libraries]
    for library in libraries:
        library.fp32_precision = "ieee"
    try:
        yield
    finally:
        for library, precision in zip(libraries, previous, strict=True):
            library.fp32_precision = precision


def refuse_second_derivative() -> None:
    """Call it first in a backward pass, whose results are outside autograd and would be taken for constants."""
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        raise FastbinError("fastbin's ops have no second derivative, so create_graph=True cannot pass through them.")


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which autocast, if it is on, would multiply this tensor."""
    device = tensor.device.type
    if tensor.dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def widened(tensor: Tensor) -> Tensor:
    """The tensor in float32, or in float64 if it already is."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _copied(result: Any) -> Any:
    """Torch 2.11 compiles a Function to zero gradients if its output was made in place. Inductor drops the copy."""
    if isinstance(result, tuple):
        return tuple(tensor.clone() for tensor in result)
    return None if result is None else result.clone()


def _late(module: str, name: str) -> Callable[..., Any]:
    """A function that is imported at its first call. One that does not exist returns None."""

    @cache
    def found() -> Callable[..., Any]:
        return getattr(import_module(module), name, None) or _absent if find_spec(module) else _absent

    return lambda *args, **kwargs: found()(*args, **kwargs)


def _absent(*_: Any, **__: Any) -> None:
    return None


def _opaque(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    _LIBRARY.define(name + schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastbin::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.fastbin, name).default


def dual_op(
    module: str, mutates: tuple[str, ...] = (), measured: bool = False
) -> Callable[[Callable[Arguments, Result]], Callable[Concatenate[int, Arguments], Result]]:
    """Pair a reference with the launchers of its name and signature.

    Those are in `fastbin.kernels.<module>` for Triton and, if there is one, in `fastbin.kernels.cpu.training.<module>`,
    which returns None for arguments that it leaves to the reference. Under AUTO a `measured` op goes to the function
    of its name in `fastbin.ops.routes` instead. The result takes `uses_kernels(...)` as an extra first argument.
    torch.compile sees an opaque op, whose fake is the Triton launcher with its launches skipped.
    """

    def pair(reference: Callable[Arguments, Result]) -> Callable[Concatenate[int, Arguments], Result]:
        name, schema = reference.__name__, torch.library.infer_schema(reference, mutates_args=mutates)
        on_gpu = _late(f"fastbin.kernels.{module}", name)
        on_cpu = _late(f"fastbin.kernels.cpu.training.{module}", name)
        opaque = _opaque(name, schema, on_gpu, on_gpu)
        if measured:
            fakes: dict[bool, Callable[..., Any]] = {True: reference, False: on_gpu}
            routed = _late("fastbin.ops.routes", name)
            opaque_routed = _opaque(f"routed_{name}", schema, routed, lambda *args: fakes[args[0].is_cpu](*args))

        def dispatch(kernels: int, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            is_compiling = torch.compiler.is_compiling()
            if measured and kernels == AUTO:
                return (opaque_routed if is_compiling else routed)(*args, **kwargs)
            first: Any = args[0] if args else next(iter(kwargs.values()))
            if kernels == TRITON or (kernels == AUTO and not first.is_cpu):
                return (opaque if is_compiling else on_gpu)(*args, **kwargs)
            if is_compiling:
                return _copied(reference(*args, **kwargs))
            result = on_cpu(*args, **kwargs) if kernels else None
            return reference(*args, **kwargs) if result is None else result

        return dispatch

    return pair
