"""From the names of folders to splits and labels, the same for every kind of storage."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from timm.utils import natural_key

from fastbin.data.notices import announce
from fastbin.data.sources.base import ImageSource
from fastbin.data.splits import UNLABELLED, Dataset, Split
from fastbin.errors import FastbinError, unknown_choice

TRAIN_NAMES = ("train", "training")
VALIDATION_NAMES = ("val", "validation", "valid", "test", "testing")
NO_CLASS = ""


@dataclass(frozen=True)
class Listing:
    """The images of one split, each with the index in `classes` of its class's name."""

    where: str
    source: ImageSource
    classes: list[str]
    labels: np.ndarray

    @classmethod
    def of(cls, where: str, source: ImageSource, class_names: Iterable[str]) -> "Listing":
        seen: dict[str, int] = {}
        labels = np.fromiter((seen.setdefault(name, len(seen)) for name in class_names), np.int64)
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
                    f"{self.where} has a class that the training split lacks. "
                    f"{unknown_choice('class', name, classes)}"
                )
        return Split.of(self.source, np.array([label_of[name] for name in self.classes])[self.labels])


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
    for listing in (train, val):
        if listing is not None and not len(listing.source):
            raise FastbinError(f"{listing.where} holds no images.")
    if loose := train.loose_image():
        if not allow_unlabelled:
            raise FastbinError(
                f"{loose} has no class. Put each image in a folder named after its class, "
                "such as train/cat/1.jpg."
            )
        announce(f"Using {train.where} without labels: {loose} has no class.")
        return Dataset(name, (), Split.of(train.source, np.full(len(train.source), UNLABELLED)), None)
    if val is not None and (loose := val.loose_image()):
        raise FastbinError(
            f"{loose} is in no class folder. Move each image of {val.where} into a folder named after its "
            "class, as in the training split. ImageNet's val folder comes flat like this: "
            "LOC_val_solution.csv (Kaggle) or the devkit gives each file's class. "
            "If these images have no labels, rename their folder, and a part of the training set is held out."
        )
    classes = tuple(sorted(set(train.classes), key=lambda name: (natural_key(name), name)))
    return Dataset(name, classes, train.split(classes), None if val is None else val.split(classes))
