"""SSQL on CIFAR or other small images: ResNet-18 for 400 epochs, without labels.

accelerate launch recipes/ssql_cifar.py --data cifar10
accelerate launch recipes/ssql_cifar.py --data cifar10 --method moco --scheme float  # a plain baseline
"""

from dataclasses import replace

from fastbin.objectives.self_supervised import SelfSupervised
from fastbin.objectives.ssql import SSQL, Synergy
from fastbin.tasks.pretraining import PRETRAINING_DEMO, Pretraining, PretrainingConfig, for_trained_weights
from fastbin.training import Result, run_recipe

# From random weights. A pretrained --model gets the gentler settings of `for_trained_weights`.
DEFAULTS = PretrainingConfig(
    model="resnet18_cifar",
    scheme="ssql",
    method="simsiam",
    ssql=Synergy(weight_bits=(2, 3, 4, 5, 6, 7, 8), activation_bits=(4, 5, 6, 7, 8)),
    epochs=400,
    batch_size=512,
    optimizer="sgd",
    lr=0.05,
    weight_decay=5e-4,
    schedule="cosine",
    blur=False,
    eval_every=10,
)


def paper_defaults(chosen: PretrainingConfig) -> PretrainingConfig:
    if chosen.method == "moco":
        return replace(DEFAULTS, batch_size=256, lr=0.3, weight_decay=1e-4)
    if chosen.method == "simclr":
        return replace(DEFAULTS, lr=0.5, weight_decay=1e-4)
    return replace(DEFAULTS, batch_size=256, lr=0.025) if chosen.model == "resnet50_cifar" else DEFAULTS


def main(config: PretrainingConfig) -> Result:
    task = Pretraining(config)
    method, options = config.make_method(), config.objective_options()
    if config.is_ssql:
        return task.train(SSQL(task.model, method, config.ssql, config.seed, **options))
    return task.train(SelfSupervised(task.model, method, **options))


if __name__ == "__main__":
    run_recipe(main, DEFAULTS, PRETRAINING_DEMO, defaults_for=paper_defaults, fit_defaults=for_trained_weights)
