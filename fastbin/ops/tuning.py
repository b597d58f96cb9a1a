"""What `auto` runs: at a problem's first use, the fastest of its routes that gives the reference's result."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fastbin.kernels.launch import compiling_only
from fastbin.ops import choices

Route = Callable[..., Any]
"""Takes an op's arguments and changes none. It returns the op's result, or None if it does not cover them."""

REFERENCE = "reference"
_TIMINGS = 3
_WORTHWHILE = 0.95  # of an earlier route's time: a smaller gain is noise
_HOPELESS = 3.0  # times the best so far, after which a route is not timed again
_QUEUEING_CYCLES = 2_000_000


class Routes(NamedTuple):
    """The ways to compute one op on one kind of device."""

    reference: Route
    candidates: Mapping[str, Route]
    """By name, the likeliest to win first."""
    agrees: Callable[[Any, Any], bool]
    """Given a candidate's result and the reference's."""
    precompiled: Sequence[str] = ()
    """The candidates that launch Triton kernels, which are compiled side by side."""

    def without(self, name: str) -> "Routes":
        others = {other: route for other, route in self.candidates.items() if other != name}
        return self._replace(candidates=others, precompiled=[other for other in self.precompiled if other != name])


def seconds_of(call: Callable[[], object], device: torch.device) -> float:
    """The time of one call. On a GPU that leaves out the launches, as a graph's replay does."""
    if device.type != "cuda":
        start = time.perf_counter()
        call()
        return time.perf_counter() - start
    with torch.cuda.device(device):
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_QUEUEING_CYCLES)
        begin.record()
        call()
        end.record()
        end.synchronize()
    return begin.elapsed_time(end) / 1000


def run_fastest(routes: Routes, problem: str, device: torch.device, arguments: Sequence[Any]) -> Any:
    """The op's result on these arguments, by the route that was measured for `problem`, a line that names them."""
    timed = not torch.are_deterministic_algorithms_enabled()
    problem, in_force = problem if timed else f"{problem}, untimed", choices.chosen_on(device)
    name = in_force.get(problem)
    if name is None and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        decide = partial(_decide, routes, problem, device, arguments, timed)
        name = choices.cached(device, problem, decide) if timed else decide(None)
        if name is not None:
            in_force[problem] = name
    if name is None or name not in routes.candidates:
        return routes.reference(*arguments)
    result = routes.candidates[name](*arguments)
    if result is None:  # say, the weights are no longer binary
        return run_fastest(routes.without(name), f"{problem}, unless by {name}", device, arguments)
    return result


def _decide(
    routes: Routes, problem: str, device: torch.device, arguments: Sequence[Any], timed: bool, known: str | None
) -> str | None:
    if known == REFERENCE or known in routes.candidates:
        return known
    expected = routes.reference(*arguments)
    if not _is_telling(tree_leaves(expected)[0]):
        return None
    _precompile(routes, device, arguments)
    best, least = REFERENCE, float("inf")
    for name, route in routes.candidates.items():
        call = partial(route, *arguments)
        if not _is_right(call, routes, expected, f"{name} for {problem}"):
            continue
        if not timed:
            return name
        seconds = seconds_of(call, device)
        if seconds < _HOPELESS * least:
            seconds = min(seconds, *(seconds_of(call, device) for _ in range(_TIMINGS - 1)))
        if seconds < _WORTHWHILE * least:
            best, least = name, seconds
    return best


def _is_telling(result: Tensor) -> bool:
    """Any route agrees on zeros, which a gain of 0 makes of a first step's gradients, and none on NaN."""
    return bool(result.any() & result.isfinite().all())


def _is_right(call: Callable[[], Any], routes: Routes, expected: Any, title: str) -> bool:
    try:
        result = call()
        if result is None or routes.agrees(result, expected):
            return result is not None
        fault = "it disagrees with the reference"
    except Exception as error:  # compilers and drivers raise many kinds
        fault = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:200]
    warnings.warn(f"fastbin dropped the route {title} ({fault}), and goes on without it.", stacklevel=1)
    return False


def _precompile(routes: Routes, device: torch.device, arguments: Sequence[Any]) -> None:
    def build(name: str) -> None:
        with suppress(Exception), torch.no_grad(), compiling_only():  # running it names the fault
            routes.candidates[name](*arguments)

    if routes.precompiled and device.type == "cuda":
        with ThreadPoolExecutor(len(routes.precompiled)) as pool:
            list(pool.map(build, routes.precompiled))
