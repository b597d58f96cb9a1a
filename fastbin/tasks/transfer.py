"""Linear evaluation and fine-tuning of one backbone on several data sets, gathered in one table."""

import re
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from fastbin.data import open_dataset
from fastbin.errors import FastbinError
from fastbin.tasks.finetune import FinetuneConfig, finetune_sweep
from fastbin.tasks.linear import LinearConfig, linear_sweep
from fastbin.tasks.sweep import Scores, SweepConfig, report_sweeps
from fastbin.training import on_main, start
from fastbin.training.folder import RUNS

PAPER_SETS = ("cifar10", "cifar100", "flowers102", "food101", "pets", "dtd", "caltech101", "aircraft")


@dataclass(frozen=True, kw_only=True)
class TransferConfig(LinearConfig):
    """On each data set, train linear heads (which the flags describe), then fine-tune from the float one."""

    data: str | None = None
    """Names or class folders, separated by commas. `paper` stands for the paper's eight."""
    finetune_epochs: int = FinetuneConfig.epochs
    """0 leaves fine-tuning out."""
    finetune_lr: float = FinetuneConfig.lr

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_range("finetune_epochs", "finetune_lr", low=0)

    def sources(self) -> dict[str, str]:
        """Each data set by the name of its folder in the output."""
        data = self.data or "digits"
        listed = [data] if Path(data).exists() else [source.strip() for source in data.split(",")]
        named: dict[str, str] = {}
        for source in (name for entry in listed if entry for name in (PAPER_SETS if entry == "paper" else [entry])):
            name = re.sub(r"[^\w.]+", "-", Path(source).resolve().name)
            if named.setdefault(name, source) != source:
                raise FastbinError(f"{named[name]} and {source} would share the output folder {name}.")
        if not named:
            raise FastbinError("--data lists no data set.")
        return named


def transfer(config: TransferConfig) -> dict[str, Scores]:
    """Evaluate on each data set, and return each table row's scores by setting.

    Each stage is a run folder of its own, so `--resume` takes up the first that did not finish.
    """
    root = config.output or RUNS / f"transfer-{Path(config.model).name}"
    sources = config.sources()
    start(replace(config, output=root))
    for source in sources.values():  # a typo in the last name must not surface hours later
        on_main(lambda source=source: open_dataset(source).name)  # type: ignore[misc]
    rows = {}
    for name, source in sources.items():
        place: dict[str, Any] = {"data": source, "output": root / name / "linear"}
        linear = linear_sweep(LinearConfig(**_settings(config, LinearConfig) | place))
        rows[f"{name}, linear"] = linear.metrics["sweep"]
        if config.finetune_epochs:
            own: dict[str, Any] = {
                "model": str(linear.folder),
                "scheme": FinetuneConfig.scheme,
                "data": source,
                "output": root / name / "finetune",
                "epochs": config.finetune_epochs,
                "optimizer": FinetuneConfig.optimizer,
                "lr": config.finetune_lr,
                "weight_decay": FinetuneConfig.weight_decay,
            }
            if linear.metrics["finished"]:
                tuned = finetune_sweep(FinetuneConfig(**_settings(config, SweepConfig) | own))
                rows[f"{name}, fine-tuned"] = tuned.metrics["sweep"]
    on_main(lambda: report_sweeps(root, rows))
    return rows


def _settings(config: TransferConfig, kind: type[SweepConfig]) -> dict[str, Any]:
    return {field.name: getattr(config, field.name) for field in fields(kind)}
