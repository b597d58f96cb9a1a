"""Small scenes made of scikit-learn's digits: the demonstration data of all three downstream tasks."""

from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from torch import Tensor
from torch.nn import functional as F

from fastbin.data.detection.annotations import AnnotatedImage, Box, DetectionDataset, annotate, encode_mask

SIDE = 64
CLASSES = tuple("0123456789")
TRAIN_SCENES, VAL_SCENES = 256, 48


class Scene(NamedTuple):
    image: Tensor
    digits: list[int]
    sides: list[int]
    masks: Tensor


def digit_scenes() -> tuple[list[Scene], list[Scene]]:
    """Training and evaluation scenes, with a digit of random size in each quarter and none used twice."""
    source = load_digits()
    generator = torch.Generator().manual_seed(0)
    ink = torch.from_numpy(source.images).float() / 16
    order = torch.randperm(len(ink), generator=generator)[: 4 * (TRAIN_SCENES + VAL_SCENES)].view(-1, 4)
    scenes = [_scene(ink[rows], source.target[rows.numpy()].tolist(), generator) for rows in order]
    return scenes[:TRAIN_SCENES], scenes[TRAIN_SCENES:]


def digit_detection() -> DetectionDataset:
    train, val = ([_annotated(scene) for scene in scenes] for scenes in digit_scenes())
    return DetectionDataset(train, val, CLASSES, benchmark="coco", mirror=False)


def _scene(ink: Tensor, digits: list[int], generator: torch.Generator) -> Scene:
    cell = SIDE // 2
    layers = torch.zeros(4, SIDE, SIDE)
    sides = torch.randint(cell // 2, cell + 1, (4,), generator=generator).tolist()
    for quarter, side in enumerate(sides):
        top, left = torch.randint(cell - side + 1, (2,), generator=generator).tolist()
        top, left = top + cell * (quarter // 2), left + cell * (quarter % 2)
        enlarged = F.interpolate(ink[quarter, None, None], side, mode="bilinear")
        layers[quarter, top : top + side, left : left + side] = enlarged[0, 0]
    image = (255 * layers.sum(0)).to(torch.uint8).expand(3, -1, -1)
    return Scene(image, digits, sides, masks=layers > 0.25)


def _annotated(scene: Scene) -> AnnotatedImage:
    boxes = []
    for digit, mask in zip(scene.digits, scene.masks, strict=True):
        rows, columns = mask.numpy().nonzero()
        corners = (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
        boxes.append(Box(CLASSES[digit], corners, outline=encode_mask(mask.numpy())))
    labels = {name: label for label, name in enumerate(CLASSES, start=1)}
    return annotate(scene.image, None, (SIDE, SIDE), boxes, labels)
