"""Transfer a pretraining run to other data sets: linear and fine-tuned, at every bit width, in one table.

accelerate launch recipes/ssql_transfer.py --model runs/resnet50-ssql-1 --data paper
accelerate launch recipes/ssql_transfer.py --model runs/resnet50-ssql-1 --data flowers102,path/to/folder
"""

from fastbin.tasks.linear import LINEAR_DEMO
from fastbin.tasks.transfer import TransferConfig, transfer
from fastbin.training import run_recipe

if __name__ == "__main__":
    run_recipe(transfer, TransferConfig(), LINEAR_DEMO | {"finetune_epochs": 2})
