"""Setting a process up to train on a CPU: its share of the cores, its allocator and its precision."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil
import torch
from torch import nn

from fastbin.layers import QuantLayer
from fastbin.layers.modules import conv_geometry

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # glibc's malloc.h
_LAUNCHERS_MARKS = ("ACCELERATE_MIXED_PRECISION", "TORCHELASTIC_RUN_ID")


def _launcher_chose_one_thread() -> bool:
    """`accelerate launch` and torchrun set OMP_NUM_THREADS=1 unless they were told a number."""
    if os.environ.get("OMP_NUM_THREADS") != "1" or not any(mark in os.environ for mark in _LAUNCHERS_MARKS):
        return False
    try:
        launcher = psutil.Process(os.getppid())
        flags = " ".join(launcher.cmdline()).replace("-", "_")
        return "OMP_NUM_THREADS" not in launcher.environ() and "__num_cpu_threads" not in flags
    except psutil.Error:
        return False


def share_cores() -> None:
    """Give this process its share of the machine's cores, unless the user has set a number of threads."""
    if _launcher_chose_one_thread():
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
        torch.set_num_threads(max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1))


def keep_freed_memory() -> None:
    """Keep glibc from handing each large tensor back to the system, to fault it in again at the next step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def has_bfloat16() -> bool:
    """Whether the CPU multiplies bfloat16 in hardware."""
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def _widen_input(conv: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    return (conv_geometry(conv, inputs[0]).a_stride_wide(inputs[0], conv.weight.shape), *inputs[1:]) if inputs else None


def strided_float_convolutions(model: nn.Module) -> list[nn.Module]:
    """Those that may meet an input narrower than their stride. A ResNet's stem, which a hook would unfuse, does not."""
    parts: list[Any] = list(model.modules())
    stems = {part.stem_unit().conv for part in parts if hasattr(part, "stem_unit")}
    return [
        conv
        for conv in parts
        if isinstance(conv, nn.Conv2d) and not isinstance(conv, QuantLayer)
        if conv.stride[1] > 1 and conv.kernel_size[1] > 1 and conv not in stems
    ]


@contextmanager
def sound_bfloat16(convolutions: list[nn.Module]) -> Iterator[None]:
    """Steer PyTorch's own convolutions around the fault that `Geometry.a_stride_wide` describes."""
    with ExitStack() as hooks:
        for conv in convolutions:
            hooks.enter_context(conv.register_forward_pre_hook(_widen_input))
        yield
