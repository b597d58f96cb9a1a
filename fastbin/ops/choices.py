"""The route that `auto` chose for each problem: in this process, in a run's checkpoint and on disk."""

import hashlib
import json
import platform
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch
from filelock import FileLock

from fastbin.caches import cache_folder

_chosen: dict[str, dict[str, str]] = {}
"""By machine, then by problem."""


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "none"


@cache
def machine_of(device: torch.device) -> str:
    """The card or processor, and the versions that decide what is fast on it."""
    if device.type == "cuda":
        name, compiler = torch.cuda.get_device_name(device), "triton"
    else:
        features = torch.cpu.get_capabilities()
        digest = hashlib.sha256(repr(sorted(features.items())).encode()).hexdigest()[:8]
        name, compiler = f"{features.get('cpu_name') or platform.machine()} ({digest})", "numba"
    return ", ".join([name, *(f"{package} {_version(package)}" for package in ("torch", compiler, "fastbin"))])


def chosen_on(device: torch.device) -> dict[str, str]:
    """The routes in force in this process, by problem. Changing the result changes them."""
    return _chosen.setdefault(machine_of(device), {})


def snapshot() -> dict[str, dict[str, str]]:
    """A copy of all routes in force, as plain data for `adopt`."""
    return {machine: dict(routes) for machine, routes in _chosen.items()}


def adopt(saved: Mapping[str, Mapping[str, str]]) -> None:
    """Put a snapshot's routes in force. Those of another card or version are never used."""
    for machine, routes in saved.items():
        _chosen.setdefault(machine, {}).update(routes)


def count() -> int:
    """How many problems have a route in force."""
    return sum(map(len, _chosen.values()))


@cache
def _file_name(device: torch.device) -> str:
    """Changed kernels or routes are measured afresh."""
    package = Path(__file__).parents[1]
    sources = [package / "ops" / "routes.py", *sorted((package / "kernels").resolve().rglob("*.py"))]
    digest = hashlib.sha256(machine_of(device).encode() + b"".join(file.read_bytes() for file in sources))
    return f"{digest.hexdigest()[:16]}.json"


def _read(path: Path) -> dict[str, str]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):  # it is only a cache
        return {}


def cached(device: torch.device, problem: str, decide: Callable[[str | None], str | None]) -> str | None:
    """`decide(the route on disk, if any)`, whose answer then goes to disk.

    One process of a machine decides at a time: so none disturbs another's timing, and all get the same answer.
    """
    path = cache_folder() / "routes" / _file_name(device)
    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):  # a read-only home, or a file system without locks
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(path.with_suffix(".lock")))
        routes = _read(path)
        route = decide(routes.get(problem))
        if route is not None and route != routes.get(problem):
            with suppress(OSError):
                path.with_suffix(".new").write_text(json.dumps(routes | {problem: route}, indent=0))
                path.with_suffix(".new").replace(path)
    return route
