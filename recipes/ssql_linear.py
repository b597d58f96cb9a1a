"""Linear evaluation of a pretraining run at every bit width, on its own data or any other.

accelerate launch recipes/ssql_linear.py --model runs/resnet18_cifar-ssql-1 --data cifar10
"""

from dataclasses import replace

from fastbin.tasks.linear import LINEAR_DEMO, LinearConfig, linear_sweep
from fastbin.tasks.sweep import SWEEP
from fastbin.training import run_recipe

# The backbone is frozen and calibrated once. Each setting gets a float head, trained by cross-entropy.
DEFAULTS = LinearConfig(
    settings=SWEEP,
    calibration_images=1024,
    epochs=100,
    batch_size=256,
    optimizer="sgd",
    lr=30.0,
    weight_decay=0.0,
    schedule="step",
    milestones=(0.6, 0.8),
)


def paper_defaults(chosen: LinearConfig) -> LinearConfig:
    return replace(DEFAULTS, batch_size=512) if "cifar" in str(chosen.data).lower() else DEFAULTS


if __name__ == "__main__":
    run_recipe(linear_sweep, DEFAULTS, LINEAR_DEMO, defaults_for=paper_defaults)
