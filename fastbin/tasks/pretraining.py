"""What the self-supervised recipes set up."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from safetensors.torch import save

from fastbin.data.two_views import two_views
from fastbin.errors import FastbinError
from fastbin.models import open_model
from fastbin.objectives.self_supervised import SelfSupervised
from fastbin.objectives.ssql import SSQL, Synergy
from fastbin.objectives.ssql_methods import BYOL, Method, MoCo, SimCLR, SimSiam
from fastbin.tasks.monitor import KnnMonitor
from fastbin.training.folder import write_file
from fastbin.training.image_task import ImageConfig, ImageTask
from fastbin.training.loop import Evaluate, Result, train
from fastbin.training.processes import on_main, say

BACKBONE = "backbone.safetensors"

PRETRAINING_DEMO: dict[str, Any] = {
    "model": "resnet20_cifar",
    "epochs": 10,
    "batch_size": 64,
    "lr": 0.1,
    "head_width": 128,
    "predictor_width": 64,
    "queue_size": 512,
    "blur": False,
    "smallest_crop": 0.6,
    "eval_every": 5,
    "neighbours": 20,
}


@dataclass(frozen=True, kw_only=True)
class PretrainingConfig(ImageConfig):
    """Pretrain a backbone without labels."""

    scheme: str | None = "ssql"
    """ssql draws bit widths at each step. float is the plain method; pact-w4a4 and others fix the bits."""
    method: Literal["simsiam", "byol", "moco", "simclr"] = "simsiam"
    ssql: Synergy = field(default_factory=Synergy)
    head_width: int = 2048
    """Of the projector."""
    predictor_width: int = 2048
    """Of SimSiam's and BYOL's hidden layer."""
    constant_predictor_lr: bool = False
    """Keep the predictor out of the schedule, as SimSiam's own code does."""
    encoder_momentum: float | None = None
    """Of the averaged encoder. None is 0.99 for BYOL and 0.999 for MoCo."""
    temperature: float | None = None
    """None is 0.2 for MoCo and 0.5 for SimCLR."""
    queue_size: int = 4096
    """MoCo's negatives."""
    local_negatives: bool = False
    """SimCLR takes negatives from each process's own share of the batch, as the authors' code does."""
    smallest_crop: float = 0.2
    """Least share of an image's area in a view."""
    blur: bool = True
    """Blur half of the views."""
    neighbours: int = 200
    """How many vote in the k-NN monitor, which runs if the data has classes."""
    monitor_images: int = 50_000
    """Training images among which the monitor looks for neighbours."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_range("head_width", "predictor_width", "queue_size", low=1)
        self.require_range("neighbours", "monitor_images", low=1)
        self.require_range("encoder_momentum", low=0, high=1)
        self.require_range("smallest_crop", low=0.01, high=1)
        self.require_range("temperature", low=0.01)
        if not self.is_ssql and self.ssql != Synergy():
            raise FastbinError(f"The --ssql.* flags have no effect with --scheme {self.scheme}.")
        if self.method == "moco" and self.queue_size < self.batch_size:
            raise FastbinError(f"--queue-size {self.queue_size} is less than a batch of {self.batch_size}.")

    @property
    def is_ssql(self) -> bool:
        return str(self.scheme).lower() == "ssql"

    def make_method(self) -> Method:
        momentum: dict[str, Any] = {} if self.encoder_momentum is None else {"momentum": self.encoder_momentum}
        temperature: dict[str, Any] = {} if self.temperature is None else {"temperature": self.temperature}
        match self.method:
            case "simsiam":
                return SimSiam(self.head_width, self.predictor_width)
            case "byol":
                return BYOL(self.head_width, self.predictor_width, **momentum)
            case "moco":
                return MoCo(self.head_width, queue_size=self.queue_size, **momentum, **temperature)
            case "simclr":
                return SimCLR(self.head_width, all_ranks=not self.local_negatives, **temperature)


class Pretraining(ImageTask):
    """A backbone with no classifier, its objective, and batches of two views. Labels are never trained on."""

    config: PretrainingConfig

    def __init__(self, config: PretrainingConfig) -> None:
        if config.method == "moco" and config.sync_batchnorm:
            raise FastbinError("MoCo normalises its keys in groups: add --no-sync-batchnorm.")
        super().__init__(config, "float" if config.is_ssql else None, need_labels=False, num_classes=0)
        if min(config.batch_size, len(self.dataset.train)) < 2 * self.process.world_size:
            raise FastbinError("Pretraining compares images: each process needs at least 2 in a batch.")
        views = two_views(blur=config.blur, smallest_area=config.smallest_crop, flip=self.dataset.mirror)
        self.batches = self.train_batches(views)
        method, constant = config.make_method(), config.constant_predictor_lr
        self.objective = (
            SSQL(self.model, method, config.ssql, config.seed, constant)
            if config.is_ssql
            else SelfSupervised(self.model, method, constant)
        )
        if config.is_ssql:
            bits = f"weights {list(config.ssql.weight_bits)}, activations {list(config.ssql.activation_bits)}"
            say(f"SSQL on {config.method}: each step runs in float, then at bits drawn from {bits}.")

    def train(self, evaluate: Evaluate) -> Result:
        metadata = {"preprocessing": self.preprocessing.to_json()} | self.dataset.split_metadata
        result = train(self.config, self.objective, self.batches, evaluate, metadata)
        self.objective.loss.warn_if_collapsed()
        on_main(lambda: save_backbone(result.folder))
        say(f"Plain timm weights: {result.folder / BACKBONE}")
        return result


def save_backbone(run: Path) -> None:
    """Write a run's float weights for `timm.create_model(name, num_classes=0, checkpoint_path=...)`."""
    state = open_model(run, scheme="float").state_dict()
    write_file(run / BACKBONE, save({name: tensor.contiguous() for name, tensor in state.items()}))


def pretrain(config: PretrainingConfig) -> Result:
    """A whole pretraining run. Its top1 and top5 are the monitor's."""
    task = Pretraining(config)
    return task.train(KnnMonitor(task, config.neighbours, config.monitor_images, config.is_ssql))
