"""A binary ResNet-18 on CIFAR from the parts that measured best: train a float teacher, then distil from it.

accelerate launch recipes/best_cifar.py --data cifar100

The parts were compared in short runs on held-out images (bench/accuracy.md). The full schedule has not been run.
"""

from dataclasses import dataclass, replace
from itertools import count

from fastbin.errors import FastbinError
from fastbin.schemes import get_scheme
from fastbin.training import Result, on_main, run_recipe, say, start
from fastbin.training.classification import DIGITS_DEMO, Classification, ClassificationConfig
from fastbin.training.config import OptimizerName, Schedule
from fastbin.training.folder import RUNS


@dataclass(frozen=True, kw_only=True)
class BestConfig(ClassificationConfig):
    """Train a binary network by distillation. Without --teacher, one is first trained in OUTPUT/teacher."""

    model: str = "resnet18_cifar"
    scheme: str = "reactnet"
    epochs: int = 400
    optimizer: OptimizerName = "adam"
    lr: float = 1e-2
    weight_decay: float = 0.0
    schedule: Schedule = "linear"
    eval_every: int = 10
    teacher_share: float = 0.5
    """Length of the teacher's training, as a share of --epochs."""
    teacher_lr: float = 0.1
    """The teacher is the same model in float, trained by SGD."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_range("teacher_share", "teacher_lr", low=0)

    @property
    def has_teacher(self) -> bool:
        return True


def train_teacher(config: BestConfig) -> Result:
    assert config.output is not None
    teacher = replace(
        config,
        output=config.output / "teacher",
        scheme="float",
        epochs=max(round(config.teacher_share * config.epochs), 1),
        label_weight=1.0,
        optimizer="sgd",
        lr=config.teacher_lr,
        weight_decay=5e-4,
        schedule="cosine",
    )
    say(f"First the teacher. If it is stopped, continue both stages with: --resume --output {config.output}")
    return Classification(teacher).train()


def main(config: BestConfig) -> Result:
    if config.teacher is not None:
        return Classification(config).train()
    if config.output is None and config.resume:
        raise FastbinError("--resume needs the --output folder that holds the teacher.")
    # The student's mistakes should not wait for the teacher's training.
    get_scheme(config.scheme)
    start(replace(config, teacher=str(config.output / "teacher") if config.output else None))
    folders = (RUNS / f"best-cifar-{number}" for number in count(1))
    output = config.output or on_main(lambda: next(folder for folder in folders if not folder.exists()))
    taught = train_teacher(replace(config, output=output))
    if not taught.metrics["finished"]:
        say("--max-steps stopped the teacher, so the student was not started.")
        return taught
    return Classification(replace(config, output=output, teacher=str(taught.folder))).train()


if __name__ == "__main__":
    run_recipe(
        main, BestConfig(), demo=DIGITS_DEMO | {"model": "resnet20_cifar", "image_size": 16, "lr": BestConfig.lr}
    )
