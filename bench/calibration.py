"""How often a pretrained model, calibrated and not trained, gives the float model's top class.

    python -m bench.calibration --data FOLDER_OF_IMAGENET_IMAGES

The images are shuffled; the first set the ranges, and the others are compared. No labels are needed.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
import tyro
from torch import Tensor, nn

import fastbin
from bench.rows import RESULTS, append_row
from fastbin.data import Preprocessing
from fastbin.data.images import IMAGE_SUFFIXES

TABLE = "Agreement with the float model's top-1 after calibration alone, on ImageNet images"
_BATCH = 8


@dataclass(frozen=True)
class Config:
    data: Path
    """A folder with images at any depth."""
    models: tuple[str, ...] = ("resnet18.a1_in1k", "resnet50.a1_in1k")
    scheme: str = "w8a8"
    calibration_images: int = 64
    compared_images: int = 136
    seed: int = 0
    output: Path = RESULTS / "accuracy" / "calibration.jsonl"


@torch.no_grad()
def top_classes(model: nn.Module, images: Tensor) -> Tensor:
    return torch.cat([model(batch).argmax(1) for batch in images.split(_BATCH)])


def main(config: Config) -> None:
    files = sorted(file for file in config.data.rglob("*") if file.suffix.lower() in IMAGE_SUFFIXES)
    counts = [config.calibration_images, config.compared_images]
    if len(files) < sum(counts):
        raise SystemExit(f"{config.data} holds {len(files)} images, and {sum(counts)} are needed.")
    chosen = torch.randperm(len(files), generator=torch.Generator().manual_seed(config.seed))[: sum(counts)]
    for name in config.models:
        model = fastbin.create_model(name, pretrained=True).eval()
        preprocessing = Preprocessing.for_model(model)
        images = torch.stack([preprocessing.read(files[index]) for index in chosen.tolist()])
        calibration, compared = images.contiguous(memory_format=torch.channels_last).split(counts)
        expected = top_classes(model, compared)
        fastbin.calibrate(fastbin.quantize(model, config.scheme), calibration.split(_BATCH))
        agreement = (top_classes(model, compared) == expected).float().mean().item()
        row = {
            "table": TABLE,
            "label": f"{name}, {config.scheme}",
            "seed": config.seed,
            "command": "python -m bench.calibration --data imagenet-sample",
            "budget": f"calibrated on {counts[0]} images, compared on {counts[1]} others",
            "metrics": {"agreement": round(100 * agreement, 1)},
        }
        print(row["label"], append_row(config.output, row)["metrics"], flush=True)


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
