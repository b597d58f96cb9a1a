"""SSQL on CIFAR or other small images: ResNet-18 for 400 epochs, without labels.

accelerate launch recipes/ssql_cifar.py --data cifar10
accelerate launch recipes/ssql_cifar.py --data cifar10 --method moco --scheme float  # a plain baseline
"""

from dataclasses import replace

from fastbin.tasks.pretraining import PRETRAINING_DEMO, PretrainingConfig, pretrain
from fastbin.training import run_recipe

DEFAULTS = PretrainingConfig(
    model="resnet18_cifar", epochs=400, batch_size=512, lr=0.05, weight_decay=5e-4, blur=False, eval_every=10
)


def paper_defaults(chosen: PretrainingConfig) -> PretrainingConfig:
    if chosen.method == "moco":
        return replace(DEFAULTS, batch_size=256, lr=0.3, weight_decay=1e-4)
    if chosen.method == "simclr":
        return replace(DEFAULTS, lr=0.5, weight_decay=1e-4)
    return replace(DEFAULTS, batch_size=256, lr=0.025) if chosen.model == "resnet50_cifar" else DEFAULTS


if __name__ == "__main__":
    run_recipe(pretrain, DEFAULTS, PRETRAINING_DEMO, defaults_for=paper_defaults)
