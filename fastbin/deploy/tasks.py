"""Exporting detection, segmentation and depth models, which take pixels from 0 to 255."""

import torch
from torch import Tensor, nn

from fastbin.deploy.check_inputs import Probe, Subject, is_blank, noise, probe_for
from fastbin.deploy.detector_graph import DetectorGraph, compare_with_detector
from fastbin.errors import FastbinError
from fastbin.models.examples import Arguments
from fastbin.models.files.model_file import ModelFile
from fastbin.tasks.dense.deeplab import DepthEstimator
from fastbin.tasks.detection.detector import Detector
from fastbin.tasks.downstream.files import with_heads
from fastbin.tasks.downstream.model import DownstreamModel

_DENSE_SIZE = 512  # for a model that was trained on images as they came
_GREY, _CONTRAST = 128, 56


def _images(model: DownstreamModel, example: Arguments | None) -> Tensor:
    """The example as a batch [N, 3, H, W] of floats, with noise for a blank one."""
    if example is None:
        side = model.spec.size if isinstance(model, Detector) else model.spec.image_size or _DENSE_SIZE
        example = Arguments((torch.zeros(1, 3, side, side),))
    images = next(iter(example.tensors()), torch.empty(0)).detach().to("cpu", torch.float32)
    images = images[None] if images.dim() == 3 else images
    if images.dim() != 4 or images.shape[1] != 3 or not images.numel():
        raise FastbinError(f"The example of a {model.task} model is RGB images, such as torch.zeros(1, 3, 480, 640).")
    if is_blank(images):
        return (_GREY + _CONTRAST * noise(images.shape, torch.Generator().manual_seed(0))).clamp(0, 255)
    return images


def task_subject(model: DownstreamModel, engine: nn.Module, example: Arguments | None) -> Subject:
    """Both as functions from a tensor to tensors of fixed shapes. A detector's take one image at a time."""
    images = _images(model, example)
    if not isinstance(model, Detector):
        name = "log_depth" if isinstance(model, DepthEstimator) else "logits"
        return Subject(model, engine, probe_for(model, Arguments((images,))), name)
    image = images[:1]
    compare_with_detector(graph := DetectorGraph(model, image), model, image)
    return Subject(graph, DetectorGraph(engine, image), Probe(Arguments((image,)), [False]))


def packed_subject(model: DownstreamModel, backbone: nn.Module, file: ModelFile, example: Arguments | None) -> Subject:
    """`task_subject` of the packed backbone with the file's heads."""
    with torch.random.fork_rng(devices=[]):  # the heads start from random weights
        return task_subject(model, with_heads(backbone, file), example)
