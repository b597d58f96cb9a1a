"""`fastbin eval` and `fastbin predict`."""

import os
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from json import dumps
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from tyro.conf import Positional

from fastbin.cli.opening import choose_device, is_timm_name, open_trained, preprocessing_of
from fastbin.cli.scores import MOST_IN_MATRIX, as_json, class_table, headline
from fastbin.data import Dataset, Split, eval_batches, open_dataset
from fastbin.data.bit_depth import deepest
from fastbin.data.catalog import DEFAULT_HELD_OUT
from fastbin.data.class_names import class_places, printable, readable
from fastbin.data.held_out import NothingUnseenError
from fastbin.data.preprocessing import check_preprocessing_known
from fastbin.data.sources.folders import entries, image_files, list_images
from fastbin.errors import FastbinError
from fastbin.models.conversion.probe import usual_input_shape
from fastbin.ops.backend import without_tf32
from fastbin.training.accuracy import evaluate_classifier
from fastbin.training.confusion import Confusion
from fastbin.training.sources import may_match_by_count


class Classifier:
    """A model on its device, with the classes and the preprocessing that were saved with it."""

    def __init__(self, source: str, device: str | None) -> None:
        model: nn.Module = open_trained(source)
        metadata: dict[str, Any] = getattr(model, "metadata", {})
        check_preprocessing_known(model, source)
        if (shape := usual_input_shape(model)) and shape[1] != 3:
            raise FastbinError(f"{source} does not take RGB images: its input has the shape {shape}.")
        self.source, self.device = source, choose_device(device, model)
        self.classes: list[str] = metadata.get("classes") or []
        self.metadata = metadata
        self.preprocessing = preprocessing_of(model)
        self.model = model.to(self.device, torch.float32)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        with without_tf32():
            logits = self.model(images.to(self.device, memory_format=torch.channels_last))
        is_backbone = not isinstance(logits, Tensor) or logits.dim() != 2 or getattr(self.model, "num_classes", 1) == 0
        if is_backbone or (self.classes and logits.shape[1] != len(self.classes)):
            raise FastbinError(f"{self.source} is a backbone without a classifier. Train one on it first.")
        return logits

    def columns_for(self, classes: Sequence[str]) -> tuple[list[int], list[str]]:
        """The model's outputs with those of `classes` first, and their names. Its other classes still compete."""
        if not self.classes:
            outputs = self(torch.zeros(1, 3, self.preprocessing.size, self.preprocessing.size)).shape[1]
            if outputs != len(classes) or not may_match_by_count(classes):
                in_order = ", which other tools put in another order" * (outputs == len(classes))
                raise FastbinError(
                    f"{self.source} has {outputs} outputs and no names for them, so they cannot be matched to the "
                    f"{len(classes)} classes of the data{in_order}. Save it with metadata={{'classes': [...]}}."
                )
            return list(range(outputs)), list(classes)
        places = class_places(classes, self.classes)
        if unknown := [name for name, place in zip(classes, places, strict=True) if place is None]:
            raise FastbinError(
                f"{self.source} was not trained on {unknown[:5]}, or not under one such name. "
                f"It knows {self.classes[:5]}, for example."
            )
        first = [place for place in places if place is not None]
        rest = sorted(set(range(len(self.classes))) - set(first))
        return first + rest, [*classes, *(self.classes[place] for place in rest)]


def _require_positive(**values: int | None) -> None:
    for name, value in values.items():
        if value is not None and value < 1:
            raise FastbinError(f"--{name.replace('_', '-')} must be at least 1, not {value}.")


def _class_folder(folder: Path, classes: Sequence[str], limit: int | None) -> Dataset | None:
    """photos/cat, if it holds images and no folders, and the model knows the class cat."""
    name = unicodedata.normalize("NFC", Path(os.path.abspath(folder)).name)
    if name not in classes or not folder.is_dir() or any(entry.is_dir() for entry in entries(folder)):
        return None
    images = list_images(folder).source
    return Dataset(name, (name,), Split.of(images, [0] * len(images)).limit(limit), None) if len(images) else None


def _open_scored(classifier: Classifier, data: str, split: str, held_out: float | None, limit: int | None) -> Dataset:
    """The data, divided as the model's run divided it."""
    if one_class := _class_folder(Path(data).expanduser(), classifier.classes, limit):
        if split != "all":
            raise FastbinError(f"{data} is one class's folder, which has no splits. To score it, add --split all.")
        return one_class
    limited = partial(open_dataset, data, limit=limit, val_limit=limit, scoring=True)
    if split == "all":
        return limited(held_out=held_out, default_held_out=0)
    share = classifier.metadata.get("held_out", {}).get("share", DEFAULT_HELD_OUT)
    earlier = {} if is_timm_name(classifier.source) else {classifier.source: classifier.metadata}
    try:
        return limited(held_out=held_out, default_held_out=share, earlier=earlier)
    except NothingUnseenError:
        if split == "val":
            raise
    return limited(default_held_out=0)


def evaluate(
    model: Positional[str],
    data: str,
    split: Literal["val", "train", "all"] = "val",
    held_out: float | None = None,
    limit: int | None = None,
    batch_size: int = 64,
    device: str | None = None,
    workers: int | None = None,
    json: bool = False,
    confusion: Path | None = None,
) -> None:
    """Measure accuracy in float32: overall, for each class, and as a confusion matrix.

    Example: fastbin eval runs/photos --data photos

    Args:
        model: A run folder, a saved, packed or ONNX file, a Hugging Face Hub name, or a pretrained timm name.
        data: Class folders, or anything else that a recipe's --data takes. Classes are matched by name.
        split: val leaves out every image that the model trained on; without a validation split, it is what the
            run held out. For a folder of test images that is not named val or test, or one class's own, say all.
        held_out: Score this share of the training split. A run that held images out is scored on those instead.
        limit: At most this many images of a split, balanced over the classes.
        batch_size: Images in one pass.
        device: Such as cpu or cuda:1. None takes a GPU if there is one.
        workers: Processes that decode images. None suits the machine.
        json: Print one JSON object.
        confusion: Also draw the confusion matrix into this .png, .pdf or .svg file.
    """
    _require_positive(batch_size=batch_size, limit=limit)
    if confusion is not None:
        from fastbin.figures.canvas import check_picture_path  # matplotlib is slow to import

        check_picture_path(confusion)
    classifier = Classifier(model, device)
    dataset = _open_scored(classifier, data, split, held_out, limit)
    parts = [part for name, part in (("train", dataset.train), ("val", dataset.val)) if part and split in (name, "all")]
    if not parts:
        raise FastbinError(f"The run held out every image of {data}, so there is no training split to score.")
    columns, names = classifier.columns_for(dataset.classes)
    bit_depth = classifier.preprocessing.bit_depth or deepest(part.bit_depth for part in parts)
    preprocessing, counts = replace(classifier.preprocessing, bit_depth=bit_depth), Confusion(names)
    loading: dict[str, Any] = {"batch_size": batch_size, "device": classifier.device, "workers": workers}
    scores = [
        evaluate_classifier(
            lambda images: classifier(images)[:, columns], eval_batches(part, preprocessing, **loading), counts
        )
        for part in parts
    ]
    samples = sum(score["samples"] for score in scores)
    result = {key: sum(s[key] * (s["samples"] / samples) for s in scores) for key in ("top1", "top5", "loss")}
    result["samples"] = samples
    summary = headline(result, len(columns), split)
    print(dumps(as_json(result, counts, split)) if json else f"{summary}\n\n{class_table(counts)}")
    if confusion is not None:
        _draw_confusion(counts, summary, confusion.expanduser())


def _draw_confusion(confusion: Confusion, title: str, path: Path) -> None:
    from fastbin.figures.canvas import save_figure
    from fastbin.figures.confusion import confusion_matrix

    if len(confusion.involved()) > MOST_IN_MATRIX:
        raise FastbinError(f"A confusion matrix is drawn for up to {MOST_IN_MATRIX:,} classes.")
    classes, counts = confusion.matrix()
    save_figure(confusion_matrix(counts, list(map(readable, classes)), title), path)


def _probabilities(classifier: Classifier, files: list[Path], batch_size: int) -> Iterator[tuple[Path, Tensor]]:
    for start in range(0, len(files), batch_size):
        names, images = [], []
        for file in files[start : start + batch_size]:
            try:
                images.append(classifier.preprocessing.read(file))
                names.append(file)
            except FastbinError as error:
                print(printable(error), file=sys.stderr)
        if images:
            yield from zip(names, classifier(torch.stack(images)).softmax(1).cpu(), strict=True)


def predict(
    model: Positional[str],
    images: Positional[tuple[Path, ...]],
    top: int = 3,
    batch_size: int = 32,
    device: str | None = None,
    json: bool = False,
) -> None:
    """Print the likeliest classes of each image.

    Example: fastbin predict photos.onnx holiday.jpg more_photos/

    Args:
        model: A run folder, a saved, packed or ONNX file, a Hugging Face Hub name, or a pretrained timm name.
        images: Image files, or folders of them.
        top: Classes to print for each image.
        batch_size: Images in one pass.
        device: Such as cpu or cuda:1. None takes a GPU if there is one.
        json: Print one JSON object for each image.
    """
    _require_positive(top=top, batch_size=batch_size)
    files = [file for source in images for file in image_files(source)]
    if not files:
        raise FastbinError("Name at least one image or folder.")
    classifier, answered = Classifier(model, device), 0
    for file, probabilities in _probabilities(classifier, files, batch_size):
        best, columns = (part.tolist() for part in probabilities.topk(min(top, len(probabilities))))
        names = [classifier.classes[column] if classifier.classes else str(column) for column in columns]
        cells = [f"{readable(name)} {share:.1%}" for name, share in zip(names, best, strict=True)]
        record = {"image": str(file), "classes": names, "probabilities": best}
        print(dumps(record) if json else "\t".join([printable(file), *cells]))
        answered += 1
    if answered < len(files):
        raise FastbinError(f"{len(files) - answered} of {len(files)} images could not be read.")
