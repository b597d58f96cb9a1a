"""Fine-tuning in float, followed by post-training quantization at each setting of a sweep."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from fastbin.objectives.supervised import Supervised
from fastbin.tasks.linear import evaluation_augmentation
from fastbin.tasks.sweep import Sweep, SweepConfig, report_sweeps
from fastbin.training import Result, on_main, say
from fastbin.training.classification import Classification, ClassificationConfig
from fastbin.training.config import Schedule


@dataclass(frozen=True, kw_only=True)
class FinetuneConfig(SweepConfig, ClassificationConfig):
    """Fine-tune in float, then calibrate and score every setting. --label-fraction 0.01 uses 1% of labels."""

    scheme: str | None = "float"
    """What is fine-tuned. The protocol is float."""
    epochs: int = 50
    lr: float = 0.001
    schedule: Schedule = "step"
    eval_every: int = 5


def finetune_sweep(config: FinetuneConfig) -> Result:
    """A whole run: fine-tune, calibrate, and score every setting."""
    task = Classification(config, augmentation=evaluation_augmentation)
    if config.label_fraction < 1 and task.knows_classes:
        task.model.reset_classifier(len(task.dataset.classes))  # type: ignore[operator]
        say("The classifier starts afresh: the saved one has seen more labels than --label-fraction allows.")
    objective = Supervised(task.model, **task.supervised_options())
    sweeps: list[Sweep] = []

    def score_sweep() -> dict[str, Any]:
        sweep = Sweep(deepcopy(objective.trained_model()), task, config.settings, config.calibration_images)
        sweeps.append(sweep)
        return sweep.score(lambda images: sweep.stacked(sweep.model, images), task.val_batches)

    result = task.train(objective, final_evaluate=score_sweep)

    def publish() -> None:
        sweeps[-1].save_any_width(result.folder, {}, task.metadata)
        report_sweeps(result.folder, {"fine-tuned": result.metrics["sweep"]})

    on_main(publish)
    return result
