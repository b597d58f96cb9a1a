"""The one training loop, its flags and its run folder."""

from fastbin.training.config import TrainConfig
from fastbin.training.loop import Result, train
from fastbin.training.processes import on_main, say
from fastbin.training.recipe import Process, run_recipe, start
from fastbin.training.step import TrainStep

__all__ = [
    "Process",
    "Result",
    "TrainConfig",
    "TrainStep",
    "on_main",
    "run_recipe",
    "say",
    "start",
    "train",
]
