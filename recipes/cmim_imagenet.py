"""CMIM on ImageNet, or on any class folders: a binary ResNet-18 for 100 epochs.

accelerate launch recipes/cmim_imagenet.py --data /datasets/imagenet
"""

from fastbin.training.classification import DIGITS_DEMO
from fastbin.training.cmim import CmimConfig, run_cmim_recipe

DEFAULTS = CmimConfig(model="resnet18", scheme="irnet", epochs=100, batch_size=256, lr=0.1, cmim_negatives=16384)

if __name__ == "__main__":
    run_cmim_recipe(DEFAULTS, paper_weight=0.8, demo=DIGITS_DEMO | {"epochs": 10})  # enough for ResNet-34 too
