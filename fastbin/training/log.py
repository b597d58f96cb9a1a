"""What a run reports: metrics.jsonl, the trackers and the terminal."""

import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fastbin.errors import FastbinError
from fastbin.training.config import TrainConfig
from fastbin.training.folder import METRICS, finite_or_null, reporting_write_errors
from fastbin.training.processes import create_accelerator, say

_BAR = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}, {remaining} left{postfix}]"


def check_trackers(config: TrainConfig) -> None:
    """Raise if a tracker's package is not installed."""
    for tracker in config.trackers:
        if find_spec(tracker) is None:
            raise FastbinError(f"--trackers {tracker} needs its package: pip install {tracker}")


def numbers_in(metrics: dict[str, Any]) -> dict[str, float]:
    """The metrics that are single numbers."""
    return {name: value for name, value in metrics.items() if isinstance(value, int | float)}


def described(metrics: dict[str, Any]) -> str:
    """The numbers on one line. A top-5 of 100, as any model has with five classes, says nothing."""
    return ", ".join(
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in numbers_in(metrics).items()
        if (name, value) != ("top5", 100)
    )


class Log:
    """Kept by the first rank. It starts from the `size` in bytes that the checkpoint at `step` recorded."""

    def __init__(self, config: TrainConfig, folder: Path, run_id: str, step: int, steps: int, size: int) -> None:
        self._path = folder / METRICS
        self._epochs = config.epochs
        with reporting_write_errors(self._path):
            self._path.touch()
            self._size_to_keep = min(size, self._path.stat().st_size)
            os.truncate(self._path, self._size_to_keep)
        self._trackers = []
        if config.trackers:
            accelerator = create_accelerator(log_with=list(config.trackers), project_dir=str(folder))
            settings = {
                name: value if isinstance(value, int | float) else str(value)
                for name, value in config.to_json().items()
            }
            options = {
                "tensorboard": {"purge_step": step + 1},
                "wandb": {"id": run_id, "resume": "allow", "name": folder.name, "dir": str(folder)},
            }
            accelerator.init_trackers(os.environ.get("WANDB_PROJECT", "fastbin"), settings, options)
            self._trackers = accelerator.trackers
        # Launchers pipe stderr, so stdout tells whether somebody is watching.
        pause = 0.2 if sys.stdout.isatty() else 10
        self._bar = tqdm(
            total=steps,
            initial=step,
            disable=step == steps,
            bar_format=_BAR,
            mininterval=pause,
            smoothing=0,
            leave=False,
        )

    def size_to_keep(self) -> int:
        """Flush the log, and return its length in bytes up to the last training row, for the checkpoint."""
        with reporting_write_errors(self._path), self._path.open("ab") as file:
            os.fsync(file.fileno())
        return self._size_to_keep

    def advance(self, epoch: int) -> None:
        """Move the progress bar by one step."""
        self._bar.set_description_str(f"epoch {epoch}/{self._epochs}", refresh=False)
        self._bar.update()

    def write(self, split: str, step: int, epoch: float, metrics: dict[str, Any]) -> None:
        """Add a "train" or "val" row to metrics.jsonl, the trackers and the terminal."""
        row = {"split": split, "step": step, "epoch": round(epoch, 4), **metrics}
        with reporting_write_errors(self._path), self._path.open("a") as file:
            file.write(json.dumps(finite_or_null(row)) + "\n")
        for tracker in self._trackers:
            tracker.log({f"{split}/{name}": value for name, value in numbers_in(metrics).items()}, step=step)
        if split == "train":
            self._size_to_keep = self._path.stat().st_size
            wait = metrics["data_wait_seconds"] / (metrics["data_wait_seconds"] + metrics["step_seconds"])
            self._bar.set_postfix_str(
                f"{metrics['images_per_second']:,.0f} images/s, data wait {wait:.0%}, loss {metrics['loss']:.4g}",
                refresh=False,
            )
        else:
            say(f"epoch {epoch:.4g}/{self._epochs}: {described(metrics)}")

    def close(self) -> None:
        self._bar.close()
        for tracker in self._trackers:
            tracker.finish()
