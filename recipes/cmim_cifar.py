"""CMIM on CIFAR-10 or CIFAR-100: a binary ResNet-18 for 400 epochs.

accelerate launch recipes/cmim_cifar.py --data cifar100
"""

from fastbin.objectives.cmim import CMIM
from fastbin.training import Result, run_recipe, say
from fastbin.training.classification import DIGITS_DEMO, Classification
from fastbin.training.cmim import CmimConfig, with_presets

DEFAULTS = CmimConfig(
    model="resnet18_cifar",
    scheme="irnet",
    epochs=400,
    batch_size=256,
    optimizer="sgd",
    lr=0.1,
    weight_decay=1e-4,
    schedule="cosine",
    cmim_weight=0.1,
    cmim_warmup=0.5,
    cmim_negatives=4096,
    eval_every=10,
)
ONLY_WITH_PRESET_PAPER = {"cmim_weight": 1.6}


def main(config: CmimConfig) -> Result:
    task = Classification(config)
    if config.cmim_weight == 0:
        return task.train()
    objective = CMIM(task.model, task.example, **config.cmim_options(task.dataset), **task.supervised_options())
    say(str(objective.loss))
    return task.train(objective)


if __name__ == "__main__":
    run_recipe(main, DEFAULTS, DIGITS_DEMO, defaults_for=with_presets(DEFAULTS, ONLY_WITH_PRESET_PAPER))
