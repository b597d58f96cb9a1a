"""Linear evaluation on ImageNet at every bit width, with SimSiam's LARS schedule.

accelerate launch recipes/ssql_linear_imagenet.py --model runs/resnet50-ssql-1 --data path/to/imagenet
"""

from dataclasses import replace

from fastbin.tasks.linear import LINEAR_DEMO, LinearConfig, linear_sweep
from fastbin.training import run_recipe

DEFAULTS = LinearConfig(epochs=90, batch_size=1024, optimizer="lars", lr=0.4, schedule="cosine")


def paper_defaults(chosen: LinearConfig) -> LinearConfig:
    return replace(DEFAULTS, lr=0.1 * chosen.batch_size / 256)


if __name__ == "__main__":
    run_recipe(linear_sweep, DEFAULTS, LINEAR_DEMO, defaults_for=paper_defaults)
