"""Keeps the images that an earlier run trained on out of validation, however the folder has changed since."""

import base64
import os
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fastbin.data.notices import announce
from fastbin.data.sources.base import short_hash
from fastbin.data.splits import HELD_BEFORE, NEW, TRAINED_BEFORE, Dataset, Split
from fastbin.errors import FastbinError
from fastbin.models.files.model_file import IMAGE_RECORD

MOST_IMAGES = 4_000_000  # their record must fit the 100 MB header of a safetensors file

Earlier = Mapping[str, Mapping[str, Any]]
"""The metadata of trained models, by their names."""


@dataclass(frozen=True)
class _Record:
    """Checksums of both contents and names, so that an image is known after a renaming or after an edit."""

    trained_on: np.ndarray
    held_out: np.ndarray
    in_both: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    """All that an export keeps of `trained_on`."""

    @classmethod
    def from_json(cls, saved: Mapping[str, str]) -> "_Record":
        return cls(**{key: np.frombuffer(base64.b64decode(text), "<u8") for key, text in saved.items()})

    def to_json(self) -> dict[str, str]:
        packed = {key: np.unique(sums).astype("<u8").tobytes() for key, sums in vars(self).items()}
        return {key: base64.b64encode(content).decode() for key, content in packed.items()}

    def pasts(self, sums: np.ndarray, trust_names: bool = True) -> np.ndarray:
        """What the run did with each of these images. The content decides, and else the name."""
        (trained, trained_name), (held, held_name) = np.isin(sums.T, self.trained_on), np.isin(sums.T, self.held_out)
        if self.trained_on.size:
            is_held = np.where(trained == held, held_name, held)
        else:
            is_held = held & (held_name | ~np.isin(sums[:, 0], self.in_both))
        return np.select([is_held, trained | (trained_name & trust_names)], [HELD_BEFORE, TRAINED_BEFORE], NEW)


def _checksums(split: Split) -> np.ndarray:
    """(N, 2): of each image's content and of its name."""
    sums = np.empty((len(split), 2), np.uint64)
    for index, row in enumerate(split.rows.tolist()):
        content, key = split.source.checksum(row), unicodedata.normalize("NFC", split.source.key(row))
        # A bare row number is no name: every other data set has it too.
        sums[index] = content, short_hash(os.fsencode(f"{key} {content}" if key.isdigit() else key))
    return sums


def with_held_out(dataset: Dataset, share: float, seed: int, earlier: Earlier, same_images: bool) -> Dataset:
    """Validate on `share` of the training split: first what `earlier` held out, never what they trained on.

    With `same_images`, on all that they held out and on nothing else.
    """
    whole = dataset.train
    _check_size(len(whole))
    sums = _checksums(whole)
    records = _records(earlier)
    for name, metadata in earlier.items():
        if IMAGE_RECORD not in metadata and (before := metadata.get("held_out")):
            rest, part = whole.hold_out(before["share"], seed)
            if part.digest() == before["digest"]:
                records.append(_Record(*(sums[np.isin(whole.rows, split.rows)] for split in (rest, part))))
            elif same_images or set(metadata.get("classes", ())) & set(dataset.classes):
                raise FastbinError(
                    f"{name} held out other images than {dataset.name} now gives, and does not list those that it "
                    "trained on. Put the files back as they were and --resume its run, which adds the list; or "
                    "make a val folder of new images. `fastbin eval --split all` scores every image."
                )
    pasts = np.full(len(whole), NEW)
    if records:
        each = np.stack([record.pasts(sums) for record in records])
        pasts = np.where((each == TRAINED_BEFORE).any(0), TRAINED_BEFORE, each.max(0))
    if same_images and records:
        train, val = whole.take(np.flatnonzero(pasts != HELD_BEFORE)), whole.take(np.flatnonzero(pasts == HELD_BEFORE))
        if not len(val):
            raise FastbinError(f"{dataset.name} has no image that the run held out. To score all, add --split all.")
    else:
        train, val = whole.hold_out(share, seed, pasts)
        if not len(val):
            raise _nothing_unseen(dataset, earlier)
        if records and not np.array_equal(val.rows, whole.hold_out(share, seed)[1].rows):
            announce(f"Holding out only images that {' and '.join(earlier)} never trained on.")
    is_held = np.isin(whole.rows, val.rows)
    facts = {
        "held_out": {"share": share, "digest": val.digest()},
        IMAGE_RECORD: _next(records, sums[~is_held], sums[is_held]),
    }
    return replace(dataset, train=train, val=val, split_metadata=facts)


def with_unseen_validation(dataset: Dataset, earlier: Earlier, scoring: bool) -> Dataset:
    """For data that brings its own validation split, or needs none. Images may have been moved into it."""
    records = _records(earlier)
    if not records:
        return dataset
    if dataset.val is None:
        return replace(dataset, split_metadata={IMAGE_RECORD: records[0].to_json()})
    sums = _checksums(dataset.val)
    # train/cat/1.jpg and val/cat/1.jpg are usually two images.
    seen = np.any([record.pasts(sums, trust_names=False) == TRAINED_BEFORE for record in records], axis=0)
    if seen.all():
        raise _nothing_unseen(dataset, earlier)
    if seen.any():
        announce(f"Left out {seen.sum()} validation images that {' or '.join(earlier)} trained on.")
    facts = {} if scoring else {IMAGE_RECORD: _next(records, _checksums(dataset.train), sums[~seen])}
    return replace(dataset, val=dataset.val.take(np.flatnonzero(~seen)), split_metadata=facts)


def _records(earlier: Earlier) -> list[_Record]:
    return [_Record.from_json(metadata[IMAGE_RECORD]) for metadata in earlier.values() if IMAGE_RECORD in metadata]


def _next(records: list[_Record], trained_on: np.ndarray, held_out: np.ndarray) -> dict[str, str]:
    """A model has learnt from all that its starting point and its teacher were trained on."""
    inherited = [record.trained_on.ravel() for record in records]
    trained_on = np.unique(np.concatenate([trained_on.ravel(), *inherited]))
    _check_size((trained_on.size + held_out.size) // 2)
    return _Record(trained_on, held_out, np.intersect1d(trained_on, held_out)).to_json()


def _check_size(images: int) -> None:
    if images > MOST_IMAGES:
        raise FastbinError(
            f"A run records which images it held out, up to {MOST_IMAGES:,}, and this is {images:,}. "
            "Give the data a val folder, and start from a model that held none out."
        )


def _nothing_unseen(dataset: Dataset, earlier: Earlier) -> FastbinError:
    return FastbinError(
        f"{' or '.join(earlier)} trained on every image that {dataset.name} could be validated on, "
        "judging by their contents and names. Add new images, or rename those that are new."
    )
