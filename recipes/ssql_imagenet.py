"""SSQL on ImageNet or any folder of photographs: ResNet-50 for 100 epochs, without labels.

accelerate launch recipes/ssql_imagenet.py --data path/to/images
"""

from dataclasses import replace

from fastbin.tasks.pretraining import PRETRAINING_DEMO, PretrainingConfig, pretrain
from fastbin.training import run_recipe

DEFAULTS = PretrainingConfig(model="resnet50", epochs=100, batch_size=256, lr=0.05, weight_decay=1e-4, eval_every=5)


def paper_defaults(chosen: PretrainingConfig) -> PretrainingConfig:
    return replace(
        DEFAULTS,
        predictor_width=512 if chosen.model == "resnet50" else 2048,
        sync_batchnorm=chosen.method != "moco",
    )


if __name__ == "__main__":
    run_recipe(pretrain, DEFAULTS, PRETRAINING_DEMO, defaults_for=paper_defaults)
