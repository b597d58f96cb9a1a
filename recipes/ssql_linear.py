"""Linear evaluation of a pretraining run at every bit width, on its own data or any other.

accelerate launch recipes/ssql_linear.py --model runs/resnet18_cifar-ssql-1 --data cifar10
"""

from dataclasses import replace

from fastbin.tasks.linear import LINEAR_DEMO, LinearConfig, linear_sweep
from fastbin.training import run_recipe

DEFAULTS = LinearConfig()


def paper_defaults(chosen: LinearConfig) -> LinearConfig:
    return replace(DEFAULTS, batch_size=512) if "cifar" in str(chosen.data).lower() else DEFAULTS


if __name__ == "__main__":
    run_recipe(linear_sweep, DEFAULTS, LINEAR_DEMO, defaults_for=paper_defaults)
