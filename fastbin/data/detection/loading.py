"""From an annotated image to what torchvision's detectors take. They resize it themselves, on the device."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pycocotools import mask as rle
from torchvision import tv_tensors
from torchvision.transforms import v2

from fastbin.data.detection.annotations import AnnotatedImage, DetectionDataset
from fastbin.data.paired import naming_file

MEAN_COLOUR = (124, 116, 104)


def evaluation_sample(sample: AnnotatedImage) -> dict[str, Any]:
    return {"images": sample.pixels()}


@dataclass(frozen=True)
class TrainingSample:
    """Augments an image with its objects. One with none is kept: R-CNN learns background from it."""

    transform: v2.Transform
    masks: bool
    keep_ignored: bool

    @classmethod
    def of(cls, dataset: DetectionDataset, *, masks: bool, ssd_augmentation: bool) -> "TrainingSample":
        steps: list[v2.Transform] = [v2.RandomHorizontalFlip(0.5 if dataset.mirror else 0.0)]
        if ssd_augmentation:
            zoom_out = v2.RandomZoomOut({tv_tensors.Image: MEAN_COLOUR, "others": 0})
            steps += [v2.RandomPhotometricDistort(), zoom_out, v2.RandomIoUCrop()]
        transform = v2.Compose([*steps, v2.ClampBoundingBoxes(), v2.SanitizeBoundingBoxes()])
        # Both papers' protocols train on VOC's difficult objects. A COCO crowd is not one object.
        return cls(transform, masks, keep_ignored=dataset.benchmark == "voc")

    def __call__(self, sample: AnnotatedImage) -> dict[str, Any]:
        image = tv_tensors.Image(sample.pixels())
        size = (image.shape[1], image.shape[2])
        kept = ~sample.ignored | self.keep_ignored
        boxes = tv_tensors.BoundingBoxes(sample.boxes[kept], format="XYXY", canvas_size=size, dtype=torch.float32)
        target = {"boxes": boxes, "labels": torch.from_numpy(sample.labels[kept])}
        if self.masks:
            target["masks"] = tv_tensors.Mask(_decode_masks(sample, kept, size))
        image, target = self.transform(image, target)
        plain = {key: value.as_subclass(torch.Tensor) for key, value in target.items()}
        return {"images": image.as_subclass(torch.Tensor), "targets": plain}


def _decode_masks(sample: AnnotatedImage, kept: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if not kept.any():
        return np.zeros((0, *size), dtype=np.uint8)
    with naming_file(sample.annotation, f"a mask of {sample.image}" if sample.annotation else ""):
        run_lengths = [mask for mask, keep in zip(sample.run_lengths(), kept, strict=True) if keep]
        return rle.decode(run_lengths).transpose(2, 0, 1)
