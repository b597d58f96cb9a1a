"""Accuracy and time of post-training quantization, ours beside Brevitas's, on the same models, images and bits.

    python -m bench.calibration --data FOLDER --scoring FOLDER
    python -m bench.calibration --data ... --scoring ... --models resnet18.a1_in1k --schemes w4a4 --methods fit

Both folders hold ImageNet images; those for scoring lie in subfolders named by WordNet id. Each row is written as
it ends.
"""

import copy
import time
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Literal

import torch
import tyro
from timm.data import ImageNetInfo
from torch import Tensor, nn

import fastbin
from bench.peers import brevitas_ptq
from bench.rows import RESULTS, append_row
from fastbin.calibration.comparison import Comparison
from fastbin.data import Preprocessing
from fastbin.data.images import IMAGE_SUFFIXES
from fastbin.layers import batched_weights

TABLE = "Post-training quantization of ImageNet models"
_BATCH = 20

Method = Literal["fit", "minmax", "qronos", "gptq", "gpfq"]


@dataclass(frozen=True)
class Config:
    data: Path
    """Images to fit on, at any depth."""
    scoring: Path
    """Other images, to score on."""
    models: tuple[str, ...] = ("resnet18.a1_in1k", "resnet50.a1_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    schemes: tuple[str, ...] = ("w4a8", "w4a4", "w3a3")
    methods: tuple[Method, ...] = ("fit", "qronos")
    """fit and minmax are fastbin's, and the others Brevitas's."""
    images: int = 200
    """At most this many are fitted on."""
    output: Path = RESULTS / "accuracy" / "calibration.jsonl"


def image_files(folder: Path) -> list[Path]:
    files = sorted(file for file in folder.rglob("*") if file.suffix.lower() in IMAGE_SUFFIXES)
    if not files:
        raise SystemExit(f"{folder} holds no images.")
    return files


def read(files: list[Path], model: nn.Module) -> list[Tensor]:
    images = torch.stack([Preprocessing.for_model(model).read(file) for file in files])
    return list(images.contiguous(memory_format=torch.channels_last).split(_BATCH))


@torch.no_grad()
def logits_of(model: nn.Module, batches: list[Tensor]) -> Tensor:
    with batched_weights(model):
        return torch.cat([model(batch) for batch in batches])


def quantized(model: nn.Module, batches: list[Tensor], name: str, method: Method) -> nn.Module:
    if method == "fit" or method == "minmax":
        return fastbin.calibrate(fastbin.quantize(model, name), batches, method)
    scheme = fastbin.get_scheme(name)
    if scheme.weight is None or scheme.activation is None:
        raise SystemExit(f"The Brevitas rows need bits for both weights and inputs, unlike {name}.")
    return brevitas_ptq.quantized(model, batches, scheme.weight.bits, scheme.activation.bits, method)


def main(config: Config) -> None:
    fitting_files, scoring_files = image_files(config.data)[: config.images], image_files(config.scoring)
    classes = list(ImageNetInfo().label_names())
    labels = torch.tensor([classes.index(file.parent.name) for file in scoring_files])
    for name in config.models:
        original = fastbin.create_model(name, pretrained=True).eval()
        fitting, scoring = read(fitting_files, original), read(scoring_files, original)
        expected = logits_of(original, scoring)
        for scheme, method in product(config.schemes, config.methods):
            started, cpu_started = time.perf_counter(), time.process_time()
            model = quantized(copy.deepcopy(original), fitting, scheme, method)
            seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
            found = Comparison.of(logits_of(model, scoring), expected, labels)
            metrics = {key: round(value, 1) for key, value in vars(found).items() if key != "images"}
            row = {
                "table": TABLE,
                "label": f"{name}, {scheme}, {'fastbin' if method in ('fit', 'minmax') else 'Brevitas'} {method}",
                "seed": 0,
                "command": f"python -m bench.calibration --data {config.data.name} --scoring {config.scoring.name} "
                f"--models {name} --schemes {scheme} --methods {method}",
                "budget": f"fitted on {len(fitting_files)} images, scored on {found.images} others",
                "metrics": metrics | {"cpu_seconds": round(cpu_seconds), "threads": torch.get_num_threads()},
                # On a busy machine the clock says nothing of the method.
                "seconds": round(seconds, 1) if cpu_seconds > 0.6 * seconds * torch.get_num_threads() else None,
            }
            print(row["label"], append_row(config.output, row)["metrics"], f"{seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
