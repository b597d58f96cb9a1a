"""Data sets, augmentation and loaders."""

from fastbin.data.augmentation import Augmentation
from fastbin.data.batches import Batch, Batches
from fastbin.data.catalog import open_dataset
from fastbin.data.images import read_image
from fastbin.data.loaders import eval_batches, train_batches
from fastbin.data.preprocessing import Normalize, Preprocessing
from fastbin.data.splits import Dataset, Split

__all__ = [
    "Augmentation",
    "Batch",
    "Batches",
    "Dataset",
    "Normalize",
    "Preprocessing",
    "Split",
    "eval_batches",
    "open_dataset",
    "read_image",
    "train_batches",
]
