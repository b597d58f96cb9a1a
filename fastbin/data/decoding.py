"""What a worker does: from the indices of a batch to its uint8 pixels."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from fastbin.data.batches import Batch
from fastbin.data.crops import DRAWS_PER_BOX, random_box
from fastbin.data.images import UnreadableImageError, decode_reduced, to_pixels, upright_size
from fastbin.data.prefetch import job_buffer
from fastbin.data.preprocessing import Preprocessing
from fastbin.data.splits import Split
from fastbin.data.unreadable import TOLERATED_SHARE, unreadable_in_evaluation


def decode_random_crops(
    image: Image.Image, preprocessing: Preprocessing, area: tuple[float, float], draws: list[list[float]]
) -> list[Tensor]:
    """One random resized crop, uint8 (3, size, size), for each list of uniform `draws`, from one decode."""
    size, (height, width) = preprocessing.size, upright_size(image)
    boxes = [random_box(view, height, width, area) for view in draws]
    image = decode_reduced(image, min(min(box[2:]) for box in boxes) / size, preprocessing.bit_depth)
    down, across = image.height / height, image.width / width
    crops = (
        image.crop((left * across, top * down, (left + wide) * across, (top + tall) * down))
        for top, left, tall, wide in boxes
    )
    return [preprocessing.resize(to_pixels(crop)[None], size, size)[0] for crop in crops]


@dataclass(frozen=True)
class EvaluationReader:
    split: Split
    preprocessing: Preprocessing

    def __call__(self, indices: np.ndarray) -> Batch:
        images = []
        for row in self.split.rows[indices].tolist():
            try:
                with self.split.source.open(row) as image:
                    images.append(self.preprocessing.decode(image))
            except UnreadableImageError as error:
                raise unreadable_in_evaluation(str(error)) from None
        # default_collate stacks into shared memory that, unlike a job's buffer, is freed between evaluations.
        stacked = default_collate([image.permute(1, 2, 0) for image in images]).permute(0, 3, 1, 2)
        return _labelled(self.split, stacked, indices)


@dataclass(frozen=True)
class TrainingReader:
    split: Split
    preprocessing: Preprocessing
    area: tuple[float, float] | None
    views: int
    share: slice

    def __call__(self, job: tuple[list[int], np.ndarray]) -> Batch:
        """`job` is the step's seed and the indices of all ranks, so crops do not depend on their number."""
        seed, whole_batch = job
        draws = np.random.default_rng(seed).random((len(whole_batch), self.views, DRAWS_PER_BOX))
        indices = whole_batch[self.share].tolist()
        stand_ins = self._stand_ins(whole_batch, [*seed, 1 + self.share.start])
        size, views = self.preprocessing.size, 1 if self.area is None else self.views
        images = job_buffer(len(indices), views, size, size, 3).permute(0, 1, 4, 2, 3)
        unreadable: dict[int, str] = {}
        for place, image_draws in enumerate(draws[self.share].tolist()):
            while True:
                try:
                    for view, pixels in enumerate(self._read(indices[place], image_draws)):
                        images[place, view] = pixels
                    break
                except UnreadableImageError as error:
                    unreadable[indices[place]] = str(error)
                if len(unreadable) > TOLERATED_SHARE * len(self.split):
                    return {"unreadable": unreadable}  # enough to end the run
                indices[place] = next(stand_ins)
        batch = _labelled(self.split, images[:, 0] if self.area is None else images, np.array(indices))
        return batch | {"unreadable": unreadable}

    def _read(self, index: int, draws: list[list[float]]) -> list[Tensor]:
        with self.split.source.open(int(self.split.rows[index])) as image:
            if self.area is None:
                return [self.preprocessing.decode(image)]
            return decode_random_crops(image, self.preprocessing, self.area, draws)

    def _stand_ins(self, whole_batch: np.ndarray, seed: list[int]) -> Iterator[int]:
        """Random images to take an unreadable one's place: first those that are not in the batch."""
        taken, random = set(whole_batch.tolist()), np.random.default_rng(seed)
        while True:
            index = int(random.integers(len(self.split)))
            if index not in taken or len(taken) == len(self.split):
                taken.add(index)
                yield index


def _labelled(split: Split, images: Tensor, indices: np.ndarray) -> Batch:
    rows = torch.tensor(indices)
    return {"images": images, "labels": split.labels[rows], "indices": rows}
