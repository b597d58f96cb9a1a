"""BBG, Balanced Binary Neural Networks with Gated Residual (arXiv 1909.12117), on ImageNet.

accelerate launch recipes/bbg_imagenet.py --data /datasets/imagenet
"""

from fastbin.objectives.supervised import Supervised
from fastbin.training import Result, run_recipe
from fastbin.training.bbg import BbgConfig
from fastbin.training.classification import DIGITS_DEMO, Classification

DEFAULTS = BbgConfig(
    model="resnet18",
    scheme="bbg",
    balance=True,
    gate="gated",
    epochs=256,
    batch_size=512,
    optimizer="adam",
    lr=1e-3,
    weight_decay=0.0,
    schedule="linear",
    label_smoothing=0.1,
)


def main(config: BbgConfig) -> Result:
    task = Classification(config, config.switched_scheme())
    return task.train(Supervised(task.model, **task.supervised_options()))


if __name__ == "__main__":
    run_recipe(main, DEFAULTS, DIGITS_DEMO)
