"""SSQL on ImageNet or any folder of photographs: ResNet-50 for 100 epochs, without labels.

accelerate launch recipes/ssql_imagenet.py --data path/to/images
"""

from dataclasses import replace

from fastbin.objectives.self_supervised import SelfSupervised
from fastbin.objectives.ssql import SSQL, Synergy
from fastbin.tasks.pretraining import PRETRAINING_DEMO, Pretraining, PretrainingConfig, for_trained_weights
from fastbin.training import Result, run_recipe

# From random weights. A pretrained --model gets the gentler settings of `for_trained_weights`.
DEFAULTS = PretrainingConfig(
    model="resnet50",
    scheme="ssql",
    method="simsiam",
    ssql=Synergy(weight_bits=(2, 3, 4, 5, 6, 7, 8), activation_bits=(4, 5, 6, 7, 8)),
    epochs=100,
    batch_size=256,
    optimizer="sgd",
    lr=0.05,
    weight_decay=1e-4,
    schedule="cosine",
    predictor_width=512,
    sync_batchnorm=True,
    blur=True,
    eval_every=5,
)


def paper_defaults(chosen: PretrainingConfig) -> PretrainingConfig:
    return replace(
        DEFAULTS,
        predictor_width=512 if chosen.model == "resnet50" else 2048,
        sync_batchnorm=chosen.method != "moco",
    )


def main(config: PretrainingConfig) -> Result:
    task = Pretraining(config)
    method, options = config.make_method(), config.objective_options()
    if config.is_ssql:
        return task.train(SSQL(task.model, method, config.ssql, config.seed, **options))
    return task.train(SelfSupervised(task.model, method, **options))


if __name__ == "__main__":
    run_recipe(main, DEFAULTS, PRETRAINING_DEMO, defaults_for=paper_defaults, fit_defaults=for_trained_weights)
