"""`fastbin eval` and `fastbin predict`."""

import os
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from json import dumps
from pathlib import Path
from typing import Any, Literal

import torch
from timm.data import ImageNetInfo
from torch import Tensor, nn
from tyro.conf import Positional

from fastbin.cli.opening import choose_device, open_trained, preprocessing_of
from fastbin.data import Dataset, Split, eval_batches, open_dataset
from fastbin.data.catalog import DEFAULT_HELD_OUT
from fastbin.data.preprocessing import check_preprocessing_known
from fastbin.data.sources.folders import entries, image_files, list_images
from fastbin.errors import FastbinError
from fastbin.models.conversion.probe import usual_input_shape
from fastbin.training.accuracy import evaluate_classifier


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
        if self.device.type == "cuda":
            # TF32's rounding would move codes.
            torch.backends.cudnn.conv.fp32_precision = "ieee"  # type: ignore[attr-defined]

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        logits = self.model(images.to(self.device, memory_format=torch.channels_last))
        is_backbone = not isinstance(logits, Tensor) or logits.dim() != 2 or getattr(self.model, "num_classes", 1) == 0
        if is_backbone or (self.classes and logits.shape[1] != len(self.classes)):
            raise FastbinError(f"{self.source} is a backbone without a classifier. Train one on it first.")
        return logits

    def in_order_of(self, classes: Sequence[str], images: Tensor) -> Tensor:
        """Logits whose first columns are those of `classes`. The model's other classes still compete."""
        logits = self(images)
        if not self.classes:
            if logits.shape[1] != len(classes):
                raise FastbinError(f"{self.source} has {logits.shape[1]} outputs, and the data {len(classes)} classes.")
            return logits
        columns = {name: column for column, name in enumerate(self.classes)}
        if unknown := [name for name in classes if name not in columns]:
            raise FastbinError(
                f"{self.source} was not trained on {unknown[:5]}. It knows {self.classes[:5]}, for example."
            )
        first = [columns[name] for name in classes]
        return logits[:, first + sorted(set(range(len(self.classes))) - set(first))]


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
) -> None:
    """Measure top-1 and top-5 accuracy, in float32.

    Example: fastbin eval runs/photos --data photos

    Args:
        model: A run folder, a saved, packed or ONNX file, a Hugging Face Hub name, or a pretrained timm name.
        data: Class folders, or anything else that a recipe's --data takes. Classes are matched by name.
        split: Data without a validation split is scored on the images that the run held out. For a
            folder of test images only, or one class's own folder, say all.
        held_out: Score this share of the training split. A run that held images out is scored on those instead.
        limit: At most this many images of a split, balanced over the classes.
        batch_size: Images in one pass.
        device: Such as cpu or cuda:1. None takes a GPU if there is one.
        workers: Processes that decode images. None suits the machine.
        json: Print one JSON object.
    """
    _require_positive(batch_size=batch_size, limit=limit)
    classifier = Classifier(model, device)
    share = classifier.metadata.get("held_out", {}).get("share", DEFAULT_HELD_OUT)
    choice: dict[str, Any] = {"held_out": held_out, "default_held_out": share, "earlier": {model: classifier.metadata}}
    if split == "all":
        choice = {"held_out": held_out, "default_held_out": 0}
    one_class = _class_folder(Path(data).expanduser(), classifier.classes, limit)
    if one_class and split != "all":
        raise FastbinError(f"{data} is one class's folder, which has no splits. To score it, add --split all.")
    dataset = one_class or open_dataset(data, limit=limit, val_limit=limit, scoring=True, **choice)
    parts = [part for name, part in (("train", dataset.train), ("val", dataset.val)) if part and split in (name, "all")]
    scores = [
        evaluate_classifier(
            lambda images: classifier.in_order_of(dataset.classes, images),
            eval_batches(
                part,
                classifier.preprocessing,
                batch_size=batch_size,
                device=classifier.device,
                workers=workers,
            ),
        )
        for part in parts
    ]
    if not (samples := sum(score["samples"] for score in scores)):
        raise FastbinError(f"The run held out every image of {data}, so there is no training split to score.")
    result = {key: sum(s[key] * (s["samples"] / samples) for s in scores) for key in ("top1", "top5", "loss")}
    text = f"top-1 {result['top1']:.2f}%, top-5 {result['top5']:.2f}% on {samples:,} images"
    print(dumps(result | {"samples": samples}) if json else text)


def _printable(text: object) -> str:
    """Names may hold tabs, line breaks or terminal codes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


@cache
def _imagenet_words() -> dict[str, str]:
    return dict(ImageNetInfo().label_descriptions(as_dict=True))  # type: ignore[arg-type]


def _readable(name: str) -> str:
    """ImageNet's classes are WordNet ids, which tell a reader nothing."""
    words = _imagenet_words().get(name)
    return f"{name} ({words.partition(',')[0]})" if words else _printable(name)


def _probabilities(classifier: Classifier, files: list[Path], batch_size: int) -> Iterator[tuple[Path, Tensor]]:
    for start in range(0, len(files), batch_size):
        names, images = [], []
        for file in files[start : start + batch_size]:
            try:
                images.append(classifier.preprocessing.read(file))
                names.append(file)
            except FastbinError as error:
                print(_printable(error), file=sys.stderr)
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
        cells = [f"{_readable(name)} {share:.1%}" for name, share in zip(names, best, strict=True)]
        record = {"image": str(file), "classes": names, "probabilities": best}
        print(dumps(record) if json else "\t".join([_printable(file), *cells]))
        answered += 1
    if answered < len(files):
        raise FastbinError(f"{len(files) - answered} of {len(files)} images could not be read.")
