"""Random access to stored images."""

import hashlib
import io
import os
import sys
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
from PIL import Image

from fastbin.data.images import opened

CHECKED_BYTES = 1 << 14
_NAMES_AT_ONCE = 1000
_FILE_NAMES = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()  # os.fsdecode, without its call
_BYTES = bytes(range(256))
_ABSENT_IF_COMPRESSED = 56  # a KiB of compressed data holds nearly all 256 values
NO_CONTENT = 0
"""The checksum of a file that is missing or empty."""


class Marks(NamedTuple):
    """64-bit checksums by which an image is recognised, the surest first."""

    content: int
    former: int
    """Only looked up, in records of format 0.1: the name with its suffix, or a Hugging Face image's content."""
    name: int
    """Without the suffix, so that it outlasts a conversion from PNG to JPEG."""


class ImageSource(ABC):
    """Images by row number."""

    location: str | None = None
    """The folder or file that a cache of these images belongs to. None: they are not worth caching."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, row: int) -> str:
        """What messages call this image."""

    def key(self, row: int) -> str:
        """Tells this image from the source's others, wherever the data is kept."""
        return str(row)

    @abstractmethod
    def open(self, row: int) -> AbstractContextManager[Image.Image]:
        """The image, not yet decoded."""

    def checksum(self, row: int) -> int:
        """64 bits that follow the image's content, whatever it is called."""
        with self.open(row) as image:
            return short_hash(image.tobytes())

    def marks(self, row: int) -> Marks:
        content, key = self.checksum(row), unicodedata.normalize("NFC", self.key(row)).encode(*_FILE_NAMES)
        if key.isdigit():
            return Marks(content, *[row_name(row, content)] * 2)
        return Marks(content, short_hash(key), short_hash(key.rpartition(b".")[0]))

    def files(self) -> Iterable[str]:
        """The files that hold the images."""
        return ()


def short_hash(content: bytes) -> int:
    """64 bits. Not a CRC, which gives few distinct values for PNG files, since they hold their own."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def row_name(row: int, content: int) -> int:
    """A bare row number is no name, since every other data set has it too. It only tells copies apart."""
    return short_hash(b"%d %d" % (row, content))


def stored_checksum(file: str | bytes, start: int = 0, length: int | None = None) -> int:
    """Of the length and the middle of a file, its bytes or a part of it. A large photo costs one short read."""
    try:
        with io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb", buffering=0) as stream:
            length = stream.seek(0, os.SEEK_END) if length is None else length
            stream.seek(start + max(length - CHECKED_BYTES, 0) // 2)
            content = stream.read(min(length, CHECKED_BYTES))
            if length > CHECKED_BYTES and len(_BYTES.translate(None, content[:1024])) > _ABSENT_IF_COMPRESSED:
                stream.seek(start)  # an uncompressed image may be blank there
                content = stream.read(length)
            return short_hash(b"%d %b" % (length, content)) if length else NO_CONTENT
    except OSError:  # reading the image reports it
        return NO_CONTENT


def fingerprint(files: Iterable[str]) -> str:
    """Changes when a file is added, removed, renamed or written to."""
    digest = hashlib.sha256()
    for path in files:
        try:
            status = os.stat(path)
            state = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        except OSError:  # a broken link; reading the image reports it
            state = (0, 0, 0)
        digest.update(b"%b\0%d %d %d\0" % (os.fsencode(path), *state))
    return digest.hexdigest()


class PackedNames:
    """Strings in one buffer. A list of them would be copied, page by page, into every forked worker."""

    def __init__(self, names: Iterable[str]) -> None:
        self.buffer = bytearray(b"\0")
        for name in names:
            self.buffer += os.fsencode(name) + b"\0"
        self.ends = np.flatnonzero(self.to_array() == 0)

    def to_array(self) -> np.ndarray:
        return np.frombuffer(self.buffer, np.uint8)

    @classmethod
    def from_array(cls, array: np.ndarray) -> "PackedNames":
        names = cls(())
        names.buffer, names.ends = bytearray(array.data), np.flatnonzero(array == 0)
        return names

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, row: int) -> str:
        return self.buffer[self.ends.item(row) + 1 : self.ends.item(row + 1)].decode(*_FILE_NAMES)

    def __iter__(self) -> Iterator[str]:
        for first in range(0, len(self), _NAMES_AT_ONCE):
            start, end = self.ends[first] + 1, self.ends[min(first + _NAMES_AT_ONCE, len(self))]
            yield from os.fsdecode(bytes(self.buffer[start:end])).split("\0")


class FileImages(ImageSource):
    """One file an image, named relative to `folder`."""

    def __init__(self, folder: str | os.PathLike[str], names: Iterable[str]) -> None:
        self.location = self.folder = os.path.abspath(folder)
        self.prefix, self.names = os.path.join(self.folder, ""), PackedNames(names)

    def __len__(self) -> int:
        return len(self.names)

    def name(self, row: int) -> str:
        return self.prefix + self.names[row]

    def key(self, row: int) -> str:
        return self.names[row]

    def open(self, row: int) -> AbstractContextManager[Image.Image]:
        path = self.name(row)
        return opened(path, path)

    def checksum(self, row: int) -> int:
        return stored_checksum(self.name(row))

    def files(self) -> Iterable[str]:
        return map(self.prefix.__add__, self.names)


class ArrayImages(ImageSource):
    """Images in memory: uint8 (N, H, W, 3), or (N, H, W) for grey ones."""

    def __init__(self, title: str, pixels: np.ndarray) -> None:
        self.title = title
        self.pixels = pixels if pixels.ndim == 4 else pixels[..., None].repeat(3, axis=-1)

    def __len__(self) -> int:
        return len(self.pixels)

    def name(self, row: int) -> str:
        return f"image {row} of {self.title}"

    def open(self, row: int) -> AbstractContextManager[Image.Image]:
        return nullcontext(Image.fromarray(self.pixels[row]))

    def checksum(self, row: int) -> int:
        return short_hash(self.pixels[row].tobytes())
