"""Linear evaluation on ImageNet at every bit width, with SimSiam's LARS schedule.

accelerate launch recipes/ssql_linear_imagenet.py --model runs/resnet50-ssql-1 --data path/to/imagenet
"""

from dataclasses import replace

from fastbin.tasks.linear import LINEAR_DEMO, LinearConfig, linear_sweep
from fastbin.tasks.sweep import SWEEP
from fastbin.training import run_recipe

# The backbone is frozen and calibrated once. Each setting gets a float head, trained by cross-entropy.
DEFAULTS = LinearConfig(
    settings=SWEEP,
    calibration_images=1024,
    epochs=90,
    batch_size=1024,
    optimizer="lars",
    lr=0.4,
    weight_decay=0.0,
    schedule="cosine",
)


def paper_defaults(chosen: LinearConfig) -> LinearConfig:
    return replace(DEFAULTS, lr=0.1 * chosen.batch_size / 256)


if __name__ == "__main__":
    run_recipe(linear_sweep, DEFAULTS, LINEAR_DEMO, defaults_for=paper_defaults)
