"""The images that a model is fitted on: a bounded draw from the batches, and shifted and mirrored views of it."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from fastbin.errors import FastbinError
from fastbin.models.examples import Arguments, arguments_of

MOST_SAMPLES = 1024
_MOST_BYTES = 2**30
_CHUNK_ELEMENTS = 2**21  # 13 images of 224 px
_SMALLEST_IMAGE = 16
_SMALLEST_CROP = 0.6  # of each side


def read_batches(model: nn.Module, batches: Iterable[Any]) -> Iterator[Arguments]:
    """Each batch as arguments of the model, without its labels, on the model's device."""
    if isinstance(batches, Tensor | dict):
        raise FastbinError("calibrate takes an iterable of batches. For one batch, pass [images].")
    is_empty = True
    for number, batch in enumerate(batches, start=1):
        arguments = arguments_of(model, batch, labelled=True)
        tensors = arguments.tensors()
        is_raw = all(tensor.dtype == torch.uint8 for tensor in tensors)
        if is_raw or not all(tensor.isfinite().all() for tensor in tensors):
            raise FastbinError(f"Calibration batch {number} does not hold finite, normalised floats.")
        if arguments.batch_size:
            is_empty = False
            yield arguments.to(model)
    if is_empty:
        raise FastbinError("calibrate was given no batches.")


def runs_on(model: nn.Module, arguments: Arguments) -> bool:
    try:
        arguments.call(model)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # whatever the model's own code raises
        return False
    return True


def split(batch: Arguments) -> Iterator[Arguments]:
    """The batch's samples, each as a batch of one."""
    size = batch.batch_size
    for index in range(size):
        if batch.lists_images and batch.args:
            yield replace(batch, args=(batch.args[0][index : index + 1], *batch.args[1:]))
        else:
            yield batch.map(lambda x, at=index: x[at : at + 1] if x.dim() and len(x) == size else x)  # type: ignore[misc]


def _joined(samples: list[Arguments]) -> Arguments:
    """One batch of samples that have the same `_form`."""
    leaves, structures = zip(*(tree_flatten((each.args, each.kwargs)) for each in samples), strict=True)
    columns = zip(*leaves, strict=True)
    merged = [torch.cat(column) if isinstance(column[0], Tensor) else column[0] for column in columns]
    return Arguments(*tree_unflatten(merged, structures[0]))


def _form(sample: Arguments) -> str:
    return repr(sample.map(lambda x: (x.shape, x.dtype)))  # type: ignore[arg-type, return-value]


def _is_image(x: Tensor) -> bool:
    return x.dim() == 4 and x.is_floating_point() and min(x.shape[2:]) >= _SMALLEST_IMAGE


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if _is_image(x) else x


class Samples:
    """An even draw of at most `MOST_SAMPLES`, the same however the samples were batched.

    A model that does not run on single samples, or on several joined again, keeps its batches whole.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._kept: list[Arguments] = []
        self._seen = 0
        self._random = random.Random(0)
        self._splits = self._joins = self._reorders = False
        self._capacity = MOST_SAMPLES

    def add(self, batch: Arguments) -> None:
        if not self._seen:
            self._learn_from(batch)
        for sample in split(batch) if self._splits else [batch]:
            place = self._seen if self._seen < self._capacity else self._random.randint(0, self._seen)
            self._seen += 1
            if place < self._capacity:
                self._kept[place : place + 1] = [sample.map(lambda x: x.detach().to("cpu", copy=True))]

    def _learn_from(self, batch: Arguments) -> None:
        sample = next(split(batch))
        self._splits = runs_on(self._model, sample)
        if self._splits and all(x.shape[:1] == (1,) for x in sample.tensors()) and not sample.lists_images:
            pair = _joined([sample, sample])
            self._reorders = runs_on(self._model, pair.map(_channels_last))  # several times faster on a CPU
            self._joins = self._reorders or runs_on(self._model, pair)
        size = sum(x.nbytes for x in (sample if self._splits else batch).tensors())
        self._capacity = max(min(MOST_SAMPLES, _MOST_BYTES // max(size, 1)), 1)

    def chunks(self) -> list["Chunk"]:
        """Small batches of all the samples in a mixed order, and then of views of them, up to `MOST_SAMPLES`."""
        mixed = random.Random(0).sample(self._kept, len(self._kept))
        groups: list[list[Arguments]] = []
        for _, alike in groupby(sorted(mixed, key=_form), key=_form):
            samples = list(alike)
            elements = sum(x.numel() for x in samples[0].tensors())
            size = min(max(_CHUNK_ELEMENTS // max(elements, 1), 1), 64) if self._joins else 1
            groups += [samples[start : start + size] for start in range(0, len(samples), size)]
        random.Random(0).shuffle(groups)
        has_views = any(_is_image(x) for x in mixed[0].tensors())
        rounds = min(max(self._capacity // len(mixed), 1), 8) if has_views else 1
        return [
            Chunk(self._model, group, self._reorders, view_seed=turn and turn * len(groups) + index)
            for turn in range(rounds)
            for index, group in enumerate(groups)
        ]


class Chunk:
    """A batch that is put together each time it is needed. With a `view_seed` its images are cropped and mirrored."""

    def __init__(self, model: nn.Module, samples: list[Arguments], channels_last: bool, view_seed: int) -> None:
        self._model, self._samples, self._channels_last = model, samples, channels_last
        self.view_seed = view_seed
        self.size = sum(sample.batch_size for sample in samples)

    def arguments(self) -> Arguments:
        """A fresh copy, since a model may write to its input."""
        batch = _joined(self._samples).to(self._model)
        if self.view_seed:
            batch = batch.map(lambda x: _view(x, self.view_seed) if _is_image(x) else x)
        return batch.map(_channels_last) if self._channels_last else batch

    def first(self) -> "Chunk":
        """Its first sample alone."""
        return Chunk(self._model, self._samples[:1], self._channels_last, self.view_seed)


def _view(images: Tensor, seed: int) -> Tensor:
    """A random crop of each image, at the image's size. One seed cuts all of a model's inputs alike."""
    draws = torch.rand(len(images), 4, generator=torch.Generator().manual_seed(seed), device="cpu")
    side, across, down, mirror = draws.to(images.device).unbind(1)
    side = _SMALLEST_CROP + (1 - _SMALLEST_CROP) * side
    none, slack = torch.zeros_like(side), 1 - side
    rows = [side.where(mirror < 0.5, -side), none, slack * (2 * across - 1), none, side, slack * (2 * down - 1)]
    grid = F.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), list(images.shape), align_corners=False)
    return F.grid_sample(images.float(), grid, padding_mode="border", align_corners=False).to(images.dtype)
