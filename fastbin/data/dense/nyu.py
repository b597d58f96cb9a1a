"""NYUD-v2 as it is published: nyu_depth_v2_labeled.mat, with splits.mat and classMapping40.mat beside it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.io import loadmat
from scipy.io.matlab import MatReadError
from torch import Tensor

from fastbin.data.dense.samples import VOID, DenseDataset, DenseSample, measured_depth
from fastbin.data.paired import naming_file
from fastbin.errors import FastbinError

LABELLED, SPLITS, MAPPING = "nyu_depth_v2_labeled.mat", "splits.mat", "classMapping40.mat"
FRAME = (480, 640)
EIGEN_CROP = (slice(45, 471), slice(41, 601))  # the part of the frame that the depth camera sees


def read_nyu_masks(file: Path) -> DenseDataset:
    """The 894 labels, counted from 1, become 40 classes; 0 is unlabelled."""
    with naming_file(file.with_name(MAPPING)):
        mapping = _small_file(file.with_name(MAPPING))
        names = tuple(str(name[0]) for name in mapping["className"].ravel())
        merged = mapping["mapClass"].ravel().astype(np.int16)
        if merged.min() < 0 or merged.max() > len(names):
            raise ValueError(f"mapClass refers to classes outside the {len(names)} of className")
    convert = partial(_classes, np.concatenate([[VOID], merged - 1]).astype(np.int16))
    train, val = _split_rows(file)
    return DenseDataset(_samples(file, train, "labels", convert), _samples(file, val, "labels", convert), names)


def read_nyu_depths(file: Path, max_depth: float | None) -> DenseDataset:
    """The filled-in depths, in metres. Evaluation counts Eigen's crop only, as published results do."""
    train, val = _split_rows(file)
    return DenseDataset(
        _samples(file, train, "depths", partial(_depths, max_depth, False)),
        _samples(file, val, "depths", partial(_depths, max_depth, True)),
    )


def _small_file(file: Path) -> dict[str, np.ndarray]:
    if not file.is_file():
        raise FastbinError(f"NYUD-v2 needs {file.name} in {file.parent}; it is published apart from the images.")
    try:
        return loadmat(file)
    except (MatReadError, NotImplementedError) as error:
        raise ValueError(str(error)) from None


def _open(file: Path) -> Any:
    try:
        import h5py
    except ImportError:
        raise FastbinError("Reading NYUD-v2 needs h5py: pip install 'fastbin[nyu]'.") from None
    return h5py.File(file)


def _split_rows(file: Path) -> tuple[list[int], list[int]]:
    with naming_file(file), _open(file) as content:
        frames = len(content["images"])
    with naming_file(file.with_name(SPLITS)):
        splits = _small_file(file.with_name(SPLITS))
        train, val = ([int(number) - 1 for number in splits[key].ravel()] for key in ("trainNdxs", "testNdxs"))
        if not (train and val) or not set(train + val) <= set(range(frames)) or set(train) & set(val):
            raise ValueError(f"the splits must be two separate sets of numbers from 1 to {frames}")
    return train, val


def _samples(file: Path, rows: list[int], key: str, convert: Callable[[np.ndarray], Tensor]) -> list[DenseSample]:
    return [
        DenseSample(
            partial(_read_frame, file, row, "images", torch.from_numpy),
            partial(_read_frame, file, row, key, convert),
            file,
        )
        for row in rows
    ]


def _read_frame(file: Path, row: int, key: str, convert: Callable[[np.ndarray], Tensor]) -> Tensor:
    # Opened for each frame, because an HDF5 handle must not cross into a worker. MATLAB stores columns first.
    with naming_file(file, f"frame {row + 1}"), _open(file) as content:
        return convert(np.ascontiguousarray(content[key][row].swapaxes(-1, -2)))


def _classes(table: np.ndarray, labels: np.ndarray) -> Tensor:
    return torch.from_numpy(table[labels])


def _depths(max_depth: float | None, crop: bool, metres: np.ndarray) -> Tensor:
    depth = measured_depth(torch.from_numpy(metres), max_depth)
    if not crop or depth.shape != FRAME:
        return depth
    cropped = torch.zeros_like(depth)
    cropped[EIGEN_CROP] = depth[EIGEN_CROP]
    return cropped
