"""Count the launches, bytes and operations of full-size steps. It needs no GPU, and times nothing.

Each step runs on fake tensors, which have shapes and no data, with fastbin on its Triton backend and in bf16.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import tyro
from torch import Tensor, nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from bench import workloads
from bench.compiled_counts import count_compiled
from bench.peers.minmax import RunningQuantizer
from bench.peers.step import PlainStep
from bench.rows import RESULTS, ROOT, Row, append_row
from bench.tasks import OURS
from bench.workloads import LR, WORKLOADS, Workload
from fastbin.ops import backend
from fastbin.quantizers import RunningRange

CPU = torch.device("cpu")
TRITON = "Triton "
_FREE = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "_local_scalar", "sym_", "is_", "promote_types")
_IGNORES_FIRST = ("copy_", "_foreach_copy_", "fill_", "zero_", "new_", "zeros_like", "ones_like", "full_like")
_GATHERS = ("index", "index_select", "embedding", "gather")
_SCATTERS = ("index_put_", "index_copy_", "scatter_reduce_")
_OPTIMIZER_PASSES = {"_fused_sgd_": 5, "_fused_adam_": 7}  # reads and writes of each weight and its state


def _tensors(values: Any) -> list[Tensor]:
    return list({id(value): value for value in tree_leaves(values) if isinstance(value, Tensor)}.values())


def _bytes(values: Any) -> int:
    """An expanded tensor counts by what it stores."""
    return sum(
        tensor.element_size()
        * torch.Size(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step or not n).numel()
        for tensor in _tensors(values)
    )


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


class Tally(TorchDispatchMode):
    """Takes every Triton launch and every PyTorch operator that touches data as one launch, which reads each
    of its inputs once and writes each of its outputs once. On a GPU some operators take several."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: Counter[str] = Counter()
        self.bytes_moved: Counter[str] = Counter()
        self.operations = self.peak_bytes = 0
        self._live: dict[int, int] = {}
        self._live_bytes = 0

    def launch(self, kernel: Any, programs: tuple[int, ...], *args: Any, **options: Any) -> None:
        if 0 in programs:
            return
        moved = _bytes((args, options))
        named = dict(zip(kernel.arg_names, args, strict=False))
        if isinstance(named.get("rows"), Tensor) and "keys" in named:  # the critic reads only the drawn rows
            keys = named["keys"]
            moved -= _bytes(keys) // keys.shape[1] * (keys.shape[1] - len(named["rows"]))
        self._note_launch(TRITON + kernel.fn.__name__, moved)

    def _note_launch(self, name: str, moved: int) -> None:
        self.launches[name] += 1
        self.bytes_moved[name] += moved

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if name in _OPTIMIZER_PASSES:  # they have no fake form
            self._note_launch(name, _OPTIMIZER_PASSES[name] * _bytes(args[0]))
            return None
        result = operator(*args, **kwargs)
        if operator.namespace != "aten" or operator.is_view or torch.Tag.inplace_view in operator.tags:
            return result
        self._note_allocations(result, (args, kwargs))
        if name.startswith(_FREE) or (result is not None and not _bytes(result)):
            return result
        self._note_launch(name, _traffic(name, args, kwargs, result))
        if operator.overloadpacket in flop_registry:
            self.operations += flop_registry[operator.overloadpacket](*args, **kwargs, out_val=result)
        return result

    def _note_allocations(self, result: Any, inputs: Any) -> None:
        given = {_storage(tensor) for tensor in _tensors(inputs)}
        for tensor in _tensors(result):
            key, storage = _storage(tensor), tensor.untyped_storage()
            if key not in given and key not in self._live:
                self._live[key] = storage.nbytes()
                self._live_bytes += storage.nbytes()
                weakref.finalize(storage, self._release, key)
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)

    def _release(self, key: int) -> None:
        self._live_bytes -= self._live.pop(key)


def _traffic(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    written = _bytes(args[0] if result is None else result)
    if name in _GATHERS:
        return 2 * written + _bytes(args[1:])
    if name in _SCATTERS:
        return 2 * _bytes(args[1:])
    if name == "convolution_backward":  # each gradient reads the upstream one and the other operand
        upstream, x, weight, *_, wanted = args
        return written + wanted[0] * _bytes((upstream, weight)) + wanted[1] * _bytes((upstream, x))
    return written + _bytes((args[1:] if name.startswith(_IGNORES_FIRST) else args, kwargs))


@contextmanager
def _launches_going_to(launch: Callable[..., None]) -> Iterator[None]:
    """The Triton backend on CPU tensors, with `launch` in the place of every launch."""
    modules = [import_module(f"fastbin.kernels.{file.stem}") for file in (ROOT / "kernels").glob("*.py")]
    with ExitStack() as stack:
        for module in modules:
            if hasattr(module, "launch"):
                stack.enter_context(patch.object(module, "launch", launch))
        stack.enter_context(patch.object(backend, "_INTERPRETED", True))
        stack.enter_context(backend.use_backend("triton"))
        # Fake tensors would make PyTorch take a norm for each gradient, where a GPU takes one for all.
        stack.enter_context(patch("torch.utils._foreach_utils._foreach_supported_types", [Tensor, FakeTensor]))
        yield


def count_step(workload: Workload, contender: str, tally: Tally) -> Row:
    """For fastbin, "eager" or "float": one step in the steady state, when the running ranges are set."""
    module: nn.Module
    if contender == OURS:
        recipe_step = workloads.train_step(workload, CPU, "bf16")
        module, optimizer = recipe_step.objective, recipe_step.optimizer
    else:
        module = (workloads.peer_loss if contender == "eager" else workloads.float_loss)(workload)
        plain = PlainStep(module, workload.optimizer, LR, CPU, torch.bfloat16)
        optimizer = plain.optimizer
    for weight in module.parameters():
        weight.grad = torch.zeros_like(weight)
    optimizer.step()  # its first step makes its state
    optimizer.zero_grad()
    for part in module.modules():
        if isinstance(part, RunningRange | RunningQuantizer):
            part.is_primed = True

    saved, forward = {}, []
    state = {_storage(tensor) for tensor in (*module.parameters(), *module.buffers())}

    def pack(tensor: Tensor) -> Tensor:
        if _storage(tensor) not in state:
            saved[_storage(tensor)] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    module.register_forward_hook(lambda *_: forward.append(tally.operations))
    with FakeTensorMode(allow_non_fake_inputs=True), _launches_going_to(tally.launch):
        batch = workloads.random_batch(workload, 0, CPU)
        bits = torch.empty((), dtype=torch.int64)
        inputs = [bits if x.ndim == 0 else x for x in workloads.peer_inputs(workload, batch, 0, contender == "eager")]
        with tally, torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            recipe_step(batch) if contender == OURS else plain(*inputs)
    row = {
        "launches": tally.launches.total(),
        "triton_launches": sum(count for name, count in tally.launches.items() if name.startswith(TRITON)),
        "bytes_moved": tally.bytes_moved.total(),
        "bytes_saved": sum(saved.values()),
        "peak_bytes": tally.peak_bytes,
    }
    if contender != OURS:  # the tally sees no arithmetic within a Triton kernel
        row |= {"forward_operations": forward[0], "backward_operations": tally.operations - forward[0]}
    return {
        "case": workload.name,
        "contender": contender,
        "batch": workload.batch,
        "side": workload.side,
    } | row


def count_compiled_step(workload: Workload) -> Row:
    """Launches and bytes alone, the fused optimizer's included."""
    module = PlainStep(workloads.peer_loss(workload), workload.optimizer, LR, CPU, torch.bfloat16).module
    for part in module.modules():
        if isinstance(part, RunningQuantizer):
            part.is_primed = True
    launches, moved = count_compiled(
        module, workloads.peer_inputs(workload, workloads.random_batch(workload, 0, CPU), 0)
    )
    trained = [weight for weight in module.parameters() if weight.requires_grad]
    moved += _OPTIMIZER_PASSES[f"_fused_{workload.optimizer}_"] * _bytes(trained)
    names = {"case": workload.name, "contender": "compiled", "batch": workload.batch, "side": workload.side}
    return names | {"launches": launches + 1, "bytes_moved": moved}


@dataclass(frozen=True)
class Config:
    output: Path = RESULTS / "counts.jsonl"
    only: tuple[str, ...] = ()
    """Count the steps whose name, "workload/contender", holds any of these words."""
    details: bool = False
    """Print each kernel's and operator's share."""


def main(config: Config) -> None:
    words = [word.lower() for word in config.only] or [""]
    chosen = [
        (workload, contender)
        for workload in WORKLOADS
        for contender in (OURS, "eager", "float", "compiled")
        if any(word in f"{workload.name}/{contender}".lower() for word in words)
    ]
    if not chosen:
        sys.exit(f"error: the workloads are {', '.join(workload.name for workload in WORKLOADS)}.")
    for workload, contender in chosen:
        tally = Tally()
        counted = count_compiled_step(workload) if contender == "compiled" else count_step(workload, contender, tally)
        row = append_row(config.output, counted)
        print(
            f"{workload.name}/{contender}: {row['launches']} launches, {row['bytes_moved'] / 1e9:.2f} GB",
            flush=True,
        )
        for name, moved in tally.bytes_moved.most_common() if config.details else ():
            print(f"{tally.launches[name]:8} {moved / 1e6:10.1f} MB  {name}")


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
