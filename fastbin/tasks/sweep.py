"""One set of weights, calibrated once and scored at many bit widths."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastbin.calibration import calibrate
from fastbin.data import Batches
from fastbin.errors import FastbinError
from fastbin.figures.canvas import save_figure
from fastbin.figures.runs import bit_widths
from fastbin.layers import batched_weights
from fastbin.models import full_precision, open_model, quantize, save, set_bits
from fastbin.models.conversion.convert import plan_of
from fastbin.objectives.ssql_loss import ssql_scheme
from fastbin.tasks.any_width import ANY_WIDTH, Head, bits_of, save_any_width
from fastbin.tasks.outputs import Outputs, plain_batches
from fastbin.training.accuracy import evaluate_classifier
from fastbin.training.folder import reporting_write_errors, write_file
from fastbin.training.image_task import ImageConfig, ImageTask

SWEEP = ("float", "w8a8", "w6a6", "w5a5", "w4a4", "w3a3", "w2a8", "w2a4")
CALIBRATION_IMAGES = 1024
TABLE, PLOT = "sweep.md", "sweep.png"

Scores = dict[str, dict[str, Any]]


def setting_names(settings: Sequence[str]) -> tuple[str, ...]:
    """The settings in their usual spelling, each once."""
    if not settings:
        raise FastbinError("--settings needs at least one setting, such as float or w4a4.")
    bits = dict.fromkeys(map(bits_of, settings))
    return tuple("float" if pair is None else f"w{pair[0]}a{pair[1]}" for pair in bits)


@dataclass(frozen=True, kw_only=True)
class SweepConfig(ImageConfig):
    """Evaluate a backbone over a sweep of bit widths."""

    model: str = "resnet18.a1_in1k"
    """A pretraining run, another saved model, or a timm name."""
    crop: float | None = 0.875
    """Central share of an image that is evaluated."""
    settings: tuple[str, ...] = SWEEP
    """float, or weight and activation bits as w4a4 or 4w4a."""
    calibration_images: int = CALIBRATION_IMAGES
    """Training images that set the activation ranges."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_range("calibration_images", low=1)
        setting_names(self.settings)


def calibrate_on_training_set(model: nn.Module, task: ImageTask, images: int = CALIBRATION_IMAGES) -> None:
    """Set the activation ranges to the extremes over `images` training images, the same on every rank."""
    batches = plain_batches(task, task.dataset.train.limit(images), whole=True)
    calibrate(model, map(batches.prepare, batches.epoch(0)), method="minmax")


class Sweep:
    """Post-training quantization of `model`, in place. It is left on the device and in evaluation mode.

    A model with learned or binary quantizers (PACT, LSQ, IR-Net...) has one setting, its own scheme.
    """

    def __init__(
        self, model: nn.Module, task: ImageTask, settings: Sequence[str], images: int = CALIBRATION_IMAGES
    ) -> None:
        self.model = model.to(task.process.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        if not plan_of(model).layers:
            size = task.preprocessing.size
            quantize(model, ssql_scheme(), example=[1, 3, size, size])
        scheme = plan_of(model).scheme
        self.adjustable = all(spec and spec.kind == "minmax" for spec in (scheme.weight, scheme.activation))
        self.names = setting_names(settings) if self.adjustable else (scheme.name,)
        if self.adjustable:
            calibrate_on_training_set(model, task, images)

    @contextmanager
    def at(self, setting: str) -> Iterator[None]:
        """Run the model at a setting, such as "w4a4" or "float", inside."""
        if setting == "float":
            with full_precision(self.model):
                yield
            return
        if self.adjustable:
            set_bits(self.model, *bits_of(setting) or ())
        with batched_weights(self.model):
            yield

    @torch.no_grad()
    def stacked(self, network: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """What `network`, which runs the model, gives at each setting: (batch, settings, outputs)."""
        outputs = []
        for setting in self.names:
            with self.at(setting):
                outputs.append(network(images).float())
        return torch.stack(outputs, dim=1)

    def score(self, logits: Callable[[Tensor], Tensor], batches: Batches) -> dict[str, Any]:
        """The first setting's metrics, and under "sweep" those of all. Each batch is read once."""
        outputs = Outputs(logits, batches)
        scores = {
            setting: evaluate_classifier(lambda all_logits, place=place: all_logits[:, place], outputs)  # type: ignore[misc]
            for place, setting in enumerate(self.names)
        }
        curves = {f"top1_{setting}": scores[setting]["top1"] for setting in self.names[1:]}
        return scores[self.names[0]] | curves | {"sweep": scores}

    def save_any_width(self, run: Path, heads: Mapping[str, Head], metadata: Mapping[str, Any]) -> None:
        """Write the run's one file for every width, if the model has widths to choose."""
        if self.adjustable:
            with reporting_write_errors(run / ANY_WIDTH):
                save_any_width(self.model, heads, run / ANY_WIDTH, metadata)

    def save(self, setting: str, path: Path, metadata: Mapping[str, Any]) -> None:
        """Write a file that `fastbin.load` turns into the model at this setting."""
        with self.at(setting):
            save(self.model, path, dict(metadata))
        if setting == "float":
            save(open_model(path, scheme="float"), path, dict(metadata))


def sweep_table(rows: Mapping[str, Scores]) -> str:
    """Top-1 in Markdown, with a row for each sweep and a column for each setting."""
    settings = list(dict.fromkeys(setting for scores in rows.values() for setting in scores))
    lines = [["top-1, %", *settings], ["---", *["---:"] * len(settings)]]
    for label, scores in rows.items():
        cells = [f"{scores[setting]['top1']:.2f}" if setting in scores else "" for setting in settings]
        lines.append([re.sub(r"([\\`*_|<>\[\]&~$])", r"\\\1", " ".join(label.split())), *cells])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def report_sweeps(folder: Path, rows: Mapping[str, Scores]) -> None:
    """Print the table, and write it and its plot."""
    table = sweep_table(rows)
    write_file(folder / TABLE, table.encode())
    save_figure(bit_widths(rows, "top1"), folder / PLOT)
    print(f"\n{table}\nWritten to {folder / TABLE} and {PLOT}.", flush=True)
