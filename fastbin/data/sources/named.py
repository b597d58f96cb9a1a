"""torchvision's data sets by name. torchvision fetches, checks and lists them; fastbin decodes them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from torchvision import datasets

from fastbin.caches import cache_folder
from fastbin.data.sources import cifar
from fastbin.data.sources.base import ArrayImages, FileImages
from fastbin.data.sources.folders import list_images
from fastbin.data.sources.labelling import labelled_dataset
from fastbin.data.splits import Dataset, Split
from fastbin.errors import FastbinError

CALTECH_TRAIN_PER_CLASS = 30


def _files(kind: Any, train: tuple[str, ...], name: str, root: Path, download: bool) -> Dataset:
    """Trains on train and val together and scores on test, as transfer-learning papers do."""

    def split(parts: list[Any]) -> Split:
        # torchvision has no public list of the files.
        files = [file for part in parts for file in getattr(part, "_image_files", None) or part._images]
        source = FileImages(root, (str(Path(file).relative_to(root)) for file in files))
        source.location = f"{source.folder}:{name}:{parts[0]._split}"
        return Split.of(source, [label for part in parts for label in part._labels])

    parts = [kind(root, part, download=download) for part in (*train, "test")]
    return Dataset(name, tuple(parts[0].classes), split(parts[:-1]), split(parts[-1:]))


def _mnist(kind: Any, mirror: bool, name: str, root: Path, download: bool) -> Dataset:
    parts = [kind(root, is_train, download=download) for is_train in (True, False)]
    train, test = (Split.of(ArrayImages(name, part.data.numpy()), part.targets) for part in parts)
    return Dataset(name, tuple(kind.classes), train, test, mirror)


def _planes(kind: Any, mirror: bool, name: str, root: Path, download: bool) -> Dataset:
    parts = [kind(root, part, download=download) for part in ("train", "test")]
    train, test = (
        Split.of(ArrayImages(name, np.ascontiguousarray(part.data.transpose(0, 2, 3, 1))), part.labels)
        for part in parts
    )
    return Dataset(name, tuple(getattr(parts[0], "classes", "0123456789")), train, test, mirror)


def _caltech101(name: str, root: Path, download: bool) -> Dataset:
    """It has no official split: 30 images of each of the 101 classes train, and the rest are scored."""
    folder = Path(datasets.Caltech101(root, download=download).root) / "101_ObjectCategories"
    whole = labelled_dataset(name, list_images(folder), None, allow_unlabelled=False)
    background = whole.classes.index("BACKGROUND_Google")
    labels = whole.train.labels
    objects = Split.of(whole.train.source, labels - (labels > background).long())
    objects = objects.take(np.flatnonzero(labels.numpy() != background))
    classes = whole.classes[:background] + whole.classes[background + 1 :]
    train = objects.limit(CALTECH_TRAIN_PER_CLASS * len(classes))
    return Dataset(name, classes, train, objects.take(np.flatnonzero(~np.isin(objects.rows, train.rows))))


NAMED_SETS: dict[str, Callable[[str, Path, bool], Dataset]] = {
    "cifar10": cifar.from_torchvision,
    "cifar100": cifar.from_torchvision,
    "mnist": partial(_mnist, datasets.MNIST, False),
    "kmnist": partial(_mnist, datasets.KMNIST, False),
    "fashionmnist": partial(_mnist, datasets.FashionMNIST, True),
    "svhn": partial(_planes, datasets.SVHN, False),
    "stl10": partial(_planes, datasets.STL10, True),
    "flowers102": partial(_files, datasets.Flowers102, ("train", "val")),
    "food101": partial(_files, datasets.Food101, ("train",)),
    "pets": partial(_files, datasets.OxfordIIITPet, ("trainval",)),
    "dtd": partial(_files, datasets.DTD, ("train", "val")),
    "aircraft": partial(_files, datasets.FGVCAircraft, ("trainval",)),
    "caltech101": _caltech101,
}


def open_named(name: str, root: Path | None) -> Dataset:
    """From a torchvision `root` that holds it already, or else downloaded once into fastbin's cache."""
    try:
        if root is not None:
            return NAMED_SETS[name](name, root, False)
        downloads = cache_folder() / "datasets"
        downloads.mkdir(parents=True, exist_ok=True)
        with FileLock(downloads / f"{name}.lock"):  # one rank downloads; the others wait
            return NAMED_SETS[name](name, downloads, True)
    except (OSError, RuntimeError) as error:
        reason = str(error).strip().splitlines()[0].partition(". You can use download")[0]
        attempt = f"download {name}" if root is None else f"find {name} in {root}"
        raise FastbinError(
            f"Cannot {attempt} ({reason}). Pass `{name}:ROOT` with the root folder of a torchvision copy, "
            "or the path of the data as class folders."
        ) from None
