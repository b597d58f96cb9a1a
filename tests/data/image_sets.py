"""Small image sets whose pixels say which class and image they are."""

import io
import tarfile

import numpy as np
import torch
from PIL import Image

from fastbin.data import Augmentation, Preprocessing, eval_batches, train_batches

SMALL, LARGE = (16, 16), (120, 100)
PLAIN = Preprocessing(size=16, crop=1.0)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def marked(red, green=0, size=SMALL, blue=0):
    return encoded(Image.new("RGB", size, (red, green, blue)))


def smooth(width=48, height=32, seed=0):
    noise = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC)


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def class_files(split, reds, count, size=SMALL, blue=None):
    """`reds` maps each class to the red of its images. Their green is their number, and blue marks validation."""
    blue = int("val" in split.lower() or "test" in split.lower()) if blue is None else blue
    return {
        f"{split}{name}/{number:03}.png": marked(red, number, size, blue)
        for name, red in reds.items()
        for number in range(count)
    }


def tarred(files, mode="w"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def training(split, augmentation=None, preprocessing=PLAIN, **options):
    options = {"batch_size": 8, "workers": 0} | options
    return train_batches(split, preprocessing, augmentation or Augmentation(), **options)


def evaluation(split, preprocessing=PLAIN, **options):
    return eval_batches(split, preprocessing, **{"batch_size": 8, "workers": 0} | options)


def joined(batches, key, epoch=0, start=0):
    return torch.cat([batch[key] for batch in batches.epoch(epoch, start)])


def labelled_reds(dataset, split):
    """Sorted (class name, red) of every image, as the loader gives them."""
    batches = evaluation(split)
    labels, reds = joined(batches, "labels").tolist(), joined(batches, "images")[:, 0, 0, 0].tolist()
    return sorted((dataset.classes[label], red) for label, red in zip(labels, reds, strict=True))
