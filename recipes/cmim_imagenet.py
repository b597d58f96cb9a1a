"""CMIM on ImageNet, or on any class folders: a binary ResNet-18 for 100 epochs.

accelerate launch recipes/cmim_imagenet.py --data /datasets/imagenet
"""

from fastbin.objectives.cmim import CMIM
from fastbin.training import Result, run_recipe, say
from fastbin.training.classification import DIGITS_DEMO, Classification
from fastbin.training.cmim import CmimConfig, with_presets

DEFAULTS = CmimConfig(
    model="resnet18",
    scheme="irnet",
    epochs=100,
    batch_size=256,
    optimizer="sgd",
    lr=0.1,
    weight_decay=1e-4,
    schedule="cosine",
    cmim_weight=0.1,
    cmim_warmup=0.5,
    cmim_negatives=16384,
)
ONLY_WITH_PRESET_PAPER = {"cmim_weight": 0.8}


def main(config: CmimConfig) -> Result:
    task = Classification(config)
    if config.cmim_weight == 0:
        return task.train()
    objective = CMIM(task.model, task.example, **config.cmim_options(task.dataset), **task.supervised_options())
    say(str(objective.loss))
    return task.train(objective)


if __name__ == "__main__":
    demo = DIGITS_DEMO | {"epochs": 10}  # enough for ResNet-34 too
    run_recipe(main, DEFAULTS, demo, defaults_for=with_presets(DEFAULTS, ONLY_WITH_PRESET_PAPER))
