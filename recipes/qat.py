"""Quantization-aware training, or calibration alone, of any model with any scheme."""

from dataclasses import dataclass, replace

from fastbin.errors import FastbinError
from fastbin.models.files.model_file import is_saved, read_model_file
from fastbin.models.precision import modules_of
from fastbin.quantizers import RunningRange
from fastbin.schemes import Scheme, get_scheme
from fastbin.tasks.sweep import calibrate_on_training_set
from fastbin.training import Result, run_recipe, say
from fastbin.training.classification import DIGITS_DEMO, Classification, ClassificationConfig
from fastbin.training.sources import has_weights


@dataclass(frozen=True, kw_only=True)
class QatConfig(ClassificationConfig):
    """Train or fine-tune a quantized classifier. The defaults fine-tune a pretrained ResNet at 4 bits."""

    model: str = "resnet18.a1_in1k"
    scheme: str | None = "w4a4"
    """w4a4, lsq-w2a2, w4a32, reactnet, float... By default a saved quantized model keeps its own."""
    epochs: int = 90
    lr: float = 0.01
    overrides: tuple[str, ...] = ()
    """Other schemes for some layers, as PATTERN=SCHEME: 'layer1.*=w8a8' fc=w8a8. The last match wins."""
    real_weights: bool = False
    """Quantize the activations only, as in the first of ReActNet's two steps."""
    ptq: bool = False
    """Stop after calibration: evaluate and save without training."""
    calibration_images: int = 1024
    """Training images that set a trained model's activation ranges."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_range("calibration_images", low=1)


def saved_scheme(source: str) -> Scheme:
    return read_model_file(source).plan.scheme if is_saved(source) else get_scheme("float")


def defaults_for(flags: QatConfig) -> QatConfig:
    return QatConfig() if saved_scheme(flags.model).is_float else QatConfig(scheme=None)


def chosen_scheme(config: QatConfig) -> Scheme:
    scheme = get_scheme(config.scheme) if config.scheme else saved_scheme(config.model)
    overrides = dict(scheme.overrides)
    for override in config.overrides:
        pattern, _, name = override.rpartition("=")
        if not pattern:
            raise FastbinError(f"--overrides takes PATTERN=SCHEME, as in 'layer1.*=w8a8', not {override!r}.")
        overrides[pattern] = get_scheme(name).name
    scheme = replace(scheme, overrides=overrides)
    return replace(scheme, weight=None) if config.real_weights else scheme


def main(config: QatConfig) -> Result:
    task = Classification(replace(config, epochs=0) if config.ptq else config, chosen_scheme(config))
    if task.config.epochs == 0 and not task.knows_classes:
        raise FastbinError(
            f"{config.model} was not trained on the classes of {task.dataset.name}, so it would only guess. "
            "Give --model a tag (resnet18.a1_in1k) or a run on these classes, or train it."
        )
    ranges = modules_of(task.model, RunningRange)
    is_unset = has_weights(config.model) and not all(running.is_calibrated for running in ranges)
    if ranges and (config.ptq or is_unset):
        calibrate_on_training_set(task.model.to(task.process.device), task, config.calibration_images)
        say(f"Calibrated on {min(config.calibration_images, len(task.dataset.train)):,} training images.")
    return task.train()


if __name__ == "__main__":
    run_recipe(main, QatConfig(), demo=DIGITS_DEMO | {"model": "resnet18"}, defaults_for=defaults_for)
