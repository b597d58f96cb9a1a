"""The choice between an op's Triton kernels and its PyTorch reference."""

import os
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
_capable: dict[int, bool] = {}


@contextmanager
def use_backend(name: Backend) -> Iterator[None]:
    """Run ops on "triton" (the kernels or an error), "torch" (the references) or "auto" (kernels on CUDA).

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


@torch.compiler.assume_constant_result
def _has_int8_cores(index: int) -> bool:
    """Whether Triton can compile an int8 product for this GPU."""
    if index not in _capable:
        _capable[index] = torch.cuda.get_device_capability(index) >= (8, 0)
    return _capable[index]


def uses_kernels(tensor: Tensor) -> bool:
    """Whether an op on this tensor runs its Triton kernels under the current backend."""
    if _backend != "triton":
        possible = _backend == "auto" and _HAS_TRITON and tensor.is_cuda and tensor.dtype != torch.float64
        return possible and _has_int8_cores(tensor.device.index)
    if tensor.dtype == torch.float64:
        raise FastbinError("The Triton kernels take float32, float16 and bfloat16; float64 needs backend torch.")
    if tensor.is_cpu and not _INTERPRETED:
        raise FastbinError("The triton backend needs a GPU, or TRITON_INTERPRET=1 set before Python starts.")
    if tensor.is_cuda and not _has_int8_cores(tensor.device.index):
        raise FastbinError("The triton backend needs a GPU of compute capability 8.0 (Ampere) or later.")
    return True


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


def dual_op(
    module: str, mutates: tuple[str, ...] = ()
) -> Callable[[Callable[Arguments, Result]], Callable[Concatenate[bool, Arguments], Result]]:
    """Pair a reference with the launcher of the same name and signature in `fastbin.kernels.<module>`.

    The result takes `uses_kernels(...)` as an extra first argument. Eager calls go straight to the
    launcher. torch.compile sees an opaque op, whose fake is the launcher with its launches skipped.
    """

    def pair(reference: Callable[Arguments, Result]) -> Callable[Concatenate[bool, Arguments], Result]:
        name = reference.__name__

        @cache
        def launcher() -> Callable[..., Any]:
            return getattr(import_module(f"fastbin.kernels.{module}"), name)

        def run_launcher(*args: Any, **kwargs: Any) -> Any:
            return launcher()(*args, **kwargs)

        _LIBRARY.define(name + torch.library.infer_schema(reference, mutates_args=mutates))
        _LIBRARY.impl(name, run_launcher, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fastbin::{name}", run_launcher, lib=_LIBRARY)
        opaque = getattr(torch.ops.fastbin, name).default

        def dispatch(kernels: bool, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            if not torch.compiler.is_compiling():
                return (launcher() if kernels else reference)(*args, **kwargs)
            return opaque(*args, **kwargs) if kernels else _copied(reference(*args, **kwargs))

        return dispatch

    return pair
