"""scikit-learn's bundled handwritten digits: a real data set that needs no network."""

import numpy as np

from fastbin.data.sources.base import ArrayImages
from fastbin.data.splits import Dataset, Split

HELD_OUT = 0.2
INK_LEVELS = 16


def open_digits() -> Dataset:
    from sklearn.datasets import load_digits  # a second of start-up that other data sets need not pay

    digits = load_digits()
    pixels = np.rint(digits.images * (255 / INK_LEVELS)).astype(np.uint8)
    train, val = Split.of(ArrayImages("digits", pixels), digits.target).hold_out(HELD_OUT)
    return Dataset("digits", tuple("0123456789"), train, val, mirror=False)
