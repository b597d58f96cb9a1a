"""CMIM on CIFAR-10 or CIFAR-100: a binary ResNet-18 for 400 epochs.

accelerate launch recipes/cmim_cifar.py --data cifar100
"""

from fastbin.training.cmim import CmimConfig, run_cmim_recipe

DEFAULTS = CmimConfig(model="resnet18_cifar", scheme="irnet", epochs=400, batch_size=256, lr=0.1, eval_every=10)

if __name__ == "__main__":
    run_cmim_recipe(DEFAULTS, paper_weight=1.6)
