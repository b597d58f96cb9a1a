"""`fastbin check`."""

import platform
import statistics
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch

from fastbin.cli.kernel_cases import CASES, Case, relative_error
from fastbin.data.batches import Batch
from fastbin.models import create_model
from fastbin.objectives.supervised import Supervised
from fastbin.ops import choices
from fastbin.ops.backend import Backend
from fastbin.training import TrainConfig, TrainStep
from fastbin.training.graph import WARMUP_STEPS
from fastbin.training.step import autocast_dtype

_CLASSES = 100
_TIMED_STEPS = 10


class _Failed(Exception):
    pass


def _kernels(case: Case, device: torch.device, dtype: torch.dtype) -> str:
    backends: list[Backend] = ["triton", "auto"] if device.type == "cuda" else ["auto"]
    for backend in backends:
        if not (error := relative_error(case, (8, 16), device, dtype, backend)) <= 1:
            raise _Failed(f"{error:.3g} times the allowed error under backend {backend}")
    return "ok"


def _trainer(model: str, scheme: str, device: torch.device, **settings: bool) -> TrainStep:
    torch.manual_seed(0)
    objective = Supervised(create_model(model, scheme, num_classes=_CLASSES))
    return TrainStep(objective, lambda batch: batch, TrainConfig(lr=1e-3, **settings), device)  # type: ignore[arg-type]


def _batch(count: int, side: int, device: torch.device) -> Batch:
    images = torch.randn(count, side, side, 3, device=device).movedim(-1, 1)
    return {"images": images, "labels": torch.randint(_CLASSES, (count,), device=device)}


def _replay(device: torch.device) -> str:
    if device.type != "cuda":
        return "needs a GPU"
    losses = []
    for graphed in (False, True):
        step, batch = _trainer("resnet20_cifar", "w8a8", device, cuda_graph=graphed), _batch(64, 32, device)
        losses.append(torch.stack([step(batch)["loss"] for _ in range(WARMUP_STEPS + 5)]))
    if step.graph is None or not step.graph.replays:
        raise _Failed("the step was not captured")
    changes = [series - series[0] for series in losses]
    if not (changes[1] - changes[0]).norm() <= 0.2 * changes[0].norm():  # cuDNN's sums differ from run to run
        raise _Failed(f"losses {losses[1].tolist()}, against {losses[0].tolist()} without a graph")
    return "ok"


def _milliseconds(step: TrainStep, batch: Batch) -> float:
    times = []
    for _ in range(WARMUP_STEPS + 1 + _TIMED_STEPS):
        start = time.perf_counter()
        step(batch)["loss"].item()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[-_TIMED_STEPS:])


def _speed(device: torch.device) -> str:
    model, count, side = ("resnet18", 64, 224) if device.type == "cuda" else ("resnet20_cifar", 128, 32)
    binary, plain = (_milliseconds(_trainer(model, s, device), _batch(count, side, device)) for s in ("irnet", "float"))
    return f"{binary:.1f} ms for irnet {model} on {count} images of {side} px; {plain:.1f} ms in float, uncompiled"


def _report(title: str, test: Callable[[], str]) -> bool:
    """Print a line for the test, and one for each warning on its way."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", UserWarning)
        try:
            outcome, passed = test(), True
        except Exception as error:  # the report is for whatever goes wrong
            kind = "" if isinstance(error, _Failed) else f"{type(error).__name__}: "
            outcome, passed = f"FAILED: {kind}{' '.join(str(error).split())[:300]}", False
    print(f"{title:<44}{outcome}", *(f"  warning: {each.message}" for each in caught), sep="\n", flush=True)
    return passed


def check() -> None:
    """Test the kernels and graph replay on this machine, time a step, and print a report to paste into an issue."""
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    print(f"{choices.machine_of(device)}\n{platform.platform()}, Python {platform.python_version()}, ", end="")
    print(f"CUDA {torch.version.cuda}\n" if device.type == "cuda" else f"{torch.get_num_threads()} threads\n")
    tests = {
        f"{name}, {str(dtype).removeprefix('torch.')}": partial(_kernels, case, device, dtype)
        for dtype in dict.fromkeys([autocast_dtype("auto", device), torch.float32])
        for name, case in CASES.items()
    }
    tests |= {"graph replay": partial(_replay, device), "a training step": partial(_speed, device)}
    failures = sum(not _report(title, test) for title, test in tests.items())
    routes = Counter(f"{problem.split()[0]} by {route}" for problem, route in choices.chosen_on(device).items())
    print("\nRoutes, and for how many shapes:", *(f"  {route}: {n}" for route, n in sorted(routes.items())), sep="\n")
    if failures:
        sys.exit(f"{failures} of {len(tests)} checks failed.")
    print("No check failed.")
