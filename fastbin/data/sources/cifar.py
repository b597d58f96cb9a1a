"""CIFAR-10 and CIFAR-100 as their authors publish them: the Python and binary versions, packed or not."""

import tarfile
import tempfile
import zlib
from pathlib import Path

import numpy as np
from torchvision import datasets
from torchvision.datasets.utils import check_integrity, extract_archive

from fastbin.data.sources.base import ArrayImages
from fastbin.data.splits import Dataset, Split
from fastbin.errors import FastbinError

PYTHON_VERSIONS = {"cifar10": datasets.CIFAR10, "cifar100": datasets.CIFAR100}
# Folder, archive, training files, test file, class names, and label bytes before each image.
BINARY_VERSIONS = {
    "cifar10": (
        ("cifar-10-batches-bin", "cifar-10-binary.tar.gz"),
        ([f"data_batch_{number}.bin" for number in range(1, 6)], "test_batch.bin", "batches.meta.txt", 1),
    ),
    "cifar100": (
        ("cifar-100-binary", "cifar-100-binary.tar.gz"),
        (["train.bin"], "test.bin", "fine_label_names.txt", 2),
    ),
}
IMAGE_BYTES = 3 * 32 * 32
LARGEST_FILE = 50_000 * (IMAGE_BYTES + 2)


def open_cifar_files(path: Path) -> Dataset | None:
    """`path` is an official archive, its unpacked folder, or the folder that holds either. Else None."""
    official = {
        file: (name, read)
        for name, python in PYTHON_VERSIONS.items()
        for read, files in (
            (_read_python, (python.base_folder, python.filename)),
            (_read_binary, BINARY_VERSIONS[name][0]),
        )
        for file in files
    }
    path = path.absolute()
    found = [path] if path.name in official else [path / file for file in official if (path / file).exists()]
    if not found:
        return None
    if len({official[file.name][0] for file in found}) > 1:
        raise FastbinError(f"{path} holds CIFAR-10 and CIFAR-100. Pass one of {', '.join(map(str, found))}.")
    name, read = official[found[0].name]
    return read(name, found[0])


def from_torchvision(name: str, root: Path, download: bool = False) -> Dataset:
    """torchvision checks each file's checksum before it unpickles it."""
    train, test = (PYTHON_VERSIONS[name](root, is_train, download=download) for is_train in (True, False))
    return Dataset(
        name,
        tuple(train.classes),
        Split.of(ArrayImages(f"{name} (train)", np.ascontiguousarray(train.data)), train.targets),
        Split.of(ArrayImages(f"{name} (test)", np.ascontiguousarray(test.data)), test.targets),
    )


def _read_python(name: str, path: Path) -> Dataset:
    refusal = FastbinError(f"{path} does not match the official checksums, so it is not unpickled. Download it again.")
    try:
        if path.is_dir():
            return from_torchvision(name, path.parent)
        if not check_integrity(path, PYTHON_VERSIONS[name].tgz_md5):
            raise refusal
        with tempfile.TemporaryDirectory() as folder:
            return from_torchvision(name, Path(extract_archive(path, folder)))
    except RuntimeError:
        raise refusal from None


def _read_binary(name: str, path: Path) -> Dataset:
    train_files, test_file, class_file, label_bytes = BINARY_VERSIONS[name][1]

    def split(title: str, files: list[str]) -> Split:
        records = np.concatenate(
            [np.frombuffer(contents[file], np.uint8).reshape(-1, label_bytes + IMAGE_BYTES) for file in files]
        )
        labels = records[:, label_bytes - 1]  # CIFAR-100 has the coarse label first
        if labels.max() >= len(classes):
            raise ValueError(f"a label is past the {len(classes)} classes")
        pixels = records[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return Split.of(ArrayImages(f"{name} ({title})", np.ascontiguousarray(pixels)), labels)

    try:
        contents = _read_files(path, {*train_files, test_file, class_file})
        classes = tuple(contents[class_file].decode().split())
        return Dataset(name, classes, split("train", train_files), split("test", [test_file]))
    except (OSError, EOFError, KeyError, ValueError, tarfile.TarError, zlib.error) as error:
        raise FastbinError(f"{path} is incomplete or damaged ({error}). Download it again.") from None


def _read_files(path: Path, names: set[str]) -> dict[str, bytes]:
    if path.is_dir():
        return {name: (path / name).read_bytes() for name in names}
    with tarfile.open(path) as archive:
        return {
            name: file.read(LARGEST_FILE)
            for member in archive
            if (name := Path(member.name).name) in names and (file := archive.extractfile(member))
        }
