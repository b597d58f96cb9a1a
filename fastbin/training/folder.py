"""The run folder, which one run owns and no other overwrites."""

import json
import math
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fastbin.errors import FastbinError
from fastbin.models.files.model_file import RUN_MODEL, write_atomically
from fastbin.training.config import TrainConfig

RUNS = Path("runs")
CONFIG, METRICS, RESULT = "config.json", "metrics.jsonl", "result.json"
MODEL, CHECKPOINT, CURVES = RUN_MODEL, "checkpoint.pt", "curves.png"
_LOCK = ".lock"


def check_output(config: TrainConfig, folder: Path | None = None) -> None:
    """Raise if `folder` (by default --output) holds a run that this one may not resume. Writes nothing."""
    folder = folder or config.output
    if folder is None:
        return
    if folder.exists() and not folder.is_dir():
        raise FastbinError(f"--output {folder} is a file, not a folder.")
    held = [name for name in (CONFIG, METRICS, RESULT, MODEL, CHECKPOINT, CURVES) if (folder / name).exists()]
    # A run that failed before its first log row, say for lack of memory, has nothing to lose.
    if not held or (held == [CONFIG, METRICS] and (folder / METRICS).stat().st_size == 0):
        return
    if not config.resume:
        raise FastbinError(
            f"{folder} already holds a run ({held[0]}). Add --resume to continue it, or change --output."
        )
    if differences := config.differences(saved_config(folder)):
        raise FastbinError(f"Cannot resume {folder} with other settings:\n  " + "\n  ".join(differences))
    if CHECKPOINT not in held and (MODEL in held or RESULT in held):
        raise FastbinError(f"Cannot resume {folder}: it has no {CHECKPOINT}, and its model would be lost.")


def resumed_checkpoint(config: TrainConfig) -> Path | None:
    """The file that this run will continue from, if there is one."""
    if not config.resume:
        return None
    path = (config.output or _latest_like(config)) / CHECKPOINT
    return path if path.exists() else None


@contextmanager
def claim_folder(config: TrainConfig) -> Iterator[Path]:
    """The run's folder, made if need be, and locked until the block or the process ends."""
    with reporting_write_errors(config.output or RUNS):
        folder = config.output or (_latest_like(config) if config.resume else _new_folder(config))
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(folder / _LOCK).acquire(timeout=0)
        except Timeout:
            raise FastbinError(f"{folder} is in use by a run that is still going.") from None
    with lock:
        check_output(config, folder)
        for unfinished in folder.glob(".writing-*"):  # left by a run that was killed in `write_atomically`
            shutil.rmtree(unfinished, ignore_errors=True)
        if not (folder / CHECKPOINT).exists():
            write_json(folder / CONFIG, config.to_json())
        yield folder


@contextmanager
def reporting_write_errors(path: Path) -> Iterator[None]:
    """Turn an OSError inside into a FastbinError that names `path`."""
    try:
        yield
    except OSError as error:
        raise FastbinError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_file(path: Path, content: bytes) -> None:
    """Replace `path` whole or not at all."""
    with reporting_write_errors(path):
        write_atomically(path, content)


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write indented JSON, atomically."""
    write_file(path, json.dumps(finite_or_null(content), indent=2).encode() + b"\n")


def finite_or_null(value: Any) -> Any:
    """`value` with None for each NaN or infinity, however deep, since JSON has neither."""
    if isinstance(value, dict):
        return {name: finite_or_null(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite_or_null(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def saved_config(folder: Path) -> dict[str, Any]:
    """The content of a run's config.json."""
    try:
        return dict(json.loads((folder / CONFIG).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise FastbinError(f"Cannot resume {folder}: its {CONFIG} is missing or damaged.") from error


def _stem(config: TrainConfig) -> str:
    return re.sub(r"[^\w.]+", "-", f"{Path(config.model).name}-{config.scheme or ''}").strip("-.")


def _new_folder(config: TrainConfig) -> Path:
    RUNS.mkdir(exist_ok=True)
    numbers = count(1)
    while True:
        folder = RUNS / f"{_stem(config)}-{next(numbers)}"
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder


def _latest_like(config: TrainConfig) -> Path:
    started = sorted(RUNS.glob(f"{_stem(config)}-*/{CONFIG}"), key=lambda path: path.stat().st_mtime_ns)
    for path in reversed(started):
        if not config.differences(saved_config(path.parent)):
            return path.parent
    raise FastbinError(f"No run under {RUNS}/ has these settings. Name the one to resume with --output.")
