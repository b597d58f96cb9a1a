"""Measurements as JSON lines, each stamped with the machine, the versions and the code that gave it."""

import hashlib
import json
import os
import platform
import subprocess
import time
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

Row = dict[str, Any]

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "bench" / "results"
PACKAGES = ("torch", "triton", "numba", "timm", "pillow", "brevitas", "torchao", "onnxruntime", "openvino")


def append_row(path: Path, row: Row) -> Row:
    """Stamp the row and write it at once, so that a run cut short keeps it. The row's own keys win."""
    stamped = row | {key: value for key, value in stamp().items() if key not in row}
    _write(path, stamped)
    return stamped


def read_rows(path: Path) -> list[Row]:
    """The rows of a file in the order of their writing; none if there is no file."""
    lines = path.read_text(encoding="utf-8").split("\n") if path.exists() else []
    rows = []
    for number, line in enumerate(lines, start=1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(f"Line {number} of {path} is not JSON: {error}.") from error
    return rows


def merge_rows(source: Path, target: Path) -> None:
    """Append the rows of `source` that `target` does not hold yet."""
    known = {json.dumps(row) for row in read_rows(target)}
    for row in read_rows(source):
        if json.dumps(row) not in known:
            _write(target, row)


def _write(path: Path, row: Row) -> None:
    line = json.dumps(row, allow_nan=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(line + "\n")


def latest(rows: list[Row], *keys: str) -> list[Row]:
    """Of the rows that agree in these keys, the last one, at the place of the first."""
    return list({json.dumps([row.get(key) for key in keys]): row for row in rows}.values())


@cache
def stamp() -> Row:
    return {
        "hardware": hardware(),
        "versions": {name: found for name in PACKAGES if (found := _version(name))},
        "commit": _commit(),
        "source": _source_digest(),
        "date": time.strftime("%Y-%m-%d"),
    }


@cache
def hardware() -> str:
    """The card's name, or for example "2-core AMD EPYC, no GPU"."""
    import torch  # reading rows does without it

    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{cores()}-core {names[0] if names else platform.machine()}, no GPU"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _commit() -> str | None:
    """A copy of the tree without its history names its commit in FASTBIN_COMMIT."""
    if "FASTBIN_COMMIT" in os.environ or not (ROOT / ".git").exists():
        return os.environ.get("FASTBIN_COMMIT")
    try:
        return subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def _source_digest() -> str:
    """Tells two states of the library apart, committed or not."""
    files = {file.resolve() for folder in ("fastbin", "kernels") for file in (ROOT / folder).rglob("*.py")}
    library = sorted(file for file in files if file.parent.name != "recipes")
    return hashlib.sha256(b"".join(file.read_bytes() for file in library)).hexdigest()[:12]
