"""What the self-supervised recipes set up."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from safetensors.torch import save
from timm.models import ResNet
from torch import nn

from fastbin.data import notices, open_dataset
from fastbin.data.two_views import two_views
from fastbin.errors import FastbinError
from fastbin.models import open_model, quantize
from fastbin.models.precision import modules_of
from fastbin.objectives.self_supervised import SelfSupervised
from fastbin.objectives.ssql_loss import Synergy
from fastbin.objectives.ssql_methods import BYOL, Method, MoCo, SimCLR, SimSiam
from fastbin.schemes import get_scheme
from fastbin.tasks.monitor import KnnMonitor, NoWorse
from fastbin.training.folder import write_file
from fastbin.training.image_task import ImageConfig, ImageTask
from fastbin.training.loop import Result, train
from fastbin.training.processes import on_main, say
from fastbin.training.sources import has_weights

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

TRAINED_WEIGHTS: dict[str, Any] = {
    "method": "simclr",  # SimSiam collapses in a short run
    "temperature": 0.2,
    "anchor": 10.0,
    "optimizer": "adam",
    "lr": 1e-3,
    "relative_lr": True,
    "weight_decay": 0.0,
    "warmup_epochs": 0.5,
    "smallest_crop": 0.5,
}
TRAINED_STEPS, TRAINED_EPOCHS = 200, 30  # about so many steps, in at most so many epochs


@dataclass(frozen=True, kw_only=True)
class PretrainingConfig(ImageConfig):
    """Pretrain a backbone without labels."""

    scheme: str | None = "ssql"
    """ssql draws bit widths at each step. float is the plain method; pact-w4a4 and others fix the bits."""
    method: Literal["simsiam", "byol", "moco", "simclr"] = "simsiam"
    """The self-supervised method that SSQL stacks on."""
    ssql: Synergy = field(default_factory=Synergy)
    initialization: Literal["released", "timm"] = "released"
    """Of a ResNet's random convolutions: uniform, as in the authors' code, or timm's normal ones."""
    anchor: float = 0.0
    """Weight of a term that holds the features near those of the starting weights. 10 for a pretrained --model."""
    relative_lr: bool = False
    """Multiply --lr by the size of each backbone tensor, so that one rate suits any pretrained weights."""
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

    IF_ABSENT: ClassVar[dict[str, Any]] = ImageConfig.IF_ABSENT | {"initialization": "timm"}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_range("head_width", "predictor_width", "queue_size", low=1)
        self.require_range("neighbours", "monitor_images", low=1)
        self.require_range("encoder_momentum", low=0, high=1)
        self.require_range("smallest_crop", low=0.01, high=1)
        self.require_range("temperature", low=0.01)
        self.require_range("anchor", low=0)
        if not self.is_ssql and self.ssql != Synergy():
            raise FastbinError(f"The --ssql.* flags have no effect with --scheme {self.scheme}.")
        if self.method == "moco" and self.queue_size < self.batch_size:
            raise FastbinError(f"--queue-size {self.queue_size} is less than a batch of {self.batch_size}.")

    @property
    def is_ssql(self) -> bool:
        return str(self.scheme).lower() == "ssql"

    def objective_options(self) -> dict[str, Any]:
        """The keyword arguments that `SSQL` and `SelfSupervised` share."""
        return {name: getattr(self, name) for name in ("constant_predictor_lr", "relative_lr", "anchor")}

    def make_method(self) -> Method:
        """--method, with its heads, at these sizes."""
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


def for_trained_weights(defaults: PretrainingConfig, chosen: PretrainingConfig) -> PretrainingConfig:
    """`run_recipe`'s `fit_defaults`. The paper's settings are for random weights, and would undo trained ones."""
    if not has_weights(chosen.model):
        return defaults
    notices.logger.disabled = True  # the run opens the data again, and says it all then
    try:
        data = open_dataset(chosen.data, limit=chosen.limit, held_out=chosen.held_out, need_labels=False)
    finally:
        notices.logger.disabled = False
    images = max(round(len(data.train) * chosen.label_fraction), 1)
    batch_size = 32 if images < 2048 else 64 if images < 32_768 else 256
    in_force = batch_size if chosen.batch_size == defaults.batch_size else chosen.batch_size
    epochs = min(math.ceil(TRAINED_STEPS / max(images // in_force, 1)), TRAINED_EPOCHS)
    fitted: dict[str, Any] = {"batch_size": batch_size, "epochs": epochs, "eval_every": math.ceil(epochs / 2)}
    return replace(defaults, **TRAINED_WEIGHTS, **fitted, neighbours=min(defaults.neighbours, max(images // 16, 1)))


class Pretraining(ImageTask):
    """A backbone with no classifier, and batches of two views of each image. Labels are never trained on."""

    config: PretrainingConfig

    def __init__(self, config: PretrainingConfig) -> None:
        if config.method == "moco" and config.sync_batchnorm:
            raise FastbinError("MoCo normalises its keys in groups: add --no-sync-batchnorm.")
        redraws = config.initialization == "released" and not has_weights(config.model)
        # Learned steps start from the weights, so conversion has to follow the new draw.
        super().__init__(config, "float" if config.is_ssql or redraws else None, need_labels=False, num_classes=0)
        if min(config.batch_size, len(self.dataset.train)) < 2 * self.process.world_size:
            raise FastbinError("Pretraining compares images: each process needs at least 2 in a batch.")
        if redraws:
            _draw_as_released(self.model)
        if config.is_ssql:
            bits = f"weights {list(config.ssql.weight_bits)}, activations {list(config.ssql.activation_bits)}"
            say(f"SSQL on {config.method}: each step runs in float, then at bits drawn from {bits}.")
        elif redraws and config.scheme and not (scheme := get_scheme(config.scheme)).is_float:
            quantize(self.model, scheme, [1, 3, self.preprocessing.size, self.preprocessing.size])
            say(f"Converted to {scheme.name}.")
        views = two_views(blur=config.blur, smallest_area=config.smallest_crop, flip=self.dataset.mirror)
        self.batches = self.train_batches(views)

    def train(self, objective: SelfSupervised) -> Result:
        """Run the objective on `model`. The result's top1 and top5 are the k-NN monitor's."""
        config = self.config
        monitor = KnnMonitor(self, config.neighbours, config.monitor_images, config.is_ssql)
        final = NoWorse(monitor) if has_weights(config.model) and monitor.has_classes else None
        metadata = {"preprocessing": self.preprocessing.to_json()} | self.dataset.split_metadata
        result = train(config, objective, self.batches, monitor, metadata, final)
        objective.loss.warn_if_collapsed()
        on_main(lambda: save_backbone(result.folder))
        say(f"Plain timm weights: {result.folder / BACKBONE}")
        return result


def _draw_as_released(model: nn.Module) -> None:
    """PyTorch's uniform weights, in place of timm's normal ones. Of those, three in four round to 0 at 2 bits."""
    if isinstance(model, ResNet):
        for layer in modules_of(model, nn.Conv2d):
            layer.reset_parameters()


def save_backbone(run: Path) -> None:
    """Write a run's float weights for `timm.create_model(name, num_classes=0, checkpoint_path=...)`."""
    state = open_model(run, scheme="float").state_dict()
    write_file(run / BACKBONE, save({name: tensor.contiguous() for name, tensor in state.items()}))
