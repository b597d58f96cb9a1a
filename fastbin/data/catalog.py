"""What `--data` means."""

import os
from dataclasses import replace
from pathlib import Path

from fastbin.data.notices import announce
from fastbin.data.sources.digits import open_digits
from fastbin.data.sources.folders import open_folder
from fastbin.data.splits import Dataset
from fastbin.errors import FastbinError

DEFAULT_HELD_OUT = 0.1


def open_dataset(
    source: str | os.PathLike[str] | None = None,
    *,
    limit: int | None = None,
    val_limit: int | None = None,
    held_out: float | None = None,
    split_seed: int = 0,
    need_labels: bool = True,
) -> Dataset:
    """List a data set's images without decoding them.

    Args:
        source: A folder, an archive or a name; None stands for the bundled digits.
        limit, val_limit: At most so many training and validation images, balanced over the classes.
        held_out: Validate on this share of the training split, leaving the real validation split unseen.
        split_seed: Chooses those parts. It is not the run's seed, so that a later run with another seed
            is not scored on images that the model was trained on.
        need_labels: False also accepts images without classes. Nothing is then held out unasked, and
            `val` may be None.
    """
    dataset = _open("digits" if source is None else os.fspath(source), not need_labels)
    train, val = dataset.train, dataset.val
    if held_out or (val is None and dataset.classes):
        train, val = train.hold_out(held_out or DEFAULT_HELD_OUT, split_seed)
        reason = "" if held_out else f"{dataset.name} has no validation split. "
        announce(f"{reason}Validating on {len(val)} images held out of training (split seed {split_seed}).")
    return replace(
        dataset,
        train=train.limit(limit, split_seed),
        val=None if val is None else val.limit(val_limit, split_seed),
    )


def _open(source: str, allow_unlabelled: bool) -> Dataset:
    path = Path(source).expanduser()
    if path.is_dir():
        return open_folder(path, allow_unlabelled)
    if source.lower() == "digits":
        return open_digits()
    raise FastbinError(f"There is no folder {source!r}.")
