"""Where a packed model enters native code: at its root, failing that at each block, and failing that at each layer.

Numba is not imported until one of them first runs on a CPU.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastbin.deploy.layers import PackedLayer
from fastbin.fusion.parts import EngineLayer
from fastbin.fusion.walk import Block
from fastbin.layers.fusing import is_fusing
from fastbin.layers.mixing import mix_in
from fastbin.ops.backend import current_backend
from fastbin.ops.conv import Convolved

_ROWS_OF_AN_IMAGE = 28


def _is_on() -> bool:
    """False where PyTorch's own ops are asked for, or are being recorded."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack():
        return False
    return is_fusing() and current_backend() == "auto" and not torch.is_autocast_enabled("cpu")


def _suits(x: Any) -> bool:
    if not (_is_on() and type(x) is Tensor and x.is_cpu and x.dtype == torch.float32 and x.dim() == 4):
        return False
    is_transformed = torch._C._functorch.is_functorch_wrapped_tensor(x) or x.is_neg()
    return x.numel() > 0 and not is_transformed and not (x.requires_grad and torch.is_grad_enabled())


def _run(module: nn.Module, method: str, x: Tensor) -> Any:
    from fastbin.deploy.cpu import capture, native

    return native.run_natively(module, method, lambda symbol: capture.capture(module, symbol, method), x)


def _entry(plain: Callable, method: str) -> Callable:
    @functools.wraps(plain)
    def enter(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = _run(self, method, args[0]) if len(args) == 1 and not kwargs and _suits(args[0]) else None
        return plain(self, *args, **kwargs) if result is None else result

    return enter


class NativeModule(nn.Module):
    """Runs `forward` and `forward_features` in one native call each, if the kernels cover all that they do."""

    def __init_subclass__(cls) -> None:
        for method in ("forward", "forward_features"):  # wrapped by class, so that tracers find their signatures
            if hasattr(cls, method):
                setattr(cls, method, _entry(getattr(cls, method), method))

    @property
    def opens(self) -> bool:
        """Has the walk call a block on a CPU, and not go through its units."""
        return not (_is_on() and next(self.parameters()).is_cpu)


def _product(layer: PackedLayer, x: Tensor) -> Tensor | None:
    from fastbin.deploy.cpu import capture, native

    run = functools.partial(native.run_natively, layer, "product", functools.partial(capture.integer_product, layer))
    rows, channels = x.shape[:2]
    if rows < _ROWS_OF_AN_IMAGE // 2 or not layer.geometry(x).is_linear(x, layer.weight_codes.shape):
        return run(x)
    # A linear layer's rows become the pixels of images of one size, so one program serves any number of them.
    filled = F.pad(x.flatten(1), (0, 0, 0, -rows % _ROWS_OF_AN_IMAGE))
    out = run(filled.reshape(-1, 1, _ROWS_OF_AN_IMAGE, channels).permute(0, 3, 1, 2))
    return None if out is None else out.permute(0, 2, 3, 1).flatten(0, 2)[:rows, :, None, None].detach()


class NativeLayer(EngineLayer):
    """Runs a packed layer's product natively, where its block or its model could not be."""

    @property
    def takes_epilogue(self: Any) -> bool:
        return super().takes_epilogue and not (_is_on() and self.like.is_cpu)

    def convolve(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Convolved:
        if _suits(x) and self.multiplies_integers and not self.taps:
            prepared = self.prepare(x)
            if (out := _product(self, prepared)) is not None:
                return Convolved(self.complete(out, prepared), None, x)
        return super().convolve(x, *args, **kwargs)  # type: ignore[misc]


def add_entries(engine: nn.Module) -> nn.Module:
    """Give a packed model its native entries, in place. A network inside a class of the user's gets its own."""
    for module in engine.modules():
        if isinstance(module, NativeLayer | NativeModule):
            continue
        if isinstance(module, PackedLayer):
            mix_in(module, NativeLayer)
        elif module is engine or isinstance(module, Block) or hasattr(module, "forward_features"):
            mix_in(module, NativeModule)
    return engine
