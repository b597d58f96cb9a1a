"""What PyTorch's tracers make of quantized modules: FX takes them whole, and TorchScript is refused."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from fastbin.errors import FastbinError
from fastbin.layers.fusing import unfused

_NO_TORCHSCRIPT = "TorchScript cannot trace or script a quantized model. Use fastbin.export or torch.compile."


class TracedWhole(nn.Module):
    """A module that FX records as one call, as it does PyTorch's own layers."""

    traced_whole = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else next(iter(kwargs.values()), None)
        if isinstance(x, fx.Proxy):
            _teach(x.tracer)
        elif torch.jit.is_tracing():  # it would keep the example's codes as constants
            raise FastbinError(_NO_TORCHSCRIPT)
        return super().__call__(*args, **kwargs)

    def __prepare_scriptable__(self) -> None:
        raise FastbinError(_NO_TORCHSCRIPT)


def _teach(tracer: Any) -> None:
    """The tracer is the caller's, so this is the first chance to tell it."""
    if "is_leaf_module" not in vars(tracer):
        is_leaf = tracer.is_leaf_module
        tracer.is_leaf_module = lambda module, name: getattr(module, "traced_whole", False) or is_leaf(module, name)


def run_traceably(run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """run(x), with every module called if a tracer is watching."""
    if not (isinstance(x, fx.Proxy) or torch.jit.is_tracing()):
        return run(x)
    with unfused():
        return run(x)
