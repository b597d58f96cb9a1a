"""Masks and depths for the scenes made of scikit-learn's digits."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fastbin.data.dense.samples import DenseDataset, DenseSample
from fastbin.data.detection.digits import CLASSES, SIDE, Scene, digit_scenes

BACKGROUND_DEPTH = 8.0


def digit_masks() -> DenseDataset:
    return DenseDataset(*_splits(_with_mask), classes=("background", *CLASSES), mirror=False)


def digit_depths() -> DenseDataset:
    """A digit drawn at half the size is twice as far."""
    return DenseDataset(*_splits(_with_depth), mirror=False)


def _splits(read: Callable[[Scene], tuple[Tensor, Tensor]]) -> tuple[list[DenseSample], list[DenseSample]]:
    train, val = digit_scenes()
    return [partial(read, scene) for scene in train], [partial(read, scene) for scene in val]


def _with_mask(scene: Scene) -> tuple[Tensor, Tensor]:
    return scene.image, _paint(scene, torch.tensor(scene.digits) + 1).short()


def _with_depth(scene: Scene) -> tuple[Tensor, Tensor]:
    depth = _paint(scene, SIDE / torch.tensor(scene.sides))
    return scene.image, depth.where(depth > 0, BACKGROUND_DEPTH)


def _paint(scene: Scene, values: Tensor) -> Tensor:
    return (scene.masks * values[:, None, None]).sum(0)
