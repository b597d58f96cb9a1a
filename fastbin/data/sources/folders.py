"""Class folders."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fastbin.data.images import IMAGE_SUFFIXES, UnreadableImageError, opened
from fastbin.data.notices import announce
from fastbin.data.sources.base import FileImages
from fastbin.data.sources.labelling import NO_CLASS, SPLIT_NAMES, Listing, choose_splits, labelled_dataset
from fastbin.data.sources.table_labels import find_tables, lacks_classes, split_of, with_table_labels
from fastbin.data.splits import Dataset
from fastbin.errors import FastbinError

CLUTTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__", "lost+found"})
# Never images, or else a camera's raw files and previews that lie beside its JPEGs.
SIDECAR_SUFFIXES = (".txt", ".xml", ".json", ".csv", ".npy", ".cr2", ".nef", ".arw", ".dng", ".pef", ".thm")
RUN_FILES = frozenset({"config.json", "metrics.jsonl"})
BESIDE_SPLITS = re.compile(
    r"^(unlabel+ed|unsup(ervised)?|extra|pred(ict(ion)?)?|sample|example|eval(uation)?|dev|hold.?out"
    r"|mask|label|annotation|depth|run|output|result|doc|figure)s?(?![a-z])"
)
"""Folders of images that may lie beside a train folder without being classes."""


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
    found = entries(folder)
    if RUN_FILES.issubset(entry.name for entry in found):
        return  # after `--data .`, runs/ would be a class and its plots the images
    for entry in found:
        if not entry.is_dir():
            yield prefix + entry.name
        elif not (entry.is_symlink() and _leads_up(entry.path, parents)):
            yield from walk(entry.path, f"{prefix}{entry.name}/", parents)


def _leads_up(link: str, parents: frozenset[str]) -> bool:
    target = os.path.realpath(link)
    return any(Path(parent).is_relative_to(target) for parent in parents)


def _refuse_broken_link(path: Path) -> None:
    """It may stand for a whole class or split, on a disk that is not mounted."""
    if not os.path.exists(path):
        raise FastbinError(f"{path} is a broken link. Restore or remove it.")


def _refuse_misnamed_image(folder: Path, name: str) -> None:
    """Downloads often lack a suffix. Left out, they could take a class or a part of validation with them."""
    if name.lower().endswith(SIDECAR_SUFFIXES) or not (folder / name).is_file():
        return
    with suppress(UnreadableImageError), opened(folder / name) as image:
        raise FastbinError(
            f"{folder / name} is a {image.format} image, but is not named as one. "
            "Give such files a suffix like .jpg, or move them away."
        )


def list_images(folder: Path) -> Listing:
    """An image's class is the first folder on its path."""

    def images() -> Iterator[str]:
        others, example, image = 0, "", None
        for name in walk(folder):
            if name.lower().endswith(IMAGE_SUFFIXES):
                yield (image := name)
                continue
            if not (image and name.startswith(image)):  # 1.jpg.bak is a backup of 1.jpg
                _refuse_misnamed_image(folder, name)
            if "/" in name:
                others, example = others + 1, name
            else:
                _refuse_broken_link(folder / name)
        if others:
            announce(f"Left out {others} files in {folder} that are not named as images, such as {example!r}.")

    source = FileImages(folder, images())
    classes = (name.partition("/")[0] if "/" in name else NO_CLASS for name in source.names)
    return Listing.of(str(folder), source, classes)


def refuse_train_among_classes(root: Path) -> None:
    """In bus/, car/, train/steam/ the last may be a class with subfolders, or the training split."""
    folders = [entry.name for entry in entries(root) if entry.is_dir()]
    train, val = choose_splits(str(root), folders)
    if train is None or (val is not None and any(entry.is_dir() for entry in entries(root / val))):
        return
    for name in folders:
        if split_of(name) or BESIDE_SPLITS.search(name.lower()):
            continue
        if any(file.lower().endswith((*IMAGE_SUFFIXES, ".tar")) for file in walk(root / name)):
            raise FastbinError(
                f"{root} holds images in both {train!r} and {name!r}, so {train!r} could be a class or the training "
                f"split. If it is a class, rename it (trains, say). If it is the split, move {name!r} away, "
                f"or pass {root / train}."
            )


def tar_files(root: Path) -> list[str]:
    """The tar files that hold the data: in `root` or its split folders, unless it has been unpacked there."""
    train, val = choose_splits(str(root), (entry.name for entry in entries(root) if entry.is_dir()))
    folders = [name for name in (train, val) if name] if train else [""]
    archives = [
        f"{folder}/{entry.name}".lstrip("/")
        for folder in folders
        for entry in entries(root / folder)
        if entry.name.lower().endswith(".tar") and not entry.is_dir()
    ]
    if not archives or any(name.lower().endswith(IMAGE_SUFFIXES) for name in walk(root / folders[0])):
        return []
    refuse_train_among_classes(root)
    if val and train and not any(name.startswith(f"{val}/") for name in archives):
        raise FastbinError(f"{root / train} holds tar files and {root / val} none. Store both the same way.")
    return archives


def open_folder(root: Path, allow_unlabelled: bool) -> Dataset:
    """`root` holds split folders with class folders in them, or the class folders themselves."""
    name = os.path.basename(os.path.abspath(root))
    found = entries(root)
    for entry in found:
        if entry.name.lower() in SPLIT_NAMES:
            _refuse_broken_link(root / entry.name)
    folders = [entry.name for entry in found if entry.is_dir()]
    train, val = choose_splits(str(root), folders)

    def has_folders(split: str) -> bool:
        return any(entry.is_dir() for entry in entries(root / split))

    if train is None and val is not None and has_folders(val):
        raise FastbinError(f"{root} has a {val} folder but no train folder; it holds {', '.join(folders[:8])}.")
    # In bus/, car/, train/ the last is a class like the others. In train/, test/, train.csv it is not.
    is_class = train is not None and val is None and len(folders) > 1 and not has_folders(train)
    if train is not None and not (is_class and _are_classes(root, folders, train)):
        if has_folders(train):
            refuse_train_among_classes(root)
        listings, names = (list_images(root / train), list_images(root / val) if val else None), (train, val or "")
        places = [*(root / split for split in names if split), root]
    else:
        for folder in folders:
            inside = (entry.name for entry in entries(root / folder) if entry.is_dir())
            if all(choose_splits(str(root / folder), inside)):
                raise FastbinError(
                    f"{root / folder} has splits of its own, so it is no class of {root}. Pass that folder, "
                    "or put the split folders above the class folders."
                )
        listings, names = (list_images(root), None), ("", "")
        places = [root, *(root / folder for folder in folders)]
        if not folders:  # photos/images or imagenet/val by itself
            names, places = (name, ""), [root, Path(os.path.abspath(root)).parent]
    is_flat = any(listing and lacks_classes(listing) for listing in listings)
    tables = find_tables(*places) if is_flat else []
    return labelled_dataset(name, *with_table_labels(*listings, names, tables, allow_unlabelled), allow_unlabelled)


def _are_classes(root: Path, folders: list[str], train: str) -> bool:
    """Whether a train folder without subfolders is one class among `folders`."""
    others = [name for name in folders if not split_of(name) and not BESIDE_SPLITS.search(name.lower())]
    has_table = any(split_of(table.name) or "label" in table.name.lower() for table in find_tables(root / train, root))
    return bool(others) and (len(others) > 1 or not has_table)


def image_files(source: Path) -> list[Path]:
    """The images in a folder, at any depth. A file stands for itself."""
    if not source.is_dir():
        return [source]
    if found := [source / name for name in walk(source) if name.lower().endswith(IMAGE_SUFFIXES)]:
        return found
    raise FastbinError(f"{source} holds no images.")
