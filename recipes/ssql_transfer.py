"""Transfer a pretraining run to other data sets: linear and fine-tuned, at every bit width, in one table.

accelerate launch recipes/ssql_transfer.py --model runs/resnet50-ssql-1 --data paper
accelerate launch recipes/ssql_transfer.py --model runs/resnet50-ssql-1 --data flowers102,path/to/folder
"""

from fastbin.tasks.linear import LINEAR_DEMO
from fastbin.tasks.transfer import TransferConfig, transfer
from fastbin.training import run_recipe

# On each data set, ssql_linear.py's protocol and then ssql_finetune.py's, which starts from the float head.
DEFAULTS = TransferConfig(epochs=100, batch_size=256, lr=30.0, schedule="step", finetune_epochs=50, finetune_lr=0.001)

if __name__ == "__main__":
    run_recipe(transfer, DEFAULTS, LINEAR_DEMO | {"finetune_epochs": 2})
