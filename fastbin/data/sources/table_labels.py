"""Splits and classes for images that lie in no class folders, from the tables beside them."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fastbin.data.class_names import one_spelling
from fastbin.data.notices import announce
from fastbin.data.sources.labelling import NO_CLASS, Listing
from fastbin.data.sources.tables import Entry, NameIndex, NoLabelColumnError, Table
from fastbin.errors import FastbinError

TRAIN, VAL, TEST, ANY = "train", "val", "test", ""
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?:set|data|images|labels)?(?![a-z])")
_IMAGE_FOLDER = re.compile(r"(?<![a-z])(images?|imgs?|photos|pictures|jpe?g|png)(?![a-z])")
_SPLIT_CELLS = {"true": VAL, "1": VAL, "false": TRAIN, "0": TRAIN, "dev": VAL, "eval": VAL}
_IMAGENET_TABLE, _IMAGENET_DEPTH = "LOC_val_solution.csv", 3  # on Kaggle it lies above ILSVRC/Data/CLS-LOC


def split_of(name: str) -> str:
    """The split that the name of a file or folder speaks of, as in trainLabels.csv and test_images."""
    found = _SPLIT_WORD.search(re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return found[1] if found else ANY


def lacks_classes(listing: Listing) -> bool:
    """Whether the folders that hold the images, if there are any, are something else than classes."""
    names = set(listing.classes)
    is_storage = all(name == NO_CLASS or split_of(name) or _IMAGE_FOLDER.search(name.lower()) for name in names)
    return len(names) < 2 or is_storage


def find_tables(*folders: Path) -> list[Path]:
    """The files in these folders that could hold labels. A sample submission holds made-up ones."""
    folders, found = tuple(Path(os.path.abspath(folder)) for folder in folders), []
    for folder in dict.fromkeys(folders):
        with suppress(OSError):
            found += sorted(file for file in folder.iterdir() if _is_table(file.name) and file.is_file())
    above = (parent / _IMAGENET_TABLE for parent in folders[-1].parents[:_IMAGENET_DEPTH])
    return list(dict.fromkeys([*found, *filter(Path.is_file, above)]))


def _is_table(name: str) -> bool:
    lower = name.lower()
    is_list = lower.endswith(".txt") and (split_of(name) or "label" in lower)
    return bool(is_list or lower.endswith((".csv", ".tsv"))) and not re.search(r"^[.~]|submission", lower)


@dataclass(frozen=True)
class _Image:
    """An image of one of the listings, and the split that its folder puts it in."""

    listing: Listing
    row: int
    split: str


def label_from_tables(listings: dict[str, Listing], tables: Sequence[Path]) -> dict[str, Listing]:
    """The labelled images of each split. Empty if no table labels any.

    Args:
        listings: Images without classes, by the name of the folder that was listed; "" for the data's own.
    """
    images, names = [], []
    for folder, listing in listings.items():
        for row in range(len(listing.source)):
            names.append(f"{folder}/{listing.source.key(row)}".lstrip("/"))
            images.append(_Image(listing, row, split_of(names[-1].partition("/")[0]) if "/" in names[-1] else ANY))
    entries = _merged_entries(tables, images, names)
    if not any(entry.label for _, entry in entries.values()):
        return {}
    used = sorted({str(path) for path, entry in entries.values() if entry.label})
    announce(f"Labels from {' and '.join(used)}.")
    members = defaultdict(list)
    for number, image in enumerate(images):
        stated = entries[number][1].split if number in entries else ANY
        members[image.split if image.split in (VAL, TEST) else stated or TRAIN].append(number)
    spelling = one_spelling(label for label, _ in Counter(entry.label for _, entry in entries.values()).most_common())
    splits = {}
    for split, numbers in members.items():
        labels = [spelling[entries[number][1].label] if number in entries else NO_CLASS for number in numbers]
        if all(labels):
            splits[split] = _listing([images[number] for number in numbers], labels)
        elif any(labels):
            lacking = numbers[labels.index(NO_CLASS)]
            place = f"line {entries[lacking][1].line} of {entries[lacking][0]}" if lacking in entries else used[0]
            raise FastbinError(
                f"{names[lacking]} has no label in {place} ({labels.count(NO_CLASS):,} such images in all). "
                "Label them, or move them to a folder named test."
            )
    return splits


def with_table_labels(
    train: Listing, val: Listing | None, folders: tuple[str, str], tables: Sequence[Path], allow_unlabelled: bool
) -> tuple[Listing, Listing | None]:
    """Both listings, with classes from the tables where their folders give none. `folders` are their names."""
    flat = {folders[0]: train} if lacks_classes(train) else {}
    # Validation may have just one of the classes.
    if val and lacks_classes(val) and (flat or not set(val.classes) <= set(train.classes) - {NO_CLASS}):
        flat[folders[1]] = val
    try:
        splits = label_from_tables(flat, tables) if flat and tables else {}
    except FastbinError as error:
        if not allow_unlabelled:
            raise
        announce(f"Not using the labels in tables. {error}")
        return train, val
    if not splits:
        return replace(train, tables=tuple(tables)), val and replace(val, tables=tuple(tables))
    labelled_val = splits.get(VAL) or splits.get(TEST)
    if folders[0] not in flat:
        return train, labelled_val or val
    if TRAIN not in splits and val is None and labelled_val:  # one split's folder by itself
        return labelled_val, None
    is_withheld = folders[1] in flat and split_of(folders[1]) == TEST
    return splits.get(TRAIN, train), labelled_val or (None if is_withheld else val)


def _merged_entries(tables: Sequence[Path], images: list[_Image], names: list[str]) -> dict[int, tuple[Path, Entry]]:
    """What the tables say of each image, and which one says it."""
    entries: dict[int, tuple[Path, Entry]] = {}
    unclear = None
    for path in tables:
        try:
            found = _entries(path, images, names)
        except NoLabelColumnError as error:
            unclear = error
            continue
        for image, entry in found.items():
            other, before = entries.setdefault(image, (path, entry))
            if before.label and entry.label and entry.label.casefold() != before.label.casefold():
                raise FastbinError(
                    f"{names[image]} is labelled {before.label!r} in {other} and {entry.label!r} in {path}. "
                    "Move one of the tables away."
                )
            # train.csv and val.csv may only list names, and leave the classes to another table.
            split = max(before.split, entry.split, key=(ANY, TRAIN, TEST, VAL).index)
            source, chosen = (other, before) if before.label else (path, entry)
            entries[image] = source, chosen._replace(split=split)
    if unclear and not any(entry.label for _, entry in entries.values()):
        raise unclear
    return entries


def _entries(path: Path, images: list[_Image], names: list[str]) -> dict[int, Entry]:
    """train/1.png and test/1.png are two images, and trainLabels.csv speaks only of the first."""
    listings = {image.split: image.listing for image in images}
    own = split_of(path.name) or next((split for split, at in listings.items() if _lies_in(path, at)), ANY)
    folder = TRAIN if own == VAL and VAL not in listings else own  # val.csv may name a part of train/
    named = ((at, name) for at, name in enumerate(names) if not own or images[at].split in (folder, ANY))
    entries = Table.read(path).entries(NameIndex(named))
    for image, entry in entries.items():
        split = split_of(entry.split) or _SPLIT_CELLS.get(entry.split, ANY)
        if entry.split and not split:
            raise FastbinError(f"Line {entry.line} of {path}: the split {entry.split!r} is not train, val or test.")
        entries[image] = entry._replace(split=split or own)
    return entries


def _lies_in(table: Path, listing: Listing) -> bool:
    return str(table.parent) == listing.source.location and bool(split_of(table.parent.name))


def _listing(images: list[_Image], labels: Iterable[str]) -> Listing:
    whole = images[0].listing
    if any(image.listing is not whole for image in images):
        raise FastbinError(f"The tables put images of {whole.where} and of another folder in one split. Move them.")
    return replace(Listing.of(whole.where, whole.source, labels), rows=np.array([image.row for image in images]))
