"""Quantization-aware training, or calibration alone, of any model with any scheme."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from fastbin.calibration import calibrate
from fastbin.calibration.methods import Method
from fastbin.data import Augmentation, notices, open_dataset
from fastbin.errors import FastbinError
from fastbin.layers import QuantLayer, quantized_layers
from fastbin.models import full_precision
from fastbin.models.conversion.convert import with_overrides
from fastbin.models.files.model_file import is_saved, read_model_file
from fastbin.models.precision import modules_of
from fastbin.quantizers import RunningRange
from fastbin.schemes import Scheme, get_scheme
from fastbin.tasks.fine_tuning import BetterEnd, FineTuning, adopt_fitted_weights, classifiers_of, fit_head
from fastbin.tasks.outputs import plain_batches
from fastbin.training import Result, run_recipe, say
from fastbin.training.accuracy import evaluate_classifier
from fastbin.training.classification import DIGITS_DEMO, Classification, ClassificationConfig
from fastbin.training.image_task import ImageTask
from fastbin.training.sources import has_weights

FEW_IMAGES = 10_000
FEW_IMAGE_SETTINGS: dict[str, Any] = {
    "optimizer": "adamw",
    "lr": 1e-3,
    "backbone_rate": 0.1,
    "weight_decay": 0.0,
    "warmup_epochs": 0.5,
    "freeze_norms": True,
    "smallest_crop": 0.4,
}
FEW_IMAGE_STEPS, FEWEST_EPOCHS, MOST_EPOCHS = 150, 5, 20
SMALLEST_PRETRAINED_SIZE = 128


@dataclass(frozen=True, kw_only=True)
class QatConfig(ClassificationConfig):
    """Train or fine-tune a quantized classifier, by default a pretrained ResNet at 4 bits.

    From trained weights and under 10,000 images, the size, length and rates follow the data; config.json has them.
    """

    model: str = "resnet18.a1_in1k"
    scheme: str | None = "w4a4"
    """w4a4, lsq-w2a2, w4a32, reactnet, float... By default a saved quantized model keeps its own."""
    epochs: int = 90
    lr: float = 0.01
    overrides: tuple[str, ...] = ()
    """Other schemes for some layers, as PATTERN=SCHEME: 'layer1.*=w8a8' last=w8a8. The last match wins."""
    real_weights: bool = False
    """Quantize the activations only, as in the first of ReActNet's two steps."""
    ptq: bool = False
    """Stop after calibration: evaluate and save without training."""
    calibration: Method = "fit"
    """How a trained model starts: fitted to its float self, or with min-max ranges alone."""
    calibration_images: int = 1024
    """Training images for that."""
    fit_head: bool = True
    """Start a trained model's new classifier from a logistic regression on its features."""
    keep_better_start: bool = True
    """Save a trained model's starting weights if they score higher on validation than the last ones."""
    backbone_rate: float = 1.0
    """The share of --lr for all filters but the classifier's."""
    freeze_norms: bool = False
    """Keep BatchNorm's running statistics, and normalise by them in training too."""
    smallest_crop: float | None = None
    """Of a photo's area, in training. None is the data's usual one."""

    IF_ABSENT: ClassVar[dict[str, Any]] = ClassificationConfig.IF_ABSENT | {
        "calibration": "minmax",
        "fit_head": False,
        "keep_better_start": False,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_range("calibration_images", low=1)
        self.require_range("backbone_rate", low=0)
        self.require_range("smallest_crop", low=0.01, high=1)


def saved_scheme(source: str) -> Scheme:
    return read_model_file(source).plan.scheme if is_saved(source) else get_scheme("float")


def defaults_for(flags: QatConfig) -> QatConfig:
    return QatConfig() if saved_scheme(flags.model).is_float else QatConfig(scheme=None)


def chosen_scheme(config: QatConfig) -> Scheme:
    scheme = with_overrides(config.scheme or saved_scheme(config.model), list(config.overrides))
    return replace(scheme, weight=None) if config.real_weights else scheme


def keeps_features(config: QatConfig) -> bool:
    """Whether the model starts with useful features. With 1-bit layers it must learn them anew."""
    scheme = chosen_scheme(config)
    return has_weights(config.model) and not any(spec and spec.bits == 1 for spec in (scheme.weight, scheme.activation))


def for_few_images(defaults: QatConfig, chosen: QatConfig) -> QatConfig:
    """`run_recipe`'s `fit_defaults`. A long, fast schedule would lose what few images cannot teach again."""
    if chosen.data is None or not keeps_features(chosen):
        return defaults
    notices.logger.disabled = True  # the run opens the data again, and says it all then
    try:
        train = open_dataset(chosen.data, limit=chosen.limit, held_out=chosen.held_out).train
    finally:
        notices.logger.disabled = False
    images = max(round(len(train) * chosen.label_fraction), 1)
    if images >= FEW_IMAGES:
        return defaults
    batch_size = 16 if images < 2048 else 64
    in_force = batch_size if chosen.batch_size == defaults.batch_size else chosen.batch_size
    epochs = min(max(math.ceil(FEW_IMAGE_STEPS / max(images // in_force, 1)), FEWEST_EPOCHS), MOST_EPOCHS)
    size = SMALLEST_PRETRAINED_SIZE if train.small_size and not is_saved(chosen.model) else None
    fitted: dict[str, Any] = {"batch_size": min(batch_size, images), "epochs": epochs, "image_size": size}
    return replace(defaults, **FEW_IMAGE_SETTINGS, **fitted, eval_every=math.ceil(epochs / 4), log_every=10)


def augmentation_of(config: QatConfig, task: ImageTask) -> Augmentation:
    usual = task.dataset.augmentation(task.preprocessing.size)
    crops = usual.area is not None and config.smallest_crop is not None
    return replace(usual, area=(config.smallest_crop, 1.0)) if crops else usual  # type: ignore[arg-type]


def calibrate_start(config: QatConfig, task: Classification) -> None:
    """Calibrate a trained model that has no ranges yet, or that was trained at other widths."""
    layers, ranges = quantized_layers(task.model).values(), modules_of(task.model, RunningRange)
    is_unset = not all(running.is_calibrated for running in ranges)
    is_unfitted = config.calibration == "fit" and not all(x.is_trained or (x.fit and x.fit.holds) for x in layers)
    if not layers or not (config.ptq or (has_weights(config.model) and (is_unset or is_unfitted))):
        return
    split = task.dataset.train.limit(config.calibration_images)
    batches = plain_batches(task, split, whole=True)
    calibrate(task.model, map(batches.prepare, batches.epoch(0)), config.calibration)
    say(f"Calibrated on {len(split):,} training images.")


def main(config: QatConfig) -> Result:
    config = replace(config, epochs=0) if config.ptq else config
    task = Classification(config, chosen_scheme(config), partial(augmentation_of, config))
    if config.epochs == 0 and not task.knows_classes:
        raise FastbinError(
            f"{config.model} was not trained on the classes of {task.dataset.name}, so it would only guess. "
            "Give --model a tag (resnet18.a1_in1k) or a run on these classes, or train it."
        )
    model = task.model.to(task.process.device)
    needs_head = config.fit_head and keeps_features(config) and not task.knows_classes
    is_head_quantized = any(isinstance(head, QuantLayer) for head in classifiers_of(model, len(task.dataset.classes)))
    if needs_head and is_head_quantized:  # calibration rounds it, so it must come first
        with full_precision(model):
            fit_head(task, augmentation_of(config, task))
    calibrate_start(config, task)
    if needs_head and not is_head_quantized:
        fit_head(task, augmentation_of(config, task))
    if config.epochs == 0:
        return task.train()
    adopt_fitted_weights(model)
    objective = FineTuning(model, config.backbone_rate, config.freeze_norms, **task.supervised_options())
    trained = objective.trained_model()
    has_start = config.keep_better_start and keeps_features(config) and config.max_steps is None
    last = BetterEnd(trained, partial(evaluate_classifier, trained, task.val_batches)) if has_start else None
    return task.train(objective, last)


if __name__ == "__main__":
    demo = DIGITS_DEMO | {"model": "resnet18"}
    run_recipe(main, QatConfig(), demo=demo, defaults_for=defaults_for, fit_defaults=for_few_images)
