"""Running a model to get what the figures show."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from fastbin.data import Preprocessing, read_image
from fastbin.data.preprocessing import check_preprocessing_known
from fastbin.data.sources.folders import image_files
from fastbin.errors import FastbinError, unknown_choice
from fastbin.figures import predictions
from fastbin.figures.runs import short_names
from fastbin.layers import QuantLayer, quantized_layers, tap_inputs
from fastbin.loading import load
from fastbin.models.conversion.convert import plan_of
from fastbin.models.files.model_file import is_saved, read_model_file
from fastbin.tasks.dense.deeplab import Segmenter
from fastbin.tasks.detection.detector import Detector
from fastbin.tasks.downstream.model import DownstreamModel
from fastbin.tasks.outputs import Outputs
from fastbin.tasks.sweep import Sweep, setting_names
from fastbin.training import say
from fastbin.training.image_task import ImageConfig, ImageTask
from fastbin.training.sources import has_weights, open_source

MOST_IMAGES = 5000  # t-SNE takes minutes past this, and the similarity matrix has a cell for each pair
MOST_LAYERS = 200


def image_task(model: str, data: str | None, images: int, image_size: int | None) -> ImageTask:
    """The model in evaluation mode, with at most `images` validation images, balanced over the classes."""
    if not 4 <= images <= MOST_IMAGES:
        raise FastbinError(f"--images must be from 4 to {MOST_IMAGES:,}; got {images}.")
    if is_saved(model) and "task" in read_model_file(model).metadata:
        raise FastbinError(f"This figure is for classifiers and pretrained backbones, and {model} is neither.")
    task = ImageTask(
        ImageConfig(model=model, data=data, epochs=0, val_limit=images, image_size=image_size, batch_size=64)
    )
    if len(task.dataset.val or ()) < 4:
        raise FastbinError(f"{task.dataset.name} has fewer than 4 validation images.")
    task.model.to(task.process.device).eval()
    return task


def features_by_setting(task: ImageTask, settings: Sequence[str] | None) -> tuple[dict[str, Tensor], Tensor]:
    """What the classifier is given at each bit setting, and the labels. None is the model as it was saved."""
    model: Any = task.model

    def features(images: Tensor) -> Tensor:
        return model.forward_head(model.forward_features(images), pre_logits=True).float()

    if settings is None:
        vectors, labels = _outputs(task, features)
        return {plan_of(model).scheme.name: vectors}, labels
    sweep = Sweep(model, task, settings)
    if sweep.names != setting_names(settings):
        raise FastbinError(f"A {sweep.names[0]} model has no other bit widths. Leave out --bits.")
    vectors, labels = _outputs(task, lambda images: sweep.stacked(features, images))
    return dict(zip(sweep.names, vectors.unbind(1), strict=True)), labels


def binary_activations(task: ImageTask, layer: str | None) -> tuple[str, Tensor, Tensor]:
    """A binary layer's name (by default the last one), its inputs as -1 and +1, and the labels."""
    binary = {
        name: module
        for name, module in quantized_layers(task.model).items()
        if module.input_quantizer is not None and module.input_quantizer.spec.bits == 1
    }
    if not binary:
        raise FastbinError(f"{task.config.model} has no binary activations.")
    layer = layer or list(binary)[-1]
    if layer not in binary:
        raise unknown_choice("binary layer", layer, binary)
    quantizer = binary[layer].input_quantizer
    assert quantizer is not None

    def signs(images: Tensor) -> Tensor:
        with tap_inputs([binary[layer]]) as (inputs,):
            task.model(images)
        # The same for BBG, whose codes are 0 and 1.
        return (quantizer(inputs[0]) > 0).reshape(len(images), -1).to(torch.int8) * 2 - 1

    return layer, *_outputs(task, signs)


@torch.no_grad()
def layer_weights(model: str, patterns: Sequence[str]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The stored weights of the layers that match, and the quantized values of those that have some."""
    modules = open_source(model).eval().named_modules()
    if not has_weights(model):
        say(f"{model} is untrained: these are its random first weights.")
    layers = {name: module for name, module in modules if isinstance(module, nn.Conv2d | nn.Linear)}
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in layers):
            raise unknown_choice("layer", pattern, layers)
    chosen = {name: layers[name] for name in layers if any(fnmatchcase(name, pattern) for pattern in patterns)}
    if not 0 < len(chosen) <= MOST_LAYERS:
        raise FastbinError(f"{len(chosen)} layers are chosen. Choose 1 to {MOST_LAYERS} with --layers.")
    quantized = {
        name: layer.effective_weight(torch.float32)
        for name, layer in chosen.items()
        if isinstance(layer, QuantLayer) and layer.quantizes_weight
    }
    return {name: layer.weight for name, layer in chosen.items()}, quantized


@torch.no_grad()
def draw_predictions(run: Path, sources: Sequence[Path], count: int, threshold: float) -> Figure:
    """Boxes and masks, segments, depth or the likeliest classes, whichever the run was trained for."""
    files = _sampled_files(sources, count)
    model = load(run)
    bit_depth = (model.spec if isinstance(model, DownstreamModel) else Preprocessing.for_model(model)).bit_depth
    images = {name: read_image(file, bit_depth=bit_depth) for name, file in short_names(files).items()}
    if not isinstance(model, DownstreamModel):
        metadata = getattr(model, "metadata", {})
        if "task" in metadata:
            raise FastbinError(f"{run} is an ONNX graph for {metadata['task']}. Draw from its run or packed file.")
        if not metadata.get("classes"):
            raise FastbinError(f"{run} was saved without classes, so it has nothing to predict.")
        check_preprocessing_known(model, run)
        inputs = map(Preprocessing.for_model(model).read, dict.fromkeys(files))
        logits = model(torch.stack(list(inputs)))
        if logits.shape[1] != len(metadata["classes"]):
            raise FastbinError(f"{run} is a backbone without a classifier, so it has nothing to predict.")
        return predictions.draw_classes(images, logits.softmax(1), metadata["classes"])
    results = [model.predict([image])[0] for image in images.values()]
    if isinstance(model, Detector):
        return predictions.draw_detections(images, results, model.spec.classes, threshold)
    if isinstance(model, Segmenter):
        return predictions.draw_segments(images, results, model.spec.classes)
    return predictions.draw_depths(images, results)


def _outputs(task: ImageTask, network: Any) -> tuple[Tensor, Tensor]:
    assert task.dataset.val is not None
    rows = Outputs(network, task.eval_batches(task.dataset.val)).of_all_ranks(torch.device("cpu"))
    return rows["images"], rows["labels"]


def _sampled_files(sources: Sequence[Path], count: int) -> list[Path]:
    """Every file that is named, and `count` of each folder, spread evenly over it."""
    files = []
    for source in sources:
        found = image_files(source)
        taken = min(count, len(found)) if source.is_dir() else 1
        files += [found[place * len(found) // taken] for place in range(taken)]
    if not 1 <= len(files) <= predictions.MOST_PANELS:
        raise FastbinError(f"One picture takes 1 to {predictions.MOST_PANELS} images; got {len(files)}.")
    return files
