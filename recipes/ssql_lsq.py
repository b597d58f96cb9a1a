"""Quantization-aware training with learned step sizes, from a linear-evaluation or pretraining run.

accelerate launch recipes/ssql_lsq.py --model runs/linear --data path/to/imagenet --scheme lsq-w3a3
"""

from fastbin.recipes.qat import QatConfig, main
from fastbin.training import run_recipe
from fastbin.training.classification import DIGITS_DEMO

# Plain LSQ, without qat's head starts, so that the score compares the pretraining alone.
DEFAULTS = QatConfig(
    scheme="lsq-w4a4",
    epochs=90,
    lr=0.01,
    schedule="cosine",
    calibration="minmax",
    fit_head=False,
    keep_better_start=False,
)

if __name__ == "__main__":
    run_recipe(main, DEFAULTS, DIGITS_DEMO | {"model": "resnet20_cifar", "image_size": None})
