"""What `--data` means."""

import os
import re
from dataclasses import replace
from pathlib import Path

from fastbin.data.held_out import Separation
from fastbin.data.notices import announce
from fastbin.data.record import Earlier, Resumed
from fastbin.data.resized import with_resized_cache
from fastbin.data.sources.cifar import open_cifar_files
from fastbin.data.sources.digits import open_digits
from fastbin.data.sources.folders import entries, open_folder, tar_files
from fastbin.data.sources.hugging_face import open_hugging_face
from fastbin.data.sources.labelling import CLASS_FOLDERS, VALIDATION_NAMES
from fastbin.data.sources.named import NAMED_SETS, open_named
from fastbin.data.sources.shards import open_shards
from fastbin.data.splits import Dataset
from fastbin.errors import FastbinError, unknown_choice

DEFAULT_HELD_OUT = 0.1


def open_dataset(
    source: str | os.PathLike[str] | None = None,
    *,
    limit: int | None = None,
    val_limit: int | None = None,
    held_out: float | None = None,
    default_held_out: float = DEFAULT_HELD_OUT,
    split_seed: int = 0,
    need_labels: bool = True,
    cache_size: int | None = None,
    earlier: Earlier | None = None,
    scoring: bool = False,
) -> Dataset:
    """List a data set's images without decoding them. No image is in both splits, even as a copy.

    Args:
        source: A folder, an archive or a name; None stands for the bundled digits.
        limit, val_limit: At most so many training and validation images, balanced over the classes.
        held_out: Validate on this share of the training split, leaving the real validation split unseen.
        default_held_out: The share for data that has no validation split. 0 leaves it without one.
        split_seed: Chooses those parts. It is not the run's seed, so that a later run with another seed
            is not scored on images that the model was trained on.
        need_labels: False also accepts images without classes. They have no `val` split, and with
            `held_out=0` none is made for images that have classes either.
        cache_size: Train from a cache of the images, shrunk once to this short side. Validation always
            reads the originals.
        earlier: The `metadata` of trained models, by name. No image that they trained on is validated on.
        scoring: Nothing will be trained. So one class is enough, and just what `earlier` held out is held out.
    """
    dataset = _open("digits" if source is None else os.fspath(source), not need_labels)
    if len(dataset.classes) == 1 and not scoring:
        raise FastbinError(f"{source} has one class, {dataset.classes[0]!r}. {CLASS_FOLDERS}")
    lacks_val = dataset.val is None and dataset.classes and (need_labels or held_out is None)
    share = held_out or (default_held_out if lacks_val else 0)
    if isinstance(earlier, Resumed):
        share = earlier.metadata.get("held_out", {}).get("share", share if need_labels else 0)
    if scoring and share and lacks_val and not held_out and dataset.name.lower() in VALIDATION_NAMES:
        dataset, share = replace(dataset, val=dataset.train), 0  # photos/test by itself
    separation = Separation(earlier or {}, limit, split_seed, scoring)
    if share:
        dataset = separation.with_held_out(dataset, share)
        reason = f"{dataset.name} has no validation split. " if lacks_val and not held_out else ""
        count = len(dataset.val or ())
        announce(f"{reason}Validating on {count} images held out of training (split seed {split_seed}).")
    else:
        dataset = separation.with_own_validation(dataset)
    train, val = dataset.train, dataset.val
    if cache_size is not None:
        train = with_resized_cache(train, cache_size)
    return replace(dataset, train=train, val=None if val is None else val.limit(val_limit, split_seed))


def _open(source: str, allow_unlabelled: bool) -> Dataset:
    path = Path(os.path.expanduser(source))
    if source and os.path.exists(path):
        return _open_path(path, allow_unlabelled)
    prefix, _, rest = source.partition("/")
    if prefix.lower() in ("hfds", "hfids") and rest:
        return open_hugging_face(rest, allow_unlabelled)
    if prefix.lower() == "wds" and rest:
        return _open(rest, allow_unlabelled)
    name, _, root = (rest if prefix.lower() == "torch" else source).partition(":")
    name = re.sub("[-_]", "", name.lower())
    if name == "digits":
        return open_digits()
    if name in NAMED_SETS:
        return open_named(name, Path(root).expanduser() if root else None)
    if name in ("imagenet", "imagenet1k"):
        raise FastbinError(f"There is no folder {source!r}, and ImageNet is not downloaded by name. Pass its path.")
    if "://" in source:
        raise FastbinError(f"{source} is a URL. Download the data first, and pass its folder.")
    parent = next(folder for folder in path.absolute().parents if os.path.isdir(folder))
    missing = path.absolute().relative_to(parent).parts[0] if source else ""
    choices = [entry.name for entry in entries(parent)] + ([] if rest else ["digits", *NAMED_SETS])
    if not choices:
        raise FastbinError(f"There is no {source}: {parent} is empty.")
    raise FastbinError(f"There is no {source!r}. {unknown_choice('data set or folder', missing, choices)}")


def _open_path(path: Path, allow_unlabelled: bool) -> Dataset:
    if (cifar := open_cifar_files(path)) is not None:
        return cifar
    if not path.is_dir():
        return open_shards(path, [], allow_unlabelled)
    if archives := tar_files(path):
        return open_shards(path, archives, allow_unlabelled)
    return open_folder(path, allow_unlabelled)
