"""Semantic segmentation with a DeepLab head: CMIM's transfer task."""

from dataclasses import dataclass

from fastbin.data.dense import open_segmentation
from fastbin.tasks.dense.deeplab import Segmenter
from fastbin.tasks.dense.training import DenseConfig, train_dense
from fastbin.tasks.downstream.task import DEMO
from fastbin.training import Result, run_recipe, start
from fastbin.training.sources import earlier_runs


@dataclass(frozen=True, kw_only=True)
class SegmentConfig(DenseConfig):
    """Train a DeepLab head for segmentation on any backbone, and report mIoU."""

    data: str | None = None
    """NYUD-v2's folder, or one with SPLIT/images and SPLIT/masks. None runs a short demonstration."""
    void_label: int | None = 255
    """The mask value that is neither trained on nor scored. CamVid's is 11. Among grey levels, 255 is a class."""


def main(config: SegmentConfig) -> Result:
    process = start(config)
    dataset = open_segmentation(
        config.data, config.train_split, config.val_split, config.void_label, earlier_runs(config)
    )
    return train_dense(config, process, Segmenter, dataset)


if __name__ == "__main__":
    run_recipe(main, SegmentConfig(), demo=DEMO)
