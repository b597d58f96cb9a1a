"""Fine-tune a pretraining or linear-evaluation run in float, then quantize it to every bit width.

accelerate launch recipes/ssql_finetune.py --model runs/linear --data cifar10
accelerate launch recipes/ssql_finetune.py --model runs/resnet50-ssql-1 --data imagenet --label-fraction 0.1
"""

from fastbin.tasks.finetune import FinetuneConfig, finetune_sweep
from fastbin.tasks.sweep import SWEEP
from fastbin.training import run_recipe
from fastbin.training.classification import DIGITS_DEMO

# The whole model is trained by cross-entropy, then calibrated once and scored at each setting.
DEFAULTS = FinetuneConfig(
    scheme="float",
    settings=SWEEP,
    calibration_images=1024,
    epochs=50,
    batch_size=256,
    optimizer="sgd",
    lr=0.001,
    weight_decay=1e-4,
    schedule="step",
    milestones=(0.6, 0.8),
)
DEMO = DIGITS_DEMO | {"model": "resnet20_cifar", "image_size": None, "crop": 1.0}

if __name__ == "__main__":
    run_recipe(finetune_sweep, DEFAULTS, DEMO)
