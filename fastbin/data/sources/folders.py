"""Class folders."""

import os
from collections.abc import Iterator
from pathlib import Path

from fastbin.data.images import IMAGE_SUFFIXES
from fastbin.data.notices import announce
from fastbin.data.sources.base import FileImages
from fastbin.data.sources.labelling import NO_CLASS, Listing, choose_splits, labelled_dataset
from fastbin.data.splits import Dataset
from fastbin.errors import FastbinError

CLUTTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__", "lost+found"})


def is_clutter(name: str) -> bool:
    """Whether a file or folder is one that systems and tools leave behind."""
    return name.startswith(".") or name.lower() in CLUTTER


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """What a folder holds, without clutter, in the same order on every machine."""
    try:
        with os.scandir(folder) as found:
            return sorted((entry for entry in found if not is_clutter(entry.name)), key=lambda e: e.name)
    except OSError as error:
        raise FastbinError(f"Cannot list {folder}: {error.strerror}.") from None


def walk(folder: str | Path, prefix: str = "", parents: frozenset[str] = frozenset()) -> Iterator[str]:
    """Every file at any depth, relative to `folder`. Links are followed, unless they lead back up."""
    parents |= {os.path.realpath(folder)}
    for entry in entries(folder):
        if not entry.is_dir():
            yield prefix + entry.name
        elif not any(Path(parent).is_relative_to(os.path.realpath(entry.path)) for parent in parents):
            yield from walk(entry.path, f"{prefix}{entry.name}/", parents)


def list_images(folder: Path) -> Listing:
    """An image's class is the first folder on its path."""

    def images() -> Iterator[str]:
        others, example = 0, ""
        for name in walk(folder):
            if name.lower().endswith(IMAGE_SUFFIXES):
                yield name
            elif "/" in name:
                others, example = others + 1, name
            elif not (folder / name).exists():
                raise FastbinError(f"{folder / name} is a broken link. Restore or remove it.")
        if others:
            announce(
                f"Left out {others} files in {folder} that are not named as images, such as {example!r}."
            )

    source = FileImages(folder, images())
    classes = (name.partition("/")[0] if "/" in name else NO_CLASS for name in source.names)
    return Listing.of(str(folder), source, classes)


def open_folder(root: Path, allow_unlabelled: bool) -> Dataset:
    """`root` holds split folders with class folders in them, or the class folders themselves."""
    train, val = choose_splits(str(root), (entry.name for entry in entries(root) if entry.is_dir()))
    if train is None:
        return labelled_dataset(root.name, list_images(root), None, allow_unlabelled)
    return labelled_dataset(
        root.name, list_images(root / train), list_images(root / val) if val else None, allow_unlabelled
    )
