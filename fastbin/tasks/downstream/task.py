"""The flags, objective and loaders that the three downstream recipes share."""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic

from fastbin.data.bit_depth import bit_depth_to_train
from fastbin.data.dense import DenseDataset
from fastbin.data.detection import DetectionDataset
from fastbin.data.order import SequentialOrder, ShuffledOrder
from fastbin.data.paired import PairedBatches
from fastbin.data.paired_splits import with_bit_depth
from fastbin.data.preprocessing import UNSTATED_BIT_DEPTH
from fastbin.data.record import Earlier, Resumed
from fastbin.errors import FastbinError
from fastbin.figures.canvas import save_figure
from fastbin.figures.runs import bit_widths
from fastbin.layers import batched_weights
from fastbin.models import observe_ranges, quantize, set_bits
from fastbin.models.conversion.convert import plan_of
from fastbin.models.conversion.probe import evaluating
from fastbin.models.files.model_file import is_saved, read_model_file
from fastbin.models.precision import modules_of
from fastbin.objectives.base import Objective
from fastbin.objectives.ssql_loss import ssql_scheme
from fastbin.quantizers import RunningRange
from fastbin.tasks.any_width import bits_of
from fastbin.tasks.downstream.files import open_downstream
from fastbin.tasks.downstream.model import DownstreamModel, Model
from fastbin.tasks.sweep import PLOT, setting_names
from fastbin.training import Process, Result, TrainConfig, on_main, say, train
from fastbin.training.folder import MODEL
from fastbin.training.log import described
from fastbin.training.sources import earlier_runs, has_weights

Load = Callable[[Any], dict[str, Any]]
Metrics = dict[str, Any]

DEMO: dict[str, Any] = {
    "model": "resnet10t",
    "epochs": 5,
    "batch_size": 8,
    "lr": 2e-3,
    "schedule": "cosine",
    "warmup_epochs": 0.5,
    "eval_every": 5,
    "head_width": 64,
    "workers": 0,
}


@dataclass(frozen=True, kw_only=True)
class DownstreamConfig(TrainConfig):
    model: str = "resnet18.a1_in1k"
    """A timm name (a tag brings its weights) or a saved run. A run of this task brings its heads too."""
    scheme: str | None = None
    """How to quantize the backbone: float, bbg, w8a8, lsq-w4a4... None keeps a saved model's scheme."""
    train_split: str | None = None
    """None takes the layout's usual one."""
    val_split: str | None = None
    """The split that is scored. None takes the layout's usual one."""
    head_width: int | None = None
    """Channels of the float layers after the backbone. None is a saved run's, or 256."""
    freeze_backbone: bool | None = None
    """Train the heads alone. None does so only for segmentation and depth on a saved binary backbone."""
    sweep: tuple[str, ...] = ()
    """After training, also score the backbone quantized to each of these, such as w8a8 w5a5 w4a4."""
    calibration_images: int = 1024
    """Training images that set the activation ranges of a backbone that is quantized but not trained."""
    batch_size: int = 8
    """Images in one optimizer step, over all processes."""
    lr: float = 1e-3
    """Peak learning rate."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_range("calibration_images", low=1)
        if self.sweep:
            setting_names(self.sweep)


class DownstreamObjective(Objective):
    model: DownstreamModel

    # A frozen backbone skips the schemes' upkeep, which would rotate or clip its weights.
    def start_epoch(self, epoch: int, epochs: int) -> None:
        if not self.model.frozen:
            super().start_epoch(epoch, epochs)

    def after_step(self) -> None:
        if not self.model.frozen:
            super().after_step()

    def save(self, path: Path, metadata: Mapping[str, Any]) -> None:
        self.model.save(path, metadata)


def _require_same_classes(run: Path, classes: Sequence[str]) -> None:
    """Heads go on training only while each output keeps its meaning. A class may be renamed."""
    if not (run / MODEL).exists():
        return
    before = read_model_file(run / MODEL).metadata.get("head", {}).get("classes", classes)
    has_moved = any(old != new and old in classes for old, new in zip(before, classes, strict=False))
    if has_moved or len(before) != len(classes):
        changed = sorted(set(before) ^ set(classes))[:5] or "their order"
        raise FastbinError(
            f"Cannot resume {run}: its heads have {len(before)} classes and the data has {len(classes)}, differing in "
            f"{changed}. Either the data changed, or fastbin 0.1 misread it (white masks, resized edges, letter case, "
            f"comments in classes.txt). Start a run with --model {run} and a new --output, which keeps the backbone."
        )


class DownstreamTask(Generic[Model]):
    """Holds `model`, on its device and ready to train or evaluate, and makes this rank's loaders.

    Args:
        load_plain: Gives a sample's "images" as they are evaluated.
        choices: More fields of the model's spec; None leaves one as it was saved.
    """

    def __init__(
        self,
        config: DownstreamConfig,
        process: Process,
        kind: type[Model],
        dataset: DetectionDataset | DenseDataset,
        load_plain: Load,
        **choices: Any,
    ) -> None:
        self.config, self.process, self.dataset, self.load_plain = config, process, dataset, load_plain
        choices |= {
            "classes": dataset.classes,
            "image_size": config.image_size,
            "head_width": config.head_width,
        }
        earlier = earlier_runs(config)
        if isinstance(earlier, Resumed):
            _require_same_classes(earlier.folder, dataset.classes)
        self.model, has_heads = open_downstream(kind, config.model, config.scheme, choices)
        self._choose_bit_depth(earlier)
        load_plain(self.dataset.val[0])  # a fault of the whole split should not wait for the first evaluation
        if config.epochs == 0 and not has_heads:
            raise FastbinError(f"--epochs 0 only evaluates, and {config.model} has no heads trained for this data.")
        self.model.to(process.device)
        scheme = plan_of(self.model.backbone).scheme
        if config.sweep and not scheme.is_float:
            raise FastbinError(f"--sweep quantizes a float backbone, not a {scheme.name} one. Add --scheme float.")
        freeze = config.freeze_backbone
        if freeze is None:
            saved = read_model_file(config.model).plan.scheme if is_saved(config.model) else None
            freeze = isinstance(dataset, DenseDataset) and scheme.is_binary and scheme == saved
        if freeze:
            self.model.freeze_backbone()
        classes = f", {len(dataset.classes)} classes" if dataset.classes else ""
        say(f"{len(dataset.train):,} training and {len(dataset.val):,} evaluation images{classes}.")
        origin = "trained" if has_weights(config.model) else "random"
        say(f"{config.model}: {'frozen ' * freeze}{scheme.name} backbone, from {origin} weights.")
        # A backbone that is trained sets its ranges from its first batch.
        stays_as_it_is = freeze or config.epochs == 0 or config.max_steps == 0
        if stays_as_it_is and not all(running.is_calibrated for running in modules_of(self.model, RunningRange)):
            self._calibrate(self.model)
        self.val_batches = self._plain_batches(self.dataset.val, process.rank, process.world_size)

    def _choose_bit_depth(self, earlier: Earlier) -> None:
        """One scale of 16-bit files for the model and the data."""
        saved, measured = self.model.spec.bit_depth, self.dataset.val[0].bit_depth
        if isinstance(earlier, Resumed):
            bit_depth = earlier.metadata.get("bit_depth", UNSTATED_BIT_DEPTH)
        else:
            bit_depth = bit_depth_to_train(saved, measured) if self.config.epochs else saved or measured
        self.model.spec = replace(self.model.spec, bit_depth=bit_depth)
        self.dataset = with_bit_depth(self.dataset, bit_depth)

    def train_batches(self, load: Load, stack: bool = False) -> PairedBatches:
        config, process, samples = self.config, self.process, self.dataset.train
        order = ShuffledOrder(
            len(samples),
            config.batch_size,
            seed=config.seed,
            rank=process.rank,
            world_size=process.world_size,
        )
        return PairedBatches(samples, load, order, stack=stack, device=process.device, workers=config.workers)

    def train(
        self, objective: Objective, batches: PairedBatches, score: Callable[[Model], Metrics], **facts: Any
    ) -> Result:
        """Run the loop. `facts` about the data go into result.json."""

        def score_finally() -> Metrics:
            metrics = score(self.model)
            return metrics | facts | ({"sweep": self._sweep(metrics, score)} if self.config.sweep else {})

        metadata = self.dataset.split_metadata | {"bit_depth": self.model.spec.bit_depth}
        result = train(self.config, objective, batches, lambda: score(self.model), metadata, score_finally)
        if self.config.sweep:
            sweeps = {result.folder.name: result.metrics["sweep"]}
            on_main(lambda: save_figure(bit_widths(sweeps), result.folder / PLOT))
        return result

    def _sweep(self, in_float: Metrics, score: Callable[[Model], Metrics]) -> dict[str, Metrics]:
        """SSQL's post-training quantization, on a copy: the run's own model stays float."""
        model = deepcopy(self.model)
        quantize(model.backbone, ssql_scheme())
        self._calibrate(model)
        scores = {"float": in_float}
        for setting in setting_names(self.config.sweep):
            if bits := bits_of(setting):
                set_bits(model, *bits)
                with batched_weights(model):
                    scores[setting] = score(model)
                say(f"{setting}: {described(scores[setting])}")
        return scores

    def _calibrate(self, model: DownstreamModel) -> None:
        """Set the activation ranges from training images: the same ones on every rank."""
        samples = self.dataset.train[:: math.ceil(len(self.dataset.train) / self.config.calibration_images)]
        with evaluating(model), observe_ranges(model):
            for batch in self._plain_batches(samples).epoch(0):
                model.predict(batch["images"])
        say(f"Calibrated on {len(samples):,} training images.")

    def _plain_batches(self, samples: Sequence[Any], rank: int = 0, world_size: int = 1) -> PairedBatches:
        config, process = self.config, self.process
        share = max(config.batch_size // config.accumulate // process.world_size, 1)
        order = SequentialOrder(len(samples), share * world_size, rank=rank, world_size=world_size)
        return PairedBatches(samples, self.load_plain, order, device=process.device, workers=config.workers)
