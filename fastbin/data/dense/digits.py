"""Masks and depths for the scenes made of scikit-learn's digits."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fastbin.data.dense.samples import DenseDataset, DenseSample
from fastbin.data.detection.digits import CLASSES, SIDE, Scene, digit_scenes

BACKGROUND_DEPTH = 8.0


def digit_masks() -> DenseDataset:
    return DenseDataset(*_splits(_mask), classes=("background", *CLASSES), mirror=False)


def digit_depths() -> DenseDataset:
    """A digit drawn at half the size is twice as far."""
    return DenseDataset(*_splits(_depth), mirror=False)


def _splits(target: Callable[[Scene], Tensor]) -> tuple[list[DenseSample], list[DenseSample]]:
    train, val = (
        [DenseSample(partial(torch.clone, scene.image), partial(target, scene)) for scene in scenes]
        for scenes in digit_scenes()
    )
    return train, val


def _mask(scene: Scene) -> Tensor:
    return _paint(scene, torch.tensor(scene.digits) + 1).short()


def _depth(scene: Scene) -> Tensor:
    depth = _paint(scene, SIDE / torch.tensor(scene.sides))
    return depth.where(depth > 0, BACKGROUND_DEPTH)


def _paint(scene: Scene, values: Tensor) -> Tensor:
    return (scene.masks * values[:, None, None]).sum(0)
