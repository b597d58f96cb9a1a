"""The flags that every recipe takes."""

import json
import math
import os
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from fastbin.errors import FastbinError
from fastbin.ops.backend import Backend

OptimizerName = Literal["sgd", "adam", "adamw", "lars"]
Schedule = Literal["cosine", "linear", "step", "constant"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """Train a model."""

    model: str = "resnet18"
    """A timm name (a tag such as resnet18.a1_in1k brings its weights), or a saved run or model file."""
    scheme: str | None = None
    """How to quantize: float, irnet, bbg, w4a4, lsq-w4a4... None keeps a saved model's scheme."""
    data: str | None = None
    """A folder or a data set's name. None runs a short demonstration."""
    output: Path | None = None
    """The run folder. None makes a new one under runs/."""
    epochs: int = 100
    """Length of the schedule. 0 only evaluates and saves."""
    batch_size: int = 256
    """Images in one optimizer step, over all processes."""
    image_size: int | None = None
    """Side of the input in pixels. None suits the data and the model."""
    optimizer: OptimizerName = "sgd"
    """adamw decays the weights apart from the gradient; lars suits large batches."""
    lr: float = 0.1
    """Peak learning rate."""
    momentum: float = 0.9
    """For sgd and lars."""
    weight_decay: float = 1e-4
    """On all parameters but learned steps, clipping levels and gates."""
    decay_vectors: bool = True
    """Apply weight decay to biases and normalisation gains too."""
    schedule: Schedule = "cosine"
    """How the learning rate falls, step by step."""
    milestones: tuple[float, ...] = (0.6, 0.8)
    """Fractions of the run at which the step schedule divides the learning rate by 10."""
    drop_every: int | None = None
    """In place of the milestones, divide by 10 every this many steps."""
    warmup_epochs: float = 0.0
    """Length of a linear rise of the learning rate."""
    clip_grad: float | None = None
    """Largest norm of the whole gradient."""
    accumulate: int = 1
    """Pass each batch through the model in this many parts, to save memory."""
    precision: Precision = "auto"
    """auto: the launcher's --mixed_precision, else bf16 where the GPU or CPU has it, else fp32."""
    backend: Backend = "auto"
    """auto: the fastest route measured on this machine. triton: the kernels. torch: their references."""
    cuda_graph: bool = True
    """Replay each step as one CUDA graph, in a single process."""
    sync_batchnorm: bool = False
    """Take BatchNorm's statistics over all GPUs."""
    find_unused_parameters: bool = False
    """With several processes, allow parameters that get no gradient."""
    seed: int = 0
    """Of the first weights, the data order and all random draws."""
    workers: int | None = None
    """Data workers in each process. None suits the machine."""
    max_steps: int | None = None
    """Stop at this step, checkpoint and evaluate. The schedule stays as it is."""
    resume: bool = False
    """Continue from the checkpoint in --output."""
    eval_every: int = 1
    """Epochs between evaluations. The end of the run is always evaluated."""
    log_every: int = 50
    """Steps between rows of metrics.jsonl."""
    checkpoint_minutes: float = 10.0
    """Longest time between checkpoints."""
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Where else to send the metrics."""
    plugin: tuple[str, ...] = ()
    """Modules or .py files to import first, which register your own surrogates, quantizers, schemes or blocks."""

    FREE_ON_RESUME: ClassVar[frozenset[str]] = frozenset(
        {"output", "resume", "max_steps", "workers", "cuda_graph", "find_unused_parameters"}
        | {"eval_every", "log_every", "checkpoint_minutes", "trackers", "plugin"}
    )
    """Fields that leave the trained model as it is, and so may differ when a run is resumed."""
    IF_ABSENT: ClassVar[dict[str, Any]] = {}
    """What a field means in a config.json that is older than the field, where that is not the class's default."""

    def __post_init__(self) -> None:
        if self.output is not None:  # shells leave the ~ of --output=~/run as it is
            object.__setattr__(self, "output", Path(self.output).expanduser())
        self.require_range("epochs", "lr", "weight_decay", "warmup_epochs", "checkpoint_minutes", low=0)
        self.require_range("seed", "workers", "max_steps", low=0)
        self.require_range("batch_size", "image_size", "accumulate", "eval_every", "log_every", low=1)
        self.require_range("drop_every", low=1)
        self.require_range("momentum", "milestones", low=0, high=1)
        if self.clip_grad is not None and not self.clip_grad > 0:
            raise FastbinError(f"--clip-grad must be above 0, not {self.clip_grad}.")

    def require_range(self, *names: str, low: float, high: float = math.inf) -> None:
        """Refuse values of these fields that are outside [low, high] or not finite. None passes."""
        for field in names:
            given = getattr(self, field)
            for value in given if isinstance(given, tuple) else (given,):
                if value is not None and not (low <= value <= high and math.isfinite(value)):
                    limits = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                    raise FastbinError(f"{flag(field)} must be {limits}, not {value}.")

    def to_json(self) -> dict[str, Any]:
        """Every setting, as config.json holds it."""
        return _as_json(asdict(self))

    def differences(self, saved: dict[str, Any]) -> list[str]:
        """One line for each setting that would make this a different run from the saved one."""
        before, now = _flattened(self._absent_from(saved) | saved), _flattened(self.to_json())
        return [
            f"{flag(name)} was {before.get(name, 'absent')}, is now {now.get(name, 'absent')}"
            for name in before | now
            if name not in self.FREE_ON_RESUME and _meant(name, before.get(name)) != _meant(name, now.get(name))
        ]

    def continuing(self, saved: dict[str, Any]) -> Self:
        """The defaults for resuming a run whose config.json holds `saved`.

        They are these, or that run's own settings if an earlier release, with other defaults, began it.
        """
        absent = self._absent_from(saved)
        if not absent or not saved.keys() <= vars(self).keys():
            return self
        return _with_json(self, {k: v for k, v in (absent | saved).items() if k not in self.FREE_ON_RESUME})

    def _absent_from(self, saved: dict[str, Any]) -> dict[str, Any]:
        """The fields that a saved config.json lacks, at the values with which that run behaved as it did."""
        defaults = {field.name: field.default for field in fields(self) if field.name not in saved}
        return _as_json({name: self.IF_ABSENT.get(name, default) for name, default in defaults.items()})


def _as_json(settings: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(settings, default=str))


def _with_json(config: Any, settings: dict[str, Any]) -> Any:
    """A dataclass with these fields replaced by values that were read from JSON."""

    def typed(name: str, value: Any) -> Any:
        if isinstance(value, dict) and is_dataclass(getattr(config, name)):
            return _with_json(getattr(config, name), value)
        return tuple(value) if isinstance(value, list) else value

    return replace(config, **{name: typed(name, value) for name, value in settings.items()})


def flag(field: str) -> str:
    """A field's name on the command line."""
    return "--" + field.replace("_", "-")


def _meant(name: str, value: Any) -> Any:
    """The same for every spelling of a path."""
    if name not in ("data", "model", "teacher") or not isinstance(value, str):
        return value
    path = os.path.expanduser(value)
    return os.path.realpath(path) if os.path.exists(path) else os.path.normpath(path)


def _flattened(settings: dict[str, Any]) -> dict[str, Any]:
    flat = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat.update({f"{name}.{inner}": item for inner, item in _flattened(value).items()})
        else:
            flat[name] = value
    return flat
