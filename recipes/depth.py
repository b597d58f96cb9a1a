"""Depth from a single image with a DeepLab head: CMIM's transfer task."""

from dataclasses import dataclass

from fastbin.data.dense import open_depth
from fastbin.tasks.dense.deeplab import DepthEstimator
from fastbin.tasks.dense.training import DenseConfig, train_dense
from fastbin.tasks.downstream.task import DEMO
from fastbin.training import Result, run_recipe, start
from fastbin.training.sources import earlier_runs


@dataclass(frozen=True, kw_only=True)
class DepthConfig(DenseConfig):
    """Train a DeepLab head for depth on any backbone, and report log-RMSE."""

    data: str | None = None
    """NYUD-v2's folder, or one with SPLIT/images and SPLIT/depth. None runs a short demonstration."""
    depth_scale: float = 1000.0
    """Steps to the metre in integer depth maps: 1000 for millimetres, 256 for KITTI."""
    max_depth: float | None = None
    """Greater depths, in metres, count as missing."""


def main(config: DepthConfig) -> Result:
    process = start(config)
    dataset = open_depth(
        config.data, config.train_split, config.val_split, config.depth_scale, config.max_depth, earlier_runs(config)
    )
    return train_dense(config, process, DepthEstimator, dataset)


if __name__ == "__main__":
    run_recipe(main, DepthConfig(), demo=DEMO)
