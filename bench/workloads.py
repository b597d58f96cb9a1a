"""The whole steps that are timed and counted, and how fastbin and each peer build them."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

import timm
import torch
from torch import Tensor, nn

import fastbin
from bench.peers import bbg, irnet, minmax, reactnet, ssql
from bench.peers.step import Classifier
from bench.tasks import Size
from fastbin.data.batches import Batch
from fastbin.objectives.base import Objective
from fastbin.objectives.cmim import CMIM
from fastbin.objectives.ssql import SSQL, Synergy
from fastbin.objectives.ssql_methods import SimSiam
from fastbin.objectives.supervised import Supervised
from fastbin.training import TrainConfig
from fastbin.training.step import TrainStep

LR = 1e-3
CMIM_WEIGHT = 0.1
_PEER_NAMES = {"model.global_pool.": "net.", "model.": "net.", "loss.": ""}
_SSQL_PEER_NAMES = {"model.": "encoder.backbone.", "loss.projector.": "encoder.projector.", "loss.method.": ""}


@dataclass(frozen=True)
class Workload:
    method: str
    """CMIM (on IR-Net), SSQL (on SimSiam), or a scheme that is trained on labels."""
    model: str
    side: int = 224
    batch: int = 256
    goals: tuple[float, float] | None = None
    """The speed-up aimed at on an H100, over eager and libraries and over compiled. None: never tuned for."""
    negatives: int = 16384
    bank: int = 65536
    head_width: int = 2048

    @property
    def name(self) -> str:
        return f"{self.method} {self.model}"

    @property
    def classes(self) -> int:
        return 100 if self.model.endswith("_cifar") else 1000

    @property
    def bits(self) -> tuple[int, int] | None:
        match = re.fullmatch(r"W(\d)A(\d)", self.method)
        return match and (int(match[1]), int(match[2]))  # type: ignore[return-value]

    @property
    def optimizer(self) -> Literal["sgd", "adam"]:
        return "adam" if self.method in ("BBG", "ReActNet") else "sgd"

    @property
    def arguments(self) -> dict[str, Any]:
        fixed_size = {"img_size": self.side} if "vit" in self.model else {}
        return {"num_classes": 0 if self.method == "SSQL" else self.classes, **fixed_size}

    def at(self, size: Size) -> "Workload":
        cifar = self.model.endswith("_cifar")
        if size == "small":
            images = 128 if self.model == "resnet20_cifar" else 32 if cifar else 16
            views = 2 if self.method == "SSQL" else 1
            return replace(self, side=32 if cifar else 128, batch=images // views, bank=16384)
        if size == "toy":
            return replace(self, side=8 if cifar else 32, batch=8, negatives=32, bank=32, head_width=16)
        return self


# Most important first: a run that is cut short has the top of this list.
WORKLOADS = (
    Workload("CMIM", "resnet18", goals=(4, 2)),
    Workload("CMIM", "resnet20_cifar", 32, goals=(5, 2), negatives=4096, bank=50_000),
    Workload("CMIM", "resnet18_cifar", 32, goals=(5, 2), negatives=4096, bank=50_000),
    Workload("W4A4", "resnet50", goals=(2, 1.5)),
    Workload("BBG", "resnet18", goals=(3, 2)),
    Workload("SSQL", "resnet18_cifar", 32, 512, goals=(3, 2)),
    Workload("ReActNet", "reactnet_a", goals=(3, 2)),
    Workload("W4A4", "vit_small_patch16_224", goals=(2, 1.5)),
    Workload("W4A4", "mobilenetv3_large_100", goals=(2, 1.5)),
    Workload("SSQL", "resnet50", goals=(3, 2)),
    Workload("W8A8", "resnet50", goals=(2, 1.5)),
    Workload("W8A8", "vit_small_patch16_224", goals=(2, 1.5)),
    Workload("W8A8", "mobilenetv3_large_100", goals=(2, 1.5)),
    Workload("BBG", "resnet34", 160, 192),
    Workload("W4A4", "regnety_008", 192, 200),
    Workload("W3A5", "convnext_atto", 160, 128),
)


def peer_loss(workload: Workload, rounding: type[minmax.Rounding] = minmax.Rounding) -> nn.Module:
    """The plain-PyTorch module that takes `peer_inputs` and gives the loss. Its weights are seeded."""
    torch.manual_seed(0)
    if workload.method == "CMIM":
        net = irnet.IRNet(workload.model, workload.classes)
        return irnet.CMIM(net, workload.bank, workload.negatives, CMIM_WEIGHT)
    if workload.method == "BBG":
        return _without_zero_gains(Classifier(bbg.bbg_resnet(workload.model, workload.classes)))
    if workload.method == "ReActNet":
        return Classifier(reactnet.ReActNet(workload.classes))
    module: Any = float_loss(workload)
    if workload.bits:
        minmax.quantize(module.net, *workload.bits, rounding)
    return module


def float_loss(workload: Workload) -> nn.Module:
    """The unquantized model under cross-entropy, or for SSQL under plain SimSiam."""
    torch.manual_seed(0)
    if workload.method == "SSQL":
        width = workload.head_width
        return _without_zero_gains(ssql.SSQL(ssql.make_resnet(workload.model), "simsiam", width, width))
    if workload.method == "ReActNet":  # the registered net runs fastbin's fused unit in float too
        return Classifier(reactnet.ReActNet(workload.classes, binary=False))
    return _without_zero_gains(Classifier(timm.create_model(workload.model, **workload.arguments)))


def _without_zero_gains(module: nn.Module) -> nn.Module:
    """timm starts some gains at 0. Zeros would hide a wrong branch, and run faster than real data."""
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm2d):
            nn.init.ones_(norm.weight)
    return module


def peer_name(workload: Workload, name: str) -> str:
    """What the peer calls a parameter of the objective."""
    prefixes = _SSQL_PEER_NAMES if workload.method == "SSQL" else _PEER_NAMES
    return next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), name)


def objective(workload: Workload) -> Objective:
    """fastbin's side, with the peer's weights."""
    scheme = {"CMIM": "irnet", "SSQL": "float"}.get(workload.method, workload.method)
    model = fastbin.create_model(workload.model, scheme, **workload.arguments)
    ours: Objective = Supervised(model)
    if workload.method == "CMIM":
        example = torch.zeros(2, 3, workload.side, workload.side)
        ours = CMIM(model, example, weight=CMIM_WEIGHT, bank_size=workload.bank, negatives=workload.negatives)
    elif workload.method == "SSQL":
        ours = SSQL(model, SimSiam(workload.head_width, workload.head_width))
    theirs = dict(peer_loss(workload).named_parameters())
    own = {peer_name(workload, name): weight for name, weight in ours.named_parameters()}
    if own.keys() != theirs.keys():
        raise ValueError(f"Only one side of {workload.name} has {sorted(own.keys() ^ theirs.keys())}.")
    for name, weight in own.items():
        weight.detach().copy_(theirs[name].detach())
    return ours


def train_step(workload: Workload, device: torch.device, precision: Literal["bf16", "fp32"]) -> TrainStep:
    """The step of the recipes. Its batches come prepared, as the peers' do."""
    config = TrainConfig(optimizer=workload.optimizer, lr=LR, precision=precision)
    return TrainStep(objective(workload), lambda batch: batch, config, device)


def random_batch(workload: Workload, number: int, device: torch.device, size: int | None = None) -> Batch:
    size = size or workload.batch
    generator = torch.Generator(device).manual_seed(number)
    count = 2 * size if workload.method == "SSQL" else size
    images = torch.randn(count, workload.side, workload.side, 3, generator=generator, device=device)
    return {
        "images": images.permute(0, 3, 1, 2),
        "labels": torch.randint(workload.classes, (size,), generator=generator, device=device),
        "indices": (number * workload.batch + torch.arange(size, device=device)) % workload.bank,
    }


def peer_inputs(workload: Workload, batch: Batch, number: int, quantized: bool = True) -> tuple[Tensor, ...]:
    """The arguments of `peer_loss`, or else of `float_loss`, for step `number`."""
    images, labels = batch["images"], batch["labels"]
    if workload.method == "SSQL":
        bits = [torch.tensor(bits, device=images.device) for bits in Synergy().bits(0, number)]
        return *images.chunk(2), *(bits if quantized else ())
    return (images, labels, batch["indices"]) if quantized and workload.method == "CMIM" else (images, labels)
