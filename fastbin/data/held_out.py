"""Keeps training and validation apart, by one rule.

Validation loses the images that an earlier model trained on. Training then loses all copies of those that remain.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastbin.data.notices import announce
from fastbin.data.record import CONTENT, MOST_IMAGES, NO_MARKS, Earlier, Record, Resumed, among, marks_of
from fastbin.data.sources.base import NO_CONTENT
from fastbin.data.splits import COPY_OF_HELD, HELD_BEFORE, NEW, TRAINED_BEFORE, Dataset, Split
from fastbin.errors import FastbinError
from fastbin.models.files.model_file import IMAGE_RECORD


class NothingUnseenError(FastbinError):
    """The data has no image that the model can be validated on."""


@dataclass(frozen=True)
class Separation:
    """How a data set is divided. The fields are those of `open_dataset`."""

    earlier: Earlier
    limit: int | None = None
    seed: int = 0
    scoring: bool = False

    def with_own_validation(self, dataset: Dataset) -> Dataset:
        """For data that brings a validation split, or needs none."""
        records, val = self._records(dataset), dataset.val
        held = _contents(val) if records or not self.scoring else NO_MARKS
        if val is not None and len(held):
            val = val.take(self._unseen(dataset, records, held))
        train = dataset.train.limit(self.limit, self.seed)
        if self.scoring:
            return replace(dataset, train=train, val=val)
        train, trained = _without_copies(dataset, train, marks_of(train), held[~_seen(records, held)])
        return replace(dataset, train=train, val=val, split_metadata=Record.of(trained, held, records).as_metadata())

    def with_held_out(self, dataset: Dataset, share: float) -> Dataset:
        """Validate on `share` of the training split, first on what earlier models held out.

        When scoring, on all that they held out and on nothing else.
        """
        whole = dataset.train
        if len(whole) > MOST_IMAGES:
            raise FastbinError(
                f"A run records which images it held out, up to {MOST_IMAGES:,}, and this is {len(whole):,}. "
                "Give the data a val folder."
            )
        marks, records = marks_of(whole), self._records(dataset)
        pasts = np.full(len(whole), NEW)
        if records:
            each = np.stack([record.pasts(marks) for record in records])
            pasts = np.where((each == TRAINED_BEFORE).any(0), TRAINED_BEFORE, each.max(0))
        if self.scoring and records:
            is_held = pasts == HELD_BEFORE
            is_held |= (pasts == COPY_OF_HELD) & ~among(marks[:, CONTENT], marks[is_held, CONTENT])
            if not is_held.any() and (pasts == NEW).any():
                raise NothingUnseenError(
                    f"{dataset.name} has no image that the run held out. To score all, add --split all."
                )
        else:
            is_held = np.isin(whole.rows, whole.hold_out(share, self.seed, pasts)[1].rows)
        part, held = whole.take(np.flatnonzero(is_held)), marks[is_held]
        unseen = self._unseen(dataset, records, held)
        val = part.take(unseen)
        train = whole.take(np.flatnonzero(~is_held)).limit(self.limit, self.seed)
        if self.scoring:
            return replace(dataset, train=train, val=val)
        spared = _contents(dataset.val)
        kept_unseen = np.concatenate([held[unseen], spared[~_seen(records, spared)]])
        train, trained = _without_copies(dataset, train, marks[np.isin(whole.rows, train.rows)], kept_unseen)
        facts = {"held_out": {"share": share, "digest": part.digest()}}
        record = Record.of(trained, held, records, spared)
        return replace(dataset, train=train, val=val, split_metadata=facts | record.as_metadata())

    def _records(self, dataset: Dataset) -> list[Record]:
        records = []
        for metadata in self.earlier.values():
            record = Record.from_json(metadata[IMAGE_RECORD]) if IMAGE_RECORD in metadata else None
            if record is not None and (record.is_complete or self.scoring):
                records.append(record)
            elif isinstance(self.earlier, Resumed) or _shares_a_class(metadata, dataset):
                records.append(self._assumed_record(metadata, dataset.train))
        return records

    def _assumed_record(self, metadata: Mapping[str, Any], whole: Split) -> Record:
        """A model without a record may have trained on all of the training split that it did not hold out."""
        marks, is_held = marks_of(whole), np.zeros(len(whole), bool)
        if before := metadata.get("held_out"):
            part = whole.hold_out(before["share"], self.seed)[1]
            is_held = np.isin(whole.rows, part.rows) & (part.digest() == before["digest"])
        return Record.of(marks[~is_held], marks[is_held])

    def _unseen(self, dataset: Dataset, records: list[Record], marks: np.ndarray) -> np.ndarray:
        """The indices of the images that no model may have trained on."""
        seen, models = _seen(records, marks), " or ".join(self.earlier)
        if seen.all():
            raise NothingUnseenError(self._why_nothing_is_unseen(models, dataset.name, records))
        if seen.any():
            verb = "trained" if all(record.is_complete for record in records) else "may have trained"
            announce(f"Left out {seen.sum():,} validation images that {models} {verb} on.")
        return np.flatnonzero(~seen)

    def _why_nothing_is_unseen(self, models: str, data: str, records: list[Record]) -> str:
        if isinstance(self.earlier, Resumed):
            return (
                f"Cannot resume {models}: it trained on every validation image of {data}. Put new images in their "
                "place, leave the training images as they are, and resume again."
            )
        way_out = " To score a folder of test images, pass it as --data with --split all." * self.scoring
        if not all(record.is_complete for record in records):
            return (
                f"{models} knows only the images that it was validated on, and {data} has others. "
                f"Score the run that it came from, which lists its training images.{way_out}"
            )
        if not all(IMAGE_RECORD in metadata for metadata in self.earlier.values()):
            return (
                f"{models} does not list its training images, and may have trained on all that {data} could be "
                f"validated on. Give the data a val folder of new images, or --resume the run, which adds the list."
                f"{way_out}"
            )
        return (
            f"{models} trained on every image that {data} could be validated on, judging by their contents and "
            f"names. Add new images, put those that are new in a val folder, or rename them if they only share "
            f"their names with its own.{way_out}"
        )


def _contents(val: Split | None) -> np.ndarray:
    """A validation split's marks without its names: train/cat/1.jpg and val/cat/1.jpg are two files."""
    return NO_MARKS if val is None else marks_of(val) * (np.arange(NO_MARKS.shape[1]) == CONTENT)


def _seen(records: list[Record], marks: np.ndarray) -> np.ndarray:
    """For each image, whether any of the models may have trained on it."""
    seen = np.zeros(len(marks), bool)
    for record in records:
        seen |= record.may_have_trained_on(marks)
    return seen


def _shares_a_class(metadata: Mapping[str, Any], dataset: Dataset) -> bool:
    known = metadata.get("head", metadata).get("classes") or ()
    is_depth = "head" in metadata and not known and not dataset.classes
    return is_depth or not set(known).isdisjoint(dataset.classes)


def _without_copies(dataset: Dataset, train: Split, marks: np.ndarray, held: np.ndarray) -> tuple[Split, np.ndarray]:
    """The training images that are no copies of those in `held`, and their marks."""
    is_copy = among(marks[:, CONTENT], held[:, CONTENT])
    if not is_copy.any():
        return train, marks
    if (is_copy | (marks[:, CONTENT] == NO_CONTENT)).all():
        raise FastbinError(
            f"Every training image of {dataset.name} is also a validation image, so none is left to train on. "
            "Validation needs images of its own."
        )
    example = train.name(int(is_copy.argmax()))
    announce(f"Not training on {is_copy.sum():,} copies of validation images, such as {example}.")
    return train.take(np.flatnonzero(~is_copy)), marks[~is_copy]
