"""Measure tile sizes for one model's convolutions: `python -m bench.tune --model resnet18 --scheme irnet`.

Set FASTBIN_TILES to the file that this writes, and the kernels use it in place of their rules.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import tyro
from triton.runtime.errors import OutOfResources

import fastbin
from bench.micro import convolutions
from bench.micro.convolutions import ROUND, SIGN, Conv
from bench.tasks import Settings
from bench.timing import captured, time_call
from fastbin.kernels import tiles
from fastbin.layers import quantized_layers, tap_inputs
from fastbin.models.files.model_file import write_atomically
from fastbin.ops.rules import KEEPS_INPUT

Tiles = dict[str, int]
PRODUCTS = (convolutions.forward_of_codes, convolutions.own_input_gradient, convolutions.own_weight_gradient)
CHOICES = {
    "BLOCK_ROWS": (32, 64, 128, 256),
    "BLOCK_COLUMNS": (16, 32, 64, 128, 256),
    "BLOCK_DEPTH": (32, 64, 128),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4, 5),
}
WORTHWHILE = 0.98  # of the best time so far; a smaller gain is noise


@dataclass(frozen=True)
class Tuning:
    model: str = "resnet18"
    scheme: str = "irnet"
    batch_size: int = 256
    image_size: int = 224
    output: Path = Path("tiles.json")
    """Problems that it already holds are not measured again."""
    minutes: float = 8.0
    """No new problem starts after this time."""


def convolutions_of(tuning: Tuning) -> list[Conv]:
    """The model's distinct integer products, the most arithmetic first."""
    model = fastbin.create_model(tuning.model, tuning.scheme).eval()
    layers: list[Any] = [x for x in quantized_layers(model).values() if x.quantizes_input and x.quantizes_weight]
    with torch.no_grad(), fastbin.full_precision(model), tap_inputs(layers) as inputs:
        model(torch.zeros(1, 3, tuning.image_size, tuning.image_size))
    work: dict[Conv, float] = {}
    for layer, (x, *_) in zip(layers, inputs, strict=True):
        weight, geometry = layer.latent_weight(), layer.geometry(x)
        rule = SIGN if layer.input_quantizer.rule in KEEPS_INPUT else ROUND
        shape = x.shape[1], weight.shape[0], weight.shape[2], geometry.stride_y, x.shape[2]
        conv = Conv(*shape, len(x) * tuning.batch_size, geometry.groups, rule)
        work[conv] = work.get(conv, 0) + weight.numel() * x[:, 0].numel() / conv.stride**2
    return sorted(work, key=work.__getitem__, reverse=True)


def neighbours(current: Tiles) -> Iterator[Tiles]:
    for name, values in CHOICES.items():
        place = values.index(current[name])
        for value in (*values[max(place - 1, 0) : place], *values[place + 1 : place + 2]):
            yield {**current, name: value}


def descend(start: Tiles, cost: Callable[[Tiles], float]) -> Tiles:
    """Move to the best neighbour until none is better. Each candidate costs a compilation, so few are tried."""
    costs: dict[str, float] = {}

    def known_cost(candidate: Tiles) -> float:
        if str(candidate) not in costs:
            costs[str(candidate)] = cost(candidate)
        return costs[str(candidate)]

    while known_cost(best := min(neighbours(start), key=known_cost)) < WORTHWHILE * known_cost(start):
        start = best
    return start


def tune_product(call: Callable[[], torch.Tensor], settings: Settings) -> None:
    """Put the best tiles for this call in the kernels' table. Tiles that change its result are passed over."""
    with patch.object(tiles, "choose_tiles", wraps=tiles.choose_tiles) as chooser:
        expected = call()
    key, start = (
        tiles.problem_key(*chooser.call_args.args[:4]),
        chooser(*chooser.call_args.args, **chooser.call_args.kwargs),
    )
    if key in tiles.measured:
        return

    def cost(candidate: Tiles) -> float:
        tiles.measured[key] = candidate
        with suppress(OutOfResources):
            if (call() - expected).abs().max() <= 0.01 * expected.abs().max():
                return time_call(captured(call, settings.device), settings.device, settings.seconds / 20).median_ms
        return float("inf")

    tiles.measured[key] = descend(start, cost)
    print(f"{key}: {tiles.measured[key]}", flush=True)


def tune(tuning: Tuning, settings: Settings) -> None:
    deadline = time.monotonic() + 60 * tuning.minutes
    if tuning.output.exists():
        tiles.measured.update(json.loads(tuning.output.read_bytes()))
    for conv in convolutions_of(tuning):
        operands = convolutions.random_operands(conv, settings)
        for product in PRODUCTS:
            if time.monotonic() > deadline:
                print("Out of time. Run it again to go on.")
                return
            with fastbin.use_backend("triton"):
                tune_product(partial(product, conv, operands), settings)
            write_atomically(tuning.output, json.dumps(tiles.measured, indent=1).encode())


if __name__ == "__main__":
    chosen = tyro.cli(Tuning, description=__doc__)
    if not torch.cuda.is_available():
        raise SystemExit("Tuning needs a GPU.")
    tune(chosen, Settings())
