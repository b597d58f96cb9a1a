"""Fine-tune a pretraining or linear-evaluation run in float, then quantize it to every bit width.

accelerate launch recipes/ssql_finetune.py --model runs/linear --data cifar10
accelerate launch recipes/ssql_finetune.py --model runs/resnet50-ssql-1 --data imagenet --label-fraction 0.1
"""

from fastbin.tasks.finetune import FinetuneConfig, finetune_sweep
from fastbin.training import run_recipe
from fastbin.training.classification import DIGITS_DEMO

DEMO = DIGITS_DEMO | {"model": "resnet20_cifar", "image_size": None, "crop": 1.0}

if __name__ == "__main__":
    run_recipe(finetune_sweep, FinetuneConfig(), DEMO)
