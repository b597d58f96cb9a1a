"""Object detection and instance masks: the transfer tasks of BBG (SSD) and SSQL (Faster and Mask R-CNN)."""

from dataclasses import dataclass

from fastbin.data.detection import open_detection
from fastbin.data.detection.loading import TrainingSample, evaluation_sample
from fastbin.tasks.detection.detector import Detector, DetectorName, saved_detector
from fastbin.tasks.detection.training import DetectionObjective, evaluate_detector
from fastbin.tasks.downstream.task import DEMO, DownstreamConfig, DownstreamTask
from fastbin.training import Result, run_recipe, say, start
from fastbin.training.config import OptimizerName
from fastbin.training.sources import earlier_runs


@dataclass(frozen=True, kw_only=True)
class DetectConfig(DownstreamConfig):
    """Train a detector on any backbone, and report AP50, AP75 and AP. Only the backbone is quantized."""

    data: str | None = None
    """A folder in the Pascal VOC or COCO layout. None runs a short demonstration."""
    detector: DetectorName | None = None
    """None is a saved run's, or ssd."""
    image_size: int | None = None
    """SSD's square side, or R-CNN's short side. None is a saved run's, or 300 and 800."""
    regions: int | None = None
    """R-CNN: regions trained on in each image; twice as many are scored. None is a saved run's, or 512."""
    region_size: int | None = None
    """R-CNN: the side that regions are pooled to. None is a saved run's, or 14 for C4 and 7 for FPN."""
    ssd_augmentation: bool = False
    """Add SSD's colour changes, zoom-out and crops to the flip. They need a long schedule."""
    epochs: int = 30
    """Length of the schedule. 0 only evaluates and saves."""
    optimizer: OptimizerName = "adamw"
    warmup_epochs: float = 0.3
    """Length of a linear rise of the learning rate."""
    eval_every: int = 5
    """Epochs between evaluations. The end of the run is always evaluated."""


def main(config: DetectConfig) -> Result:
    process = start(config)
    detector = config.detector or saved_detector(config.model) or "ssd"
    masks = detector == "mask-rcnn"
    dataset = open_detection(config.data, config.train_split, config.val_split, masks, earlier_runs(config))
    if dataset.skipped_boxes:
        say(f"Skipped {dataset.skipped_boxes:,} boxes with no area.")
    shape = {"detector": detector, "regions": config.regions, "region_size": config.region_size}
    task = DownstreamTask(config, process, Detector, dataset, evaluation_sample, **shape)
    return task.train(
        DetectionObjective(task.model),
        task.train_batches(TrainingSample.of(dataset, masks=masks, ssd_augmentation=config.ssd_augmentation)),
        lambda model: evaluate_detector(model, dataset, task.val_batches),
        skipped_boxes=dataset.skipped_boxes,
    )


if __name__ == "__main__":
    run_recipe(main, DetectConfig(), demo=DEMO | {"image_size": 64, "regions": 32})
