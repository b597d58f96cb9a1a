"""Linear evaluation: a float classifier on a frozen backbone's features, at each setting of a sweep."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastbin.data import Augmentation, Batches
from fastbin.data.splits import SMALL_SIDE
from fastbin.errors import FastbinError
from fastbin.objectives.base import Objective, Scalars
from fastbin.objectives.self_supervised_loss import feature_count
from fastbin.tasks.any_width import Head
from fastbin.tasks.outputs import Outputs, ShuffledOutputs, plain_batches
from fastbin.tasks.sweep import Sweep, SweepConfig, report_sweeps
from fastbin.training import Result, on_main, train
from fastbin.training.config import Schedule
from fastbin.training.image_task import ImageTask

CACHE_BYTES = 8 << 30

LINEAR_DEMO: dict[str, Any] = {
    "model": "resnet20_cifar",
    "epochs": 20,
    "batch_size": 128,
    "optimizer": "sgd",
    "lr": 0.1,
    "crop": 1.0,
    "cache_features": True,
    "standardize": True,
}


@dataclass(frozen=True, kw_only=True)
class LinearConfig(SweepConfig):
    """Train a linear classifier on a frozen backbone, at every setting at once."""

    epochs: int = 100
    lr: float = 30.0
    weight_decay: float = 0.0
    schedule: Schedule = "step"
    eval_every: int = 10
    cache_features: bool = False
    """Run the backbone once, without augmentation, and train on the stored features. Far cheaper."""
    standardize: bool = False
    """Give each feature mean 0 and deviation 1, so that --lr 0.1 suits any backbone."""


def evaluation_augmentation(task: ImageTask) -> Augmentation:
    """A random resized crop, mild for small inputs, and a flip."""
    is_small = task.preprocessing.size <= SMALL_SIDE
    return Augmentation(area=(0.8 if is_small else 0.08, 1.0), flip=task.dataset.mirror)


class Heads(nn.Module):
    """A classifier for each setting, from (batch, settings, features) to (batch, settings, classes)."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, settings: int, features: int, classes: int) -> None:
        super().__init__()
        # Separate parameters from one start: LARS takes a step length from each tensor's norm.
        start = 0.01 * torch.randn(classes, features, generator=torch.Generator().manual_seed(0))
        self.weights = nn.ParameterList(start.clone() for _ in range(settings))
        self.biases = nn.ParameterList(torch.zeros(classes) for _ in range(settings))
        self.register_buffer("mean", torch.zeros(settings, features))
        self.register_buffer("deviation", torch.ones(settings, features))

    def standardize(self, sample: Tensor) -> None:
        """Take each feature's mean and deviation from `(images, settings, features)`."""
        deviation = sample.std(0, correction=0)
        self.mean.copy_(sample.mean(0))
        # A feature that is all but silent in the sample may not be so elsewhere.
        self.deviation.copy_(deviation.maximum(0.1 * deviation.mean(1, keepdim=True)).clamp(min=1e-6))

    def forward(self, features: Tensor) -> Tensor:
        weights, biases = torch.stack(list(self.weights)), torch.stack(list(self.biases))
        with torch.autocast(features.device.type, enabled=False):
            return torch.einsum("bsf,scf->bsc", (features - self.mean) / self.deviation, weights) + biases

    @torch.no_grad()
    def head(self, place: int, classifier: Any) -> Head:
        """The state that makes `classifier` the head of one setting, with the standardisation folded in."""
        weight = self.weights[place] / self.deviation[place]
        return {"weight": weight.view_as(classifier.weight), "bias": self.biases[place] - weight @ self.mean[place]}


class LinearProbes(Objective):
    """Only the heads are trained and checkpointed: the backbone stays outside, frozen, in the sweep."""

    model: Heads

    def __init__(self, sweep: Sweep, classes: int, takes_features: bool = False) -> None:
        super().__init__(Heads(len(sweep.names), feature_count(sweep.model), classes))
        self.sweep, self.takes_features = sweep, takes_features

    def features(self, images: Tensor) -> Tensor:
        """The frozen backbone's features, `(batch, settings, features)`."""
        backbone: Any = self.sweep.model
        return self.sweep.stacked(
            lambda x: backbone.forward_head(backbone.forward_features(x), pre_logits=True).flatten(1), images
        )

    def logits(self, inputs: Tensor) -> Tensor:
        """`(batch, settings, classes)` from images, or from their features if `takes_features`."""
        return self.model(inputs if self.takes_features else self.features(inputs))

    def forward(self, batch: dict[str, Any]) -> tuple[Tensor, Scalars]:
        logits, labels = self.logits(batch["images"]), batch["labels"]
        # A sum over the settings, so that each head learns as it would alone.
        loss = F.cross_entropy(logits.flatten(0, 1), labels.repeat_interleave(logits.shape[1])) * logits.shape[1]
        return loss, {"top1": 100 * (logits[:, 0].argmax(1) == labels).mean(dtype=torch.float32)}

    def save(self, path: Path, metadata: Mapping[str, Any]) -> None:
        first = self.sweep.names[0]
        _classifier(self.sweep.model).load_state_dict(self.heads()[first])
        self.sweep.save(first, path, metadata)

    def heads(self) -> dict[str, Head]:
        """Each setting's classifier."""
        classifier = _classifier(self.sweep.model)
        return {setting: self.model.head(place, classifier) for place, setting in enumerate(self.sweep.names)}


def linear_sweep(config: LinearConfig) -> Result:
    """A whole run: calibrate the backbone, train a head for each setting, and score them."""
    task = ImageTask(config)
    data = task.dataset
    assert data.val is not None
    _classifier(task.model)
    if config.cache_features:
        _check_cache_size(task, len(config.settings))
    sweep = Sweep(task.model, task, config.settings, config.calibration_images)
    probes = LinearProbes(sweep, len(data.classes), config.cache_features)
    if config.standardize:
        sample = plain_batches(task, data.train.limit(config.calibration_images))
        probes.model.standardize(Outputs(probes.features, sample).of_all_ranks(torch.device("cpu"))["images"])

    batches: Batches
    val_batches = task.eval_batches(data.val)
    if config.cache_features:
        batches = ShuffledOutputs(Outputs(probes.features, plain_batches(task, data.train)), task)
        val_batches = Outputs(probes.features, val_batches)
    else:
        batches = task.train_batches(evaluation_augmentation(task))
    result = train(config, probes, batches, lambda: sweep.score(probes.logits, val_batches), task.metadata)

    def publish() -> None:
        sweep.save_any_width(result.folder, probes.heads(), task.metadata)
        report_sweeps(result.folder, {"linear": result.metrics["sweep"]})

    on_main(publish)
    return result


def _classifier(model: Any) -> nn.Module:
    classifier = model.get_classifier()
    if not isinstance(classifier, nn.Linear | nn.Conv2d) or classifier.bias is None:
        raise FastbinError("Linear evaluation needs a model whose classifier is one linear layer with a bias.")
    return classifier


def _check_cache_size(task: ImageTask, settings: int) -> None:
    images = len(task.dataset.train) + len(task.dataset.val or ())
    size = 4 * images * settings * feature_count(task.model)
    if size > CACHE_BYTES:
        raise FastbinError(
            f"--cache-features would hold {size / 2**30:.1f} GiB, and the limit is {CACHE_BYTES >> 30}. "
            "Leave it out, or use fewer --settings or a --limit."
        )
