"""Where each image lies in an uncompressed tar file, so that any of them can be read at once."""

import json
import os
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from fastbin.data.cache import cache_path, load_arrays, save_arrays
from fastbin.data.images import IMAGE_SUFFIXES, UnreadableImageError, opened
from fastbin.data.sources.base import ImageSource, PackedNames, fingerprint, stored_checksum
from fastbin.data.sources.folders import is_clutter
from fastbin.errors import FastbinError

WORTH_CACHING = 500
SIDECAR_BYTES = 1 << 20


@dataclass(frozen=True)
class TarIndex:
    path: str
    names: PackedNames
    """An image in a tar within the tar is named as if that were a folder."""
    spans: np.ndarray
    """(N, 2): offset and length in bytes."""
    labels: PackedNames
    """From WebDataset's `.cls` or `.json` entry beside the image; empty without one."""


def index_tar(path: Path) -> TarIndex:
    location = os.path.abspath(path)
    cache, stamp = cache_path(location, "tar"), fingerprint([location])
    arrays = load_arrays(cache, stamp)
    if arrays is None:
        try:
            with open(path, "rb") as file:
                found = list(_scan(file, 0, os.path.getsize(path), ""))
        except (tarfile.TarError, OSError) as error:
            raise FastbinError(
                f"Cannot read {path} as an uncompressed tar file: {error}. "
                "Unpack it if it is compressed; fetch it again if it is cut short."
            ) from None
        arrays = {
            "names": PackedNames(name for name, _, _ in found).to_array(),
            "spans": np.array([span for _, span, _ in found], np.int64).reshape(-1, 2),
            "labels": PackedNames(label for _, _, label in found).to_array(),
        }
        if len(found) >= WORTH_CACHING:
            save_arrays(cache, arrays, stamp)
    names, labels = (PackedNames.from_array(arrays[key]) for key in ("names", "labels"))
    return TarIndex(location, names, arrays["spans"], labels)


def _scan(file: IO[bytes], start: int, end: int, prefix: str) -> Iterator[tuple[str, tuple[int, int], str]]:
    """Name, span and label of each image of the tar that lies between two offsets of `file`."""
    file.seek(start)
    images, labels = {}, {}
    with tarfile.open(fileobj=file, mode="r:") as archive:
        members = archive.getmembers()
        # tarfile takes a file that stops at or within a header for a complete one.
        file.seek(archive.offset)
        if archive.offset >= end or file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it has no end marker")
    for member in members:
        parts = [part for part in member.name.split("/") if part not in ("", ".")]
        if member.isdir() or any(map(is_clutter, parts)):
            continue
        name = prefix + "/".join(parts)
        stem, suffix = os.path.splitext(name)
        suffix = suffix.lower()
        if not member.isreg() or member.issparse():
            raise tarfile.ReadError(f"{name} is a link or a special file (tar -h --hard-dereference avoids links)")
        if suffix in IMAGE_SUFFIXES:
            images[name] = (member.offset_data, member.size)
        elif suffix == ".tar" and not prefix:
            yield from _scan(file, member.offset_data, member.offset_data + member.size, f"{stem}/")
        elif suffix == ".cls" or (suffix == ".json" and stem not in labels):
            file.seek(member.offset_data)
            labels[stem] = _label(file.read(min(member.size, SIDECAR_BYTES)), suffix)
    for name, span in sorted(images.items()):
        yield name, span, labels.get(os.path.splitext(name)[0], "")


def _label(sidecar: bytes, suffix: str) -> str:
    """Empty if the sidecar names no single class; an image without a class is reported later."""
    try:
        label = sidecar.decode("utf-8-sig").strip() if suffix == ".cls" else json.loads(sidecar)["label"]
    except (ValueError, KeyError, TypeError):
        return ""
    return str(label) if isinstance(label, int | str) and str(label) != "-1" and "\0" not in str(label) else ""


class TarImages(ImageSource):
    """`members` is (N, 2): which of the `tars` holds each image, and its row there."""

    def __init__(self, location: str, tars: list[TarIndex], members: np.ndarray) -> None:
        self.location, self.tars, self.members = location, tars, members

    def __len__(self) -> int:
        return len(self.members)

    def name(self, row: int) -> str:
        tar, member = self.members[row]
        return f"{self.tars[tar].names[member]} in {self.tars[tar].path}"

    def key(self, row: int) -> str:
        tar, member = self.members[row]
        return self.tars[tar].names[member]

    def open(self, row: int) -> AbstractContextManager[Image.Image]:
        tar, member = self.members[row]
        offset, length = self.tars[tar].spans[member]
        try:
            with open(self.tars[tar].path, "rb") as file:
                file.seek(offset)
                return opened(file.read(length), self.name(row))
        except OSError as error:
            raise UnreadableImageError(f"Cannot read {self.name(row)}: {error}") from None

    def checksum(self, row: int) -> int:
        tar, member = self.members[row]
        return stored_checksum(self.tars[tar].path, *self.tars[tar].spans[member].tolist())

    def files(self) -> Iterable[str]:
        return (tar.path for tar in self.tars)
