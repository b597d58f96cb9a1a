"""Files that can be made again from the user's data, kept outside it."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fastbin.caches import cache_folder
from fastbin.data.notices import announce

VERSION = "2"


def cache_path(location: str, kind: str) -> Path:
    """One file for each source and kind, so that a changed source replaces its cache."""
    return cache_folder() / f"{kind}-{hashlib.sha256(os.fsencode(location)).hexdigest()[:16]}.safetensors"


def load_arrays(path: Path, stamp: str) -> dict[str, np.ndarray] | None:
    """None if the file is missing, damaged or was saved with another stamp."""
    try:
        with safe_open(path, "numpy") as file:
            if file.metadata() != {"version": VERSION, "stamp": stamp}:
                return None
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
    except (OSError, SafetensorError):
        return None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only once it is complete and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        with open(partial, "r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save_arrays(path: Path, arrays: dict[str, np.ndarray], stamp: str) -> None:
    """A cache that cannot be written costs time on the next run, so it does not end this one."""
    try:
        with replacing(path) as partial:
            save_file(arrays, partial, {"version": VERSION, "stamp": stamp})
    except (OSError, SafetensorError) as error:
        announce(f"Cannot write the cache {path} ({error}). Set FASTBIN_CACHE to a folder with room.")
