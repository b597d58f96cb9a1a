"""Fine-tuning a trained model on few images: a new head first, a gentle descent, and an end no worse than the start."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastbin.data import Augmentation, train_batches
from fastbin.layers import batched_weights, quantized_layers
from fastbin.models.conversion.plan import named_heads
from fastbin.models.examples import evaluating
from fastbin.models.precision import modules_of
from fastbin.objectives.base import ParameterGroup
from fastbin.objectives.supervised import Supervised
from fastbin.quantizers import Quantizer
from fastbin.training.image_task import ImageTask
from fastbin.training.processes import say

_HEAD_IMAGES, _MOST_VIEWS = 4096, 3
_HEAD_DECAY = 8.0  # on the summed loss, for features of unit deviation


def classifiers_of(model: nn.Module, classes: int) -> list[nn.Linear | nn.Conv2d]:
    """The layers that give the logits. Distilled transformers have two."""
    heads = [layer for layer in model.modules() if layer in named_heads(model)]
    return [layer for layer in heads if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == classes]


def fit_head(task: ImageTask, augmentation: Augmentation) -> None:
    """Set the classifier by logistic regression on the features of the training images, alike on every rank."""
    split, model = task.dataset.train.limit(_HEAD_IMAGES), task.model
    heads = [head for head in classifiers_of(model, len(task.dataset.classes)) if head.weight.shape[2:].numel() == 1]
    features: dict[nn.Module, list[Tensor]] = {head: [] for head in heads}
    labels, views = [], min(max(_HEAD_IMAGES // len(split), 1), _MOST_VIEWS)
    placement: dict[str, Any] = {"device": task.process.device, "workers": task.config.workers}

    def note(head: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].float() if isinstance(head, nn.Linear) else inputs[0].float().movedim(1, -1)
        features[head].append(x.reshape(len(x), -1, x.shape[-1]).mean(1))  # some heads come before the pooling

    with evaluating(model), batched_weights(model), ExitStack() as hooks:
        for head in heads:
            hooks.enter_context(head.register_forward_pre_hook(note))
        for view in range(views if heads else 0):
            shown = augmentation if view else Augmentation()
            batches = train_batches(split, task.preprocessing, shown, batch_size=min(len(split), 16), **placement)
            for batch in map(batches.prepare, batches.epoch(view)):
                model(batch["images"])
                labels.append(batch["labels"])
    for head in (head for head in heads if features[head]):
        weight, bias = _logistic_regression(torch.cat(features[head]), torch.cat(labels), head, len(split))
        with torch.no_grad():
            head.weight.copy_(weight.view_as(head.weight))
            if head.bias is not None:
                head.bias.copy_(bias)


def _logistic_regression(x: Tensor, labels: Tensor, head: nn.Linear | nn.Conv2d, images: int) -> tuple[Tensor, Tensor]:
    """The weight and the bias for features x, [views, features], of this many images."""
    mean = x.mean(0) * (head.bias is not None)
    deviation = (x - mean).square().mean().sqrt().clamp(min=1e-12)
    x = (x - mean) / deviation
    weight, bias = x.new_zeros(len(head.weight), x.shape[1]), x.new_zeros(len(head.weight))
    trained = [each.requires_grad_() for each in ([weight] if head.bias is None else [weight, bias])]
    optimizer = torch.optim.LBFGS(trained, max_iter=100, history_size=10, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = F.cross_entropy(F.linear(x, weight, bias), labels) + _HEAD_DECAY / (2 * images) * weight.square().sum()
        value.backward()
        return value

    optimizer.step(loss)
    weight = weight.detach() / deviation
    return weight, bias.detach() - weight @ mean


@torch.no_grad()
def adopt_fitted_weights(model: nn.Module) -> None:
    """Move calibration's changes into the weights, so that what training makes of them holds at any precision."""
    for layer in quantized_layers(model).values():
        fit, own = layer.fit, layer._parameters.get("weight")
        quantizer: Any = layer.weight_quantizer
        if fit is None or fit.weight_change is None or own is None or not fit.holds:
            continue
        if layer.in_own_shape(layer.latent_weight()).equal(own):  # and not a standardised form of it
            with evaluating(layer):
                before = quantizer.learned_step(layer.latent_weight())
                own.add_(layer.in_own_shape(fit.weight_change))
                fit.weight_change = None
                if fit.weight_anchor is not None:  # an untrained LSQ step follows the weights
                    fit.weight_anchor *= quantizer.learned_step(layer.latent_weight()) / before


class FineTuning(Supervised):
    """`Supervised`, with two ways to keep more of what the model knows.

    Args:
        backbone_rate: The share of the learning rate for the filters and quantizers of all but the classifier.
        freeze_norms: BatchNorm keeps its running statistics, and normalises by them.
    """

    def __init__(self, model: nn.Module, backbone_rate: float, freeze_norms: bool, **options: Any) -> None:
        super().__init__(model, **options)
        self.backbone_rate, self.freeze_norms = backbone_rate, freeze_norms

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for norm in modules_of(self.model, _BatchNorm) if self.freeze_norms else ():
            norm.eval()
        return self

    def parameter_groups(self) -> list[ParameterGroup]:
        if self.backbone_rate == 1:
            return []
        heads = {weight for head in named_heads(self.model) for weight in head.parameters(recurse=False)}
        steps = {weight for quantizer in modules_of(self.model, Quantizer) for weight in quantizer.parameters()}
        slow = [each for each in self.model.parameters() if each not in heads and (each.dim() > 1 or each in steps)]
        return [ParameterGroup(slow, self.backbone_rate)]


class BetterEnd:
    """A run's last evaluation, which goes back to the starting weights if they score higher. Make it before the run."""

    def __init__(self, model: nn.Module, evaluate: Callable[[], dict[str, Any]]) -> None:
        self.model, self.evaluate = model, evaluate
        with evaluating(model):
            self.start_score = evaluate()
        self.start = {key: tensor.to("cpu", copy=True) for key, tensor in model.state_dict().items()}
        say(f"Before training: top-1 {self.start_score['top1']:.2f}%.")

    def __call__(self) -> dict[str, Any]:
        score = self.evaluate()
        both = {"start_top1": self.start_score["top1"], "trained_top1": score["top1"]}
        if score["top1"] >= self.start_score["top1"]:
            return score | both
        say(f"Training ended at {score['top1']:.2f}%, below its start, so the starting weights are saved.")
        self.model.load_state_dict(self.start)
        return self.start_score | both
