"""The record, in a model's metadata, of the images that it has learnt from and those that it was validated on.

An image is recognised by its content or, where that is unknown, by its name. Both are 64-bit checksums.
"""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from fastbin.data.sources.base import NO_CONTENT, ImageSource, Marks, short_hash
from fastbin.data.splits import COPY_OF_HELD, HELD_BEFORE, NEW, TRAINED_BEFORE, Split
from fastbin.data.survey import survey
from fastbin.errors import FastbinError
from fastbin.models.files.model_file import IMAGE_RECORD

MOST_IMAGES = 4_000_000  # their record must fit the 100 MB header of a safetensors file
MOST_EXPORTED = 2000  # 21 kB; a longer list may outweigh a packed model
CONTENT, FORMER, NAME = map(Marks._fields.index, ("content", "former", "name"))
NO_MARKS = np.empty((0, len(Marks._fields)), np.uint64)
_NAME_BEFORE_FORMER = [CONTENT, NAME, FORMER]  # a record inherits former marks of training images only

Earlier = Mapping[str, Mapping[str, Any]]
"""The metadata of trained models, by their names."""


class Resumed(dict[str, Mapping[str, Any]]):
    """An `Earlier` that holds the run's own checkpoint, whose training images must stay as they were."""

    @property
    def folder(self) -> Path:
        return Path(next(iter(self)))

    @property
    def metadata(self) -> Mapping[str, Any]:
        return next(iter(self.values()))


def marks_of(split: Split) -> np.ndarray:
    """The `Marks` of each image: uint64 (N, 3)."""
    return survey(split.source, split.rows, _marks, "checksums")


def _marks(source: ImageSource, row: int) -> Marks:
    return source.marks(row)


def _none() -> np.ndarray:
    return np.empty(0, np.uint64)


@dataclass(frozen=True)
class Record:
    """Sorted checksums. Format 0.1 kept the names among the contents, which reads the same."""

    trained_on: np.ndarray = field(default_factory=_none)
    """Empty where the list was too long to keep. Only the validation images are then known to be unseen."""
    trained_names: np.ndarray = field(default_factory=_none)
    held_out: np.ndarray = field(default_factory=_none)
    held_names: np.ndarray = field(default_factory=_none)
    held_digest: np.ndarray = field(default_factory=_none)
    """One checksum for each whole validation split that is known, for where the lists were too long."""
    in_both: np.ndarray = field(default_factory=_none)
    """The images of those splits that have a copy among those trained on."""

    @classmethod
    def of(
        cls, trained: np.ndarray, held: np.ndarray, parents: Sequence["Record"] = (), spared: np.ndarray = NO_MARKS
    ) -> Self:
        """From the marks of both parts, and of a validation split that was `spared` for later.

        A model has learnt from all that its `parents` did.
        """
        trained_on = _sorted(trained[:, CONTENT], *(parent.trained_on for parent in parents))
        splits = [part[:, CONTENT] for part in (held, spared)]
        known = _sorted(*splits, *(parent.in_both for parent in parents))
        return cls(
            trained_on=trained_on,
            trained_names=_sorted(trained[:, NAME], *(parent.trained_names for parent in parents)),
            held_out=_sorted(held[:, CONTENT]),
            held_names=_sorted(held[:, NAME]),
            held_digest=_sorted(*map(_digest, splits), *(parent._still_unseen(trained_on) for parent in parents)),
            in_both=known[among(known, trained_on)],
        )

    @classmethod
    def from_json(cls, saved: Mapping[str, str]) -> Self:
        try:
            return cls(**{key: np.frombuffer(base64.b64decode(text), "<u8") for key, text in saved.items()})
        except (AttributeError, TypeError, ValueError):
            raise FastbinError("The model's record of its training images is damaged.") from None

    def to_json(self) -> dict[str, str]:
        return {key: base64.b64encode(sums.astype("<u8").tobytes()).decode() for key, sums in vars(self).items()}

    @property
    def is_complete(self) -> bool:
        return self.trained_on.size > 0

    def as_metadata(self) -> dict[str, Any]:
        """The entry of a model file. It loses the training images if they do not fit."""
        fits = sum(sums.size for sums in vars(self).values()) <= 2 * MOST_IMAGES
        return {IMAGE_RECORD: (self if fits else self.without_training_images()).to_json()}

    def without_training_images(self) -> Self:
        return replace(self, trained_on=_none(), trained_names=_none())

    def may_have_trained_on(self, marks: np.ndarray) -> np.ndarray:
        """For each image: whether it is one that the model learnt from, or the record cannot rule that out."""
        if not self.is_complete:
            is_listed = among(marks[:, CONTENT], self.held_out) | among(_digest(marks[:, CONTENT]), self.held_digest)
            return ~is_listed | among(marks, self.in_both).any(1)
        trained, held = self._look_up(marks)
        return _at_first(trained | held, trained)

    def pasts(self, marks: np.ndarray) -> np.ndarray:
        """The side of the split that each image was on. Where copies were on both, their names tell them apart."""
        trained, held = self._look_up(marks)
        if self.is_complete:
            was_held = _at_first((trained != held)[:, _NAME_BEFORE_FORMER], held[:, _NAME_BEFORE_FORMER])
        else:
            was_held = ~self.may_have_trained_on(marks)
        has_held_name = np.delete(held, CONTENT, axis=1).any(1)
        return np.select(
            [was_held & has_held_name, was_held, trained.any(1) | (not self.is_complete)],
            [HELD_BEFORE, COPY_OF_HELD, TRAINED_BEFORE],
            NEW,
        )

    def _look_up(self, marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        trained = among(marks, np.concatenate([self.trained_on, self.trained_names]))
        return trained, among(marks, np.concatenate([self.held_out, self.held_names]))

    def _still_unseen(self, trained_on: np.ndarray) -> np.ndarray:
        """The digests that also hold for a later model, which has learnt from these images."""
        added = trained_on[~among(trained_on, self.trained_on)]
        if not added.size:
            return self.held_digest
        return _none() if among(added, self.held_out).any() else _digest(self.held_out)


def for_export(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A model's metadata with a record that is short enough for a packed or ONNX file."""
    if IMAGE_RECORD not in metadata:
        return dict(metadata)
    record = replace(Record.from_json(metadata[IMAGE_RECORD]), trained_names=_none())
    if record.trained_on.size > MOST_EXPORTED:
        record = record.without_training_images()
    # A held-out part is found by its list; a validation folder is known by its digest.
    if record.held_out.size > MOST_EXPORTED and record.held_digest.size and "held_out" not in metadata:
        record = replace(record, held_out=_none(), held_names=_none())
    return {**metadata, IMAGE_RECORD: record.to_json()}


def among(sums: np.ndarray, known: np.ndarray) -> np.ndarray:
    """`np.isin`, which is slower on large arrays, and takes two unreadable files for the same image."""
    if not known.size:
        return np.zeros(sums.shape, bool)
    known = np.sort(known)
    return (known.take(np.searchsorted(known, sums), mode="clip") == sums) & (sums != NO_CONTENT)


def _sorted(*parts: np.ndarray) -> np.ndarray:
    sums = np.sort(np.concatenate(parts))
    return sums[np.diff(sums, prepend=np.uint64(NO_CONTENT)) != 0]


def _digest(contents: np.ndarray) -> np.ndarray:
    return np.array([short_hash(_sorted(contents).astype("<u8").tobytes())], np.uint64)


def _at_first(decides: np.ndarray, verdicts: np.ndarray) -> np.ndarray:
    """In each row, the verdict of the first mark that decides; False if none does."""
    return (decides & verdicts)[np.arange(len(decides)), decides.argmax(1)]
