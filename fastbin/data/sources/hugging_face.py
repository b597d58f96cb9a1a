"""Hugging Face data sets, through timm's reader."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from timm.data import create_reader

from fastbin.data.images import UnreadableImageError, opened
from fastbin.data.notices import announce
from fastbin.data.sources.base import NO_CONTENT, ImageSource, Marks, row_name, short_hash, stored_checksum
from fastbin.data.sources.folders import refuse_train_among_classes
from fastbin.data.sources.labelling import NO_CLASS, Listing, choose_splits, labelled_dataset
from fastbin.data.splits import UNLABELLED, Dataset
from fastbin.errors import FastbinError

LABEL_COLUMNS = ("label", "labels", "fine_label", "cls")


class HuggingFaceImages(ImageSource):
    def __init__(self, title: str, reader: Any) -> None:
        self.title, self.reader = title, reader
        self.location = next(iter(self.files()), None)

    def __len__(self) -> int:
        return len(self.reader)

    def name(self, row: int) -> str:
        return f"row {row} of {self.title}"

    def open(self, row: int) -> AbstractContextManager[Image.Image]:
        try:
            with self.reader[row][0] as file:
                return opened(file.read(), self.name(row))
        except (OSError, TypeError) as error:  # a path that is gone; a null in the image column
            raise UnreadableImageError(f"Cannot read {self.name(row)}: {error}") from None

    def marks(self, row: int) -> Marks:
        try:
            with self.reader[row][0] as file:
                stored = file.read()
        except (OSError, TypeError):  # `open` reports it
            return Marks(NO_CONTENT, NO_CONTENT, row_name(row, NO_CONTENT))
        whole = short_hash(stored)
        return Marks(stored_checksum(stored), whole, row_name(row, whole))

    def files(self) -> Iterable[str]:
        return [file["filename"] for file in self.reader.dataset.cache_files]


def open_hugging_face(name: str, allow_unlabelled: bool) -> Dataset:
    """`name` is a repository on the Hub, or a local folder that `datasets.load_dataset` reads."""
    try:
        import datasets
    except ImportError:
        raise FastbinError("Hugging Face data sets need `pip install 'fastbin[datasets]'`.") from None
    if Path(name).is_dir():  # the library would take a class named train for the whole set
        refuse_train_among_classes(Path(name))
    try:
        splits = datasets.load_dataset(name)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise FastbinError(f"Cannot load the Hugging Face data set {name}: {error}") from None
    train, val = choose_splits(name, splits)
    if train is None:
        raise FastbinError(f"{name} has no train split, only {', '.join(splits)}.")
    features = splits[train].features
    images = [column for column, feature in features.items() if isinstance(feature, datasets.Image)]
    labels = [column for column in LABEL_COLUMNS if column in features] or [
        column for column, feature in features.items() if isinstance(feature, datasets.ClassLabel)
    ]
    if not images:
        raise FastbinError(f"{name} has no image column, only {', '.join(features)}.")
    label = labels[0] if labels else None
    if label and not isinstance(features[label], datasets.ClassLabel | datasets.Value):
        raise FastbinError(f"The {label!r} column of {name} must hold one class for each image.")

    def listing(split: str) -> Listing:
        where = f"the {split} split of {name}"
        reader = create_reader(f"hfds/{name}", split=split, input_key=images[0], target_key=label or images[0])
        source = HuggingFaceImages(where, reader)
        values = splits[split].data.column(label).to_pylist() if label else [None] * len(source)
        missing = (None, UNLABELLED)
        if (names := getattr(features.get(label), "names", None)) and not any(v in missing for v in values):
            return Listing(where, source, names, np.array(values), ordered=True)
        found = (NO_CLASS if value in missing else str(value) for value in values)
        return Listing.of(where, source, found, numbered=split == train)

    validation = listing(val) if val else None
    if validation is not None and validation.classes == [NO_CLASS]:
        announce(f"Not using {validation.where}: its labels are withheld.")
        validation = None
    return labelled_dataset(name, listing(train), validation, allow_unlabelled)
