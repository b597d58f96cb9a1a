"""BBG, Balanced Binary Neural Networks with Gated Residual (arXiv 1909.12117), on CIFAR."""

from fastbin.recipes.bbg_imagenet import BbgConfig, main
from fastbin.training import run_recipe
from fastbin.training.classification import DIGITS_DEMO

DEFAULTS = BbgConfig(model="resnet20_cifar", epochs=400, batch_size=128, lr=1e-2)

if __name__ == "__main__":
    run_recipe(main, DEFAULTS, demo=DIGITS_DEMO | {"image_size": 16, "lr": DEFAULTS.lr})
