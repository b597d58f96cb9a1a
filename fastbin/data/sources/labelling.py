"""From the names of folders to splits and labels, the same for every kind of storage."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from fastbin.data.notices import announce
from fastbin.data.sources.base import ImageSource
from fastbin.data.splits import UNLABELLED, Dataset, Split
from fastbin.errors import FastbinError, unknown_choice

TRAIN_NAMES = ("train", "training")
VALIDATION_NAMES = ("val", "validation", "valid", "test", "testing")
SPLIT_NAMES = TRAIN_NAMES + VALIDATION_NAMES
NO_CLASS = ""
CLASS_FOLDERS = (
    "Each class needs its own folder, such as train/cat/1.jpg or cat/1.jpg; "
    "or else put a UTF-8 CSV of file names and labels beside the images."
)
TARGET_FOLDERS = frozenset({"masks", "labels", "annotations", "depth", "depths"})


@dataclass(frozen=True)
class Listing:
    """The images of one split, each with the index in `classes` of its class's name."""

    where: str
    source: ImageSource
    classes: list[str]
    labels: np.ndarray
    ordered: bool = False
    """Whether the data set numbers its classes itself, in the order of `classes`."""
    rows: np.ndarray | None = None
    """The rows of `source` that `labels` belong to, if not all."""
    tables: tuple[Path, ...] = ()
    """Those that were searched for its labels in vain."""

    @classmethod
    def of(cls, where: str, source: ImageSource, class_names: Iterable[str], numbered: bool = False) -> "Listing":
        """With `numbered`, class "7" gets label 7 even if there is no "6", so that a pretrained head fits."""
        seen: dict[str, int] = {}
        labels = np.fromiter((seen.setdefault(name, len(seen)) for name in class_names), np.int64)
        if numbered and seen and all(re.fullmatch("0|[1-9][0-9]{0,4}", name) for name in seen):
            numbers = np.array([int(name) for name in seen])
            return cls(where, source, [str(number) for number in range(numbers.max() + 1)], numbers[labels])
        # macOS decomposes accented letters; the same class may come from there and from elsewhere.
        return cls(where, source, [unicodedata.normalize("NFC", name) for name in seen], labels)

    def loose_image(self) -> str | None:
        """An image that has no class, if there is one."""
        if NO_CLASS not in self.classes:
            return None
        return self.source.name(int(np.argmax(self.labels == self.classes.index(NO_CLASS))))

    def split(self, classes: tuple[str, ...]) -> Split:
        label_of = {name: label for label, name in enumerate(classes)}
        for name in self.classes:
            if name not in label_of:
                raise FastbinError(
                    f"{self.where} has a class that the training split lacks. {unknown_choice('class', name, classes)}"
                )
        labels = torch.from_numpy(np.array([label_of[name] for name in self.classes], np.int64)[self.labels])
        return Split(self.source, np.arange(len(self.source)) if self.rows is None else self.rows, labels)

    def how_to_label(self) -> str:
        """For errors about images without a class."""
        return CLASS_FOLDERS + (f" {self.tables[0]} labels none of them." if self.tables else "")


def choose_splits(where: str, names: Iterable[str]) -> tuple[str | None, str | None]:
    """Which of these names is the training split and which the validation split, in any letter case."""
    names = sorted(names)

    def first_of(wanted: tuple[str, ...]) -> str | None:
        for candidate in wanted:
            found = [name for name in names if name.lower() == candidate]
            if len(found) > 1:
                raise FastbinError(f"{where} has both {found[0]!r} and {found[1]!r}. Keep one of them.")
            if found:
                return found[0]
        return None

    return first_of(TRAIN_NAMES), first_of(VALIDATION_NAMES)


def labelled_dataset(name: str, train: Listing, val: Listing | None, allow_unlabelled: bool) -> Dataset:
    """Number the training split's classes in natural order, and label both splits by that list."""
    if not len(train.source):
        raise FastbinError(f"{train.where} holds no images.")
    if "images" in train.classes and (targets := TARGET_FOLDERS.intersection(train.classes)):
        raise FastbinError(
            f"{train.where} has the folders 'images' and {min(targets)!r}: that is data for segmentation "
            "or depth, not one folder for each class."
        )
    if val is None:
        _refuse_splits_as_classes(train)
    loose = train.loose_image()
    if loose or (allow_unlabelled and len(set(train.classes)) < 2):
        fault = f"{loose} has no class" if loose else f"{train.where} has one class, {train.classes[0]!r}"
        if not allow_unlabelled:
            raise FastbinError(f"{fault}. {train.how_to_label()}")
        announce(f"Using the images without labels: {fault}.")
        return Dataset(name, (), Split.of(train.source, np.full(len(train.source), UNLABELLED)), None)
    if val is not None and not len(val.source):
        raise FastbinError(f"{val.where} holds no images.")
    if val is not None and (loose := val.loose_image()):
        if allow_unlabelled:
            announce(f"Not using {val.where} for validation: {loose} has no class.")
            return labelled_dataset(name, train, None, allow_unlabelled)
        raise FastbinError(
            f"{loose} is in no class folder. {val.how_to_label()} For ImageNet that is Kaggle's LOC_val_solution.csv. "
            "If these images have no labels, rename their folder, and a part of the training set is held out."
        )
    in_order = sorted(set(train.classes), key=natural_order)
    classes = tuple(train.classes if train.ordered else in_order)
    return Dataset(name, classes, train.split(classes), None if val is None else val.split(classes))


def _refuse_splits_as_classes(listing: Listing) -> None:
    """`training_set` beside `test_set`, or `seg_train`, `seg_test` and `seg_pred`."""

    def named_after(splits: tuple[str, ...]) -> str | None:
        word = re.compile(f"(?<![a-z])({'|'.join(splits)})(set|data|images)?(?![a-z])")
        return next((name for name in listing.classes if word.search(name.lower())), None)

    if len(set(listing.classes) - {NO_CLASS}) > 3:
        return
    train, val = named_after(TRAIN_NAMES), named_after((*VALIDATION_NAMES, "eval"))
    if train and val and train != val:
        raise FastbinError(
            f"{train!r} and {val!r} in {listing.where} look like splits, not classes. "
            "Name them train and val, or make links of those names."
        )


def natural_order(name: str) -> tuple[list[int | str], str]:
    """timm's order of classes: "2" before "10", letter case aside."""
    parts = re.split("([0-9]+)", name.lower())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name
