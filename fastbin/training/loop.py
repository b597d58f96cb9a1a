"""The one training loop."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn
from uuid import uuid4

import torch
from accelerate import Accelerator

from fastbin.data.batches import Batch, Batches
from fastbin.errors import FastbinError
from fastbin.layers import quantized_layers
from fastbin.models import Diagnostics
from fastbin.models.files.model_file import IMAGE_RECORD
from fastbin.models.files.released import keep_float_as_saved
from fastbin.objectives import ranks
from fastbin.objectives.base import Objective
from fastbin.ops import choices
from fastbin.ops.backend import use_backend, without_tf32
from fastbin.training.checkpoint import read_checkpoint, restore, write_checkpoint
from fastbin.training.config import TrainConfig
from fastbin.training.curves import draw_curves
from fastbin.training.divergence import first_bad_layer, first_bad_state
from fastbin.training.folder import (
    CHECKPOINT,
    MODEL,
    RESULT,
    claim_folder,
    reporting_write_errors,
    write_json,
)
from fastbin.training.log import Log, check_trackers, described
from fastbin.training.optimizers import lr_factor, set_lr
from fastbin.training.processes import create_accelerator, highest, on_main, reseed, say, share_routes
from fastbin.training.signals import Stopped, StopRequest
from fastbin.training.step import TrainStep, batch_length
from fastbin.training.window import Window

Evaluate = Callable[[], dict[str, Any]]

_CHECKPOINT_SHARE = 0.05  # of the run's time, at most, for checkpoints at the end of epochs
_PUBLISH_SECONDS = 60  # between refreshes of the model file and the curves


@dataclass(frozen=True)
class Result:
    """A finished run's folder and scores."""

    folder: Path
    metrics: dict[str, Any]
    """The content of result.json."""


def train(
    config: TrainConfig,
    objective: Objective,
    batches: Batches,
    evaluate: Evaluate,
    metadata: Mapping[str, Any] | None = None,
    final_evaluate: Evaluate | None = None,
) -> Result:
    """Train, evaluate, and fill the run folder.

    `evaluate` runs on all ranks, in eval mode, without gradients or autocast, and returns JSON values.
    `final_evaluate` takes its place for result.json. `metadata` goes into the model file.
    A stop signal ends the process, with SystemExit, once the checkpoint is written.
    """
    check_trackers(config)
    if len(batches) == 0:
        raise FastbinError(f"{batches.samples} training samples do not fill a batch of {config.batch_size}.")
    accelerator = create_accelerator(config.find_unused_parameters)
    with use_backend(config.backend), ExitStack() as resources:
        run = _Run(config, objective, batches, metadata or {}, accelerator, resources)
        run.train(evaluate)
        return run.finish(final_evaluate or evaluate)


class _Run:
    def __init__(
        self,
        config: TrainConfig,
        objective: Objective,
        batches: Batches,
        metadata: Mapping[str, Any],
        accelerator: Accelerator,
        resources: ExitStack,
    ) -> None:
        self.config, self.objective, self.batches, self.metadata = config, objective, batches, metadata
        self.device = accelerator.device
        self.folder = on_main(lambda: resources.enter_context(claim_folder(self.config)))
        path = self.folder / CHECKPOINT
        saved = on_main(lambda: read_checkpoint(path) if path.exists() else None)
        if saved is not None:
            keep_float_as_saved(objective, saved["objective"])
            choices.adopt(saved["position"].get("routes", {}))
            if config.precision == "auto" and self.device.type == "cpu" and not saved["position"].get("autocast"):
                config = replace(config, precision="fp32")  # a run keeps its precision on a CPU that has another
        self.train_step = TrainStep(objective, batches.prepare, config, self.device, accelerator)
        self.shared_routes = 0
        self.steps = config.epochs * len(batches)
        self.last_step = self.steps if config.max_steps is None else min(self.steps, config.max_steps)
        self.saved_step: int | None = None
        position = self._restore(saved)
        self.step: int = position["step"]
        self.run_id: str = position["run_id"]
        self.started = time.monotonic() - position["seconds"]
        self.saved_at = self.published_at = time.monotonic()
        self.saving_seconds = 0.0
        self.window = Window(self.device)
        self.diagnostics: dict[str, float] = {}
        self.log: Log | None = None
        say(
            f"Run folder {self.folder}: {self.steps:,} steps on {ranks.world_size()} x {self.device.type}, "
            f"{str(self.train_step.dtype).removeprefix('torch.')}."
        )
        if accelerator.is_main_process:
            log = Log(self.config, self.folder, self.run_id, self.step, self.steps, position["log_size"])
            self.log = resources.enter_context(closing(log))

    def train(self, evaluate: Evaluate) -> None:
        # Of several ranks none may leave a wait alone: they stop together, between steps.
        alone = ranks.world_size() == 1
        with StopRequest() as stop:
            with suppress(Stopped):
                while self.step < self.last_step:
                    if self.step and self.step % (len(self.batches) * self.config.eval_every) == 0:
                        with stop.interruptible(alone):
                            self._evaluate(evaluate)
                    if self.saved_step == self.step and self._due(self.published_at, _PUBLISH_SECONDS):
                        self._publish()
                    self._train_epoch(stop, alone)
                    # Saving comes before evaluation, which may be long, or fail.
                    if self._due(self.saved_at, self.saving_seconds / _CHECKPOINT_SHARE):
                        self._checkpoint()
            self._checkpoint()
            self._obey(stop)

    def finish(self, evaluate: Evaluate) -> Result:
        metrics = self._evaluate(evaluate) | {
            "step": self.step,
            "epoch": round(self.step / len(self.batches), 4),
            "finished": self.step == self.steps,
            "seconds": round(time.monotonic() - self.started, 1),
        }
        self._publish()
        on_main(lambda: write_json(self.folder / RESULT, metrics))
        say(f"Saved {self.folder / MODEL}: {described(metrics)}")
        return Result(self.folder, metrics)

    def _train_epoch(self, stop: StopRequest, alone: bool) -> None:
        epoch, start = divmod(self.step, len(self.batches))
        source = self.batches.epoch(epoch, start)
        for position in range(start, min(len(self.batches), start + self.last_step - self.step)):
            self.window.fetching()
            with stop.interruptible(alone):
                batch = next(source)
            self.window.stepping()
            if position == 0:
                reseed(self.device, self.config.seed, epoch)
                self.objective.start_epoch(epoch, self.config.epochs)
            self._take_step(batch, diagnose=position == 0)
            if self.log:
                self.log.advance(epoch + 1)
            if self.step % self.config.log_every == 0:
                self._flush()
            self._obey(stop)
        self._flush()

    def _start_step(self) -> None:
        reseed(self.device, self.config.seed, self.step, ranks.rank())
        set_lr(self.train_step.optimizer, lr_factor(self.config, self.step, self.steps))
        self.objective.start_step(self.step, self.steps)

    def _take_step(self, batch: Batch, diagnose: bool) -> None:
        self._start_step()
        if diagnose and quantized_layers(self.objective.model):
            diagnostics = Diagnostics(self.objective.model)
            diagnostics.read()  # the codes that this step's flips are counted from
            with diagnostics.watch():
                scalars = self.train_step(batch, eager=True)
            self.diagnostics = diagnostics.read()
        else:
            scalars = self.train_step(batch)
        self.window.stepped(scalars, batch_length(batch) * ranks.world_size())
        self.step += 1

    def _obey(self, stop: StopRequest) -> None:
        """Checkpoint if it is time, and exit if any rank was told to."""
        overdue = time.monotonic() - self.saved_at >= 60 * self.config.checkpoint_minutes
        signal, overdue_anywhere, new_routes = highest(stop.signal, overdue, choices.count() > self.shared_routes)
        if new_routes:
            share_routes()
            self.shared_routes = choices.count()
        if signal or overdue_anywhere:
            self._checkpoint()
        if signal:
            say(f"Stopped at step {self.step}. To continue, add: --resume --output {self.folder}")
            raise SystemExit(128 + signal)

    def _due(self, since: float, seconds: float) -> bool:
        return on_main(lambda: time.monotonic() - since >= seconds)

    def _flush(self) -> None:
        if not len(self.window):
            return
        if halted := self.window.halted_steps():
            self.step -= halted
            batch = next(iter(self.batches.epoch(*divmod(self.step, len(self.batches)))))
            self._start_step()
            self._fail(self.step + 1, first_bad_layer(self.train_step, batch))
        lr = self.config.lr * lr_factor(self.config, self.step - 1, self.steps)
        self._write("train", self.window.take_means() | {"lr": lr} | self.diagnostics)
        self.diagnostics = {}

    def _fail(self, step: int, where: str) -> NoReturn:
        kept = "No checkpoint was written"
        if self.saved_step is not None:
            kept = f"The checkpoint of step {self.saved_step} is kept"
        raise FastbinError(
            f"Training stopped being finite at step {step}, first in {where}. {kept}. "
            "Try a lower --lr, or add --warmup-epochs or --clip-grad."
        )

    def _write(self, split: str, metrics: dict[str, Any]) -> None:
        epoch = self.step / len(self.batches)
        on_main(lambda: self.log.write(split, self.step, epoch, metrics) if self.log else None)

    def _evaluate(self, evaluate: Evaluate) -> dict[str, Any]:
        if self.train_step.graph:
            self.train_step.graph.make_room()
        reseed(self.device, self.config.seed)
        self.objective.eval()
        with torch.no_grad(), without_tf32():
            metrics = evaluate()
        self.objective.train()
        if skipped := len(getattr(self.batches, "skipped", ())):
            metrics = metrics | {"skipped_images": skipped}
        self._write("val", metrics)
        return metrics

    def _checkpoint(self) -> None:
        self._flush()
        if self.saved_step == self.step:
            return
        began = time.monotonic()
        if where := first_bad_state(self.objective):
            self._fail(self.step, where)
        on_main(self._write_checkpoint)
        self.saved_step, self.saved_at = self.step, time.monotonic()
        self.saving_seconds = self.saved_at - began

    def _write_checkpoint(self) -> None:
        assert self.log
        position = {
            "step": self.step,
            "run_id": self.run_id,
            "seconds": time.monotonic() - self.started,
            "log_size": self.log.size_to_keep(),
            "data": self._data_size(),
            "metadata": dict(self.metadata),
            "routes": choices.snapshot(),
            "autocast": self.train_step.dtype != torch.float32,
        }
        write_checkpoint(self.folder / CHECKPOINT, self.train_step, position)
        (self.folder / RESULT).unlink(missing_ok=True)  # left by --max-steps, and now out of date

    def _restore(self, content: dict[str, Any] | None) -> dict[str, Any]:
        if content is None:
            if self.config.resume:
                say(f"{self.folder} has no checkpoint yet: starting from the first step.")
            return {"step": 0, "run_id": uuid4().hex, "seconds": 0.0, "log_size": 0}
        position = content["position"]
        if position["data"] != self._data_size():
            raise FastbinError(
                f"Cannot resume {self.folder}: the training data had {position['data']}, "
                f"and now has {self._data_size()}."
            )
        saved = position.get("metadata", {})
        # The record follows the files' contents, and a damaged file may be mended between the parts of a run.
        if changed := [key for key in saved if key != IMAGE_RECORD and self.metadata.get(key) != saved[key]]:
            raise FastbinError(
                f"Cannot resume {self.folder}: the data has changed its {changed[0]}. "
                "Put renamed or moved images back as they were."
            )
        restore(self.train_step, content)
        self.saved_step = position["step"]
        say(f"Resuming from step {self.saved_step}.")
        return position

    def _data_size(self) -> str:
        return f"{self.batches.samples} samples in {len(self.batches)} batches"

    def _publish(self) -> None:
        def write() -> None:
            with reporting_write_errors(self.folder / MODEL):
                self.objective.save(self.folder / MODEL, self.metadata)
            draw_curves(self.folder)

        on_main(write)
        self.published_at = time.monotonic()
