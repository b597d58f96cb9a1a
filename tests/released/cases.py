"""What the stored files are of. This module runs on fastbin 0.1.0, which wrote them, and on today's."""

import json
import runpy
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import fastbin
from fastbin.objectives.cmim import CMIM
from fastbin.objectives.ssql import SSQL
from fastbin.objectives.ssql_methods import BYOL, MoCo, SimCLR, SimSiam
from fastbin.objectives.supervised import Supervised
from fastbin.training import TrainConfig, TrainStep, loop

STORED = Path(__file__).with_name("stored")

STOPPED_AT, RESUMED_TO = 3, 5
_DATA = "--limit 40 --val-limit 10 --batch-size 8 --epochs 2 --log-every 1 --workers 0 --image-size 8"
_RESNET = f"--model resnet20_cifar --width 0.125 {_DATA}"
_VGG = f"--model vgg_small --width 0.03 {_DATA}"
_SAVED = f"--model float.safetensors {_DATA}"
_HEADS = "--head-width 8 --predictor-width 4 --queue-size 16 --neighbours 3"
RUNS = {
    "cmim": f"cmim_cifar {_RESNET} --scheme irnet --cmim-features 8 --cmim-weight 0.5",
    "cmim-teacher": f"cmim_cifar {_VGG} --scheme rbnn --cmim-features 8 --teacher float.safetensors --ema 0.9",
    "bbg": f"bbg_cifar {_RESNET}",
    "simsiam": f"ssql_cifar {_RESNET} {_HEADS} --constant-predictor-lr",
    "moco-from-weights": f"ssql_cifar {_SAVED} {_HEADS} --method moco",
    "linear": f"ssql_linear {_SAVED} --settings float w4a4",
    "qat": f"qat {_SAVED} --scheme lsq-w4a4",
}


def launch(command):
    name, *flags = command.split()
    with patch.object(sys, "argv", [name, *flags]), patch.object(loop, "draw_curves"):
        runpy.run_path(find_spec(f"fastbin.recipes.{name}").origin, run_name="__main__")


@contextmanager
def training_in_float64():
    """In float32 one CPU's last digit tips a code that another's does not, and the runs part."""

    def wide_step(objective, prepare, *rest):
        def with_noise_for_images(raw):  # augmentation rounds in float32
            batch = prepare(raw)
            noise = np.random.default_rng(batch["indices"].tolist()).standard_normal(batch["images"].shape)
            return batch | {"images": torch.from_numpy(noise)}

        return TrainStep(objective.double(), with_noise_for_images, *rest)

    def finish_in_float32(run, evaluate):
        run.objective.float()
        return finish(run, evaluate)

    finish = loop._Run.finish
    with patch.object(loop, "TrainStep", wide_step), patch.object(loop._Run, "finish", finish_in_float32):
        yield


def resumed_steps(name):
    """Resume the run of that name in the working directory, and return each new step's loss and gradient norm."""
    with training_in_float64():
        launch(f"{RUNS[name]} --output {name} --resume --max-steps {RESUMED_TO}")
    rows = map(json.loads, Path(name, "metrics.jsonl").read_text().splitlines())
    steps = [row for row in rows if row["split"] == "train" and row["step"] > STOPPED_AT]
    return [row[number] for row in steps for number in ("loss", "grad_norm")]


def _resnet(scheme, classes=4):
    return fastbin.create_model("resnet20_cifar", scheme, width=0.25, num_classes=classes)


def _cmim(scheme, **options):
    return CMIM(_resnet(scheme), torch.zeros(2, 3, 8, 8), weight=0.8, features=8, **options)


OBJECTIVES = {
    "cmim-banks": lambda: _cmim("irnet", bank_size=12, negatives=7, warmup=0.5),
    "cmim-in-batch": lambda: _cmim("reactnet", critic="softmax"),
    "cmim-literal": lambda: _cmim("bireal", form="literal"),
    "bbg": lambda: Supervised(_resnet("bbg"), label_smoothing=0.1),
    "ssql-simsiam": lambda: SSQL(_resnet("float", 0), SimSiam(16, 8)),
    "ssql-byol": lambda: SSQL(_resnet("float", 0), BYOL(16, 8)),
    "ssql-moco": lambda: SSQL(_resnet("float", 0), MoCo(16, 8, queue_size=16, key_groups=2)),
    "ssql-simclr": lambda: SSQL(_resnet("float", 0), SimCLR(16, 8)),
}


def loss_curve(name, steps=6):
    """Losses in float64, from weights and images that NumPy draws, so that no initialiser takes part."""
    random = np.random.default_rng(0)

    def normal(*shape):
        return torch.from_numpy(random.standard_normal(shape))

    objective = OBJECTIVES[name]().double()
    state = [*objective.parameters(), *(buffer for key, buffer in objective.named_buffers() if key.endswith("queue"))]
    with torch.no_grad():
        for weight in state:
            if weight.dim() > 1 and len(weight) > 1:
                weight.copy_(normal(*weight.shape) / weight[0].numel() ** 0.5)
            else:  # a BatchNorm bias of exactly 0 would put whole numbers on the sign's threshold
                weight.copy_(weight.mean().round() + 0.1 * normal(*weight.shape))
    config = TrainConfig(optimizer="adam" if name == "bbg" else "sgd", lr=0.01)
    step, losses = TrainStep(objective, lambda batch: batch, config, torch.device("cpu")), []
    with fastbin.use_backend("torch"):
        for number in range(steps):
            torch.manual_seed(number)
            objective.start_epoch(number, steps)
            objective.start_step(number, steps)
            indices = (torch.arange(8) + 5 * number) % 16
            images = normal(16 if name.startswith("ssql") else 8, 3, 8, 8)
            losses.append(step({"images": images, "labels": indices % 4, "indices": indices})["loss"].item())
    return losses
