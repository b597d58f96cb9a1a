"""Data sets in tar files: archives of class folders, one tar a class, and WebDataset shards.

timm's readers for these are not used. Its WebDataset reader streams, so it cannot resume within an epoch,
and drops images that fail to decode; its tar reader takes `._*` files for images and knows no splits.
"""

import os
import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from fastbin.data.sources.labelling import (
    NO_CLASS,
    SPLIT_NAMES,
    TRAIN_NAMES,
    VALIDATION_NAMES,
    Listing,
    choose_splits,
    labelled_dataset,
)
from fastbin.data.sources.table_labels import find_tables, with_table_labels
from fastbin.data.sources.tars import TarImages, index_tar
from fastbin.data.splits import Dataset
from fastbin.errors import FastbinError

UNSPLIT = ""


def open_shards(root: Path, archives: list[str], allow_unlabelled: bool) -> Dataset:
    """`archives` are relative to the folder `root`; none means that `root` is itself the one tar file."""
    paths = {name: root / name for name in archives} or {root.name: root}
    named_splits = _splits_by_name(list(paths))
    tars = [index_tar(path) for path in paths.values()]
    members: dict[str, list[tuple[int, int]]] = defaultdict(list)
    folders: dict[str, list[tuple[str, ...]]] = defaultdict(list)
    for number, (name, tar) in enumerate(zip(paths, tars, strict=True)):
        placed: dict[str, tuple[str, tuple[str, ...]]] = {}
        for row, member in enumerate(tar.names):
            folder = member.rpartition("/")[0]
            if folder not in placed:
                placed[folder] = _place(folder, name, named_splits[name], lone=len(tars) == 1)
            split, below_split = placed[folder]
            members[split].append((number, row))
            folders[split].append(below_split)

    def listing(split: str) -> Listing:
        where = f"the {split} split of {root}" if split else str(root)
        source = TarImages(f"{os.path.abspath(root)}:{split}", tars, np.array(members[split], np.int32))
        sidecars = [tars[tar].labels[row] for tar, row in members[split]]
        if not any(sidecars):
            return Listing.of(where, source, _class_folders(folders[split]))
        return Listing.of(where, source, sidecars, numbered=split not in VALIDATION_NAMES)

    train, val = choose_splits(str(root), members)
    if UNSPLIT in members and len(members) > 1:
        raise FastbinError(
            f"{listing(UNSPLIT).source.name(0)} belongs to no split, while other images of {root} do. "
            "Name train or val in each tar file's name, or in a folder above the classes."
        )
    if train is None and val is not None:
        raise FastbinError(f"{root} has a {val} split but no train split.")
    listings, tables = (
        (listing(train or UNSPLIT), listing(val) if val else None),
        find_tables(root if archives else root.parent),
    )
    labelled = with_table_labels(*listings, (train or UNSPLIT, val or UNSPLIT), tables, allow_unlabelled)
    return labelled_dataset(root.name, *labelled, allow_unlabelled)


def _splits_by_name(archives: list[str]) -> dict[str, str]:
    """The split that each tar file's folder or name gives: `train/cat.tar`, `imagenet-val-0003.tar`."""
    splits = {}
    for name in archives:
        folder, _, file = name.lower().rpartition("/")
        words = [folder.partition("/")[0], *reversed(re.findall("[a-z]+", file))]
        splits[name] = next((word for word in words if word in SPLIT_NAMES), UNSPLIT)
    if len(archives) > 2 and [split for split in splits.values() if split != UNSPLIT] == ["train"]:
        return dict.fromkeys(archives, UNSPLIT)  # bus.tar, car.tar, train.tar
    return splits


def _place(folder: str, archive: str, split: str, lone: bool) -> tuple[str, tuple[str, ...]]:
    """The split of the images in this folder of an archive, and the folders below the split's."""
    parts = tuple(folder.split("/")) if folder else ()
    for depth, part in enumerate(parts[:-1]):
        if part.lower() in SPLIT_NAMES:
            return part.lower(), parts[depth + 1 :]
    if parts and parts[-1].lower() in VALIDATION_NAMES and split not in TRAIN_NAMES:
        return parts[-1].lower(), ()  # a split's folder with no class folders in it
    stem = Path(archive).stem
    is_numbered_shard = re.search(r"[-_.]\d+$|^\d{4,}$", stem)
    is_named_for_split = split != UNSPLIT and "/" not in archive
    if parts or lone or is_numbered_shard or is_named_for_split:
        return split, parts
    return split, (stem,)


def _class_folders(folders: list[tuple[str, ...]]) -> list[str]:
    """Each image's first folder that not all images share."""
    distinct = set(folders) - {()}
    depth = 0
    while len({parts[depth] for parts in distinct}) == 1 and all(len(parts) > depth + 1 for parts in distinct):
        depth += 1
    return [parts[depth] if parts else NO_CLASS for parts in folders]
