"""Does a model still learn once it is binary? Short runs on scikit-learn's digits, one family at a time.

    python -m bench.conversion

They tell learning from not learning, and no more. Runs that already have a row are skipped.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import tyro
from sklearn.datasets import load_digits
from torch import Tensor

import fastbin
from bench.rows import RESULTS, append_row, read_rows
from fastbin import Scheme, get_scheme

TABLE = "Binary conversion of timm's small test models, on the digits at 32 px"
_TRAINING_IMAGES, _BATCH, _EPOCH_STEPS, _RATE = 1400, 32, 25, 3e-3


@dataclass(frozen=True)
class Config:
    epochs: int = 6
    """Of 25 steps each."""
    seeds: tuple[int, ...] = (0,)
    output: Path = RESULTS / "accuracy" / "conversion.jsonl"


def runs() -> dict[str, tuple[str, dict[str, Any], Scheme]]:
    """By label: a model's name, its arguments and the scheme."""
    models: dict[str, dict[str, Any]] = {
        "test_resnet": {},
        "test_efficientnet": {},
        "test_vit": {"img_size": 32, "patch_size": 16, "depth": 3},
    }
    found = {
        f"{name}, {scheme}": (name, arguments, get_scheme(scheme))
        for name, arguments in models.items()
        for scheme in ("float", "irnet", "bbg")
    }
    for scheme in map(get_scheme, ("irnet", "bbg")):
        bare = replace(scheme, block=replace(scheme.block, bypass=False))
        found[f"test_efficientnet, {scheme.name} without the bypass"] = "test_efficientnet", {}, bare
    rbnn = get_scheme("rbnn")
    assert rbnn.weight is not None
    for label, angle in (("pi/2", math.pi / 2), ("pi/8", math.pi / 8)):
        turned = replace(rbnn, weight=rbnn.weight.with_options(angle=angle))
        found[f"test_resnet, rbnn from an angle of {label}"] = "test_resnet", {}, turned
    return found


def digits() -> tuple[Tensor, Tensor]:
    source = load_digits()
    order = torch.randperm(len(source.target), generator=torch.Generator().manual_seed(0))
    images = F.interpolate(torch.tensor(source.images).float()[order, None], 32, mode="bilinear")
    return ((images - images.mean()) / images.std()).expand(-1, 3, -1, -1), torch.tensor(source.target)[order]


def top1(model: Any, images: Tensor, labels: Tensor, epochs: int) -> float:
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), _RATE, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, _RATE, epochs * _EPOCH_STEPS, pct_start=0.15, cycle_momentum=False
    )
    for epoch in range(epochs):
        fastbin.start_epoch(model, epoch, epochs)
        for rows in torch.randint(_TRAINING_IMAGES, (_EPOCH_STEPS, _BATCH)):
            optimizer.zero_grad()
            F.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
            schedule.step()
            fastbin.after_step(model)
    with torch.no_grad():
        predicted = model.eval()(images[_TRAINING_IMAGES:]).argmax(1)
    return round(100 * (predicted == labels[_TRAINING_IMAGES:]).float().mean().item(), 1)


def main(config: Config) -> None:
    images, labels = digits()
    budget = f"{config.epochs * _EPOCH_STEPS} Adam steps of {_BATCH} images; 397 held out"
    done = {(row["label"], row["seed"]) for row in read_rows(config.output) if row["budget"] == budget}
    for seed in config.seeds:
        for label, (name, arguments, scheme) in runs().items():
            if (label, seed) in done:
                continue
            torch.manual_seed(seed)
            model = fastbin.create_model(name, scheme, num_classes=10, **arguments)
            row = {
                "table": TABLE,
                "label": label,
                "seed": seed,
                "command": f"python -m bench.conversion --epochs {config.epochs}",
                "budget": budget,
                "metrics": {"top1": top1(model, images, labels, config.epochs)},
            }
            print(label, append_row(config.output, row)["metrics"], flush=True)


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
