import json
import os
import subprocess
import sys
from functools import partial

import pytest

import fastbin
from bench import tune
from bench.micro.convolutions import Conv, random_operands
from bench.tasks import Settings
from fastbin.kernels import tiles

START = {"BLOCK_ROWS": 64, "BLOCK_COLUMNS": 16, "BLOCK_DEPTH": 32, "num_warps": 4, "num_stages": 3}


def test_the_search_walks_to_the_cheapest_tiles():
    best = {**START, "BLOCK_ROWS": 256, "BLOCK_COLUMNS": 64, "num_stages": 2}
    distance = lambda tried: 1 + sum(abs(tried[name] - best[name]) / best[name] for name in best)  # noqa: E731
    assert tune.descend(START, distance) == best


@pytest.mark.parametrize("product", tune.PRODUCTS)
def test_every_neighbour_of_the_rule_gives_the_same_result(product, monkeypatch):
    costs = []

    def try_all(start, cost):
        costs.extend(cost(candidate) for candidate in tune.neighbours(start))
        return START

    monkeypatch.setattr(tiles, "measured", {})
    monkeypatch.setattr(tune, "descend", try_all)
    settings, conv = Settings(size="toy"), Conv(16, 16, 3, 1, 4, batch=2)
    with fastbin.use_backend("triton"):
        tune.tune_product(partial(product, conv, random_operands(conv, settings)), settings)
    assert 0 < max(costs) < float("inf")
    assert list(tiles.measured.values()) == [START]


def test_a_model_lists_each_of_its_products_once():
    convs = tune.convolutions_of(tune.Tuning("resnet20_cifar", "w4a4", image_size=32))
    assert sorted((conv.inputs, conv.outputs, conv.stride, conv.side) for conv in convs) == [
        (16, 16, 1, 32), (16, 32, 2, 32), (32, 32, 1, 16), (32, 64, 2, 16), (64, 64, 1, 8),
    ]  # fmt: skip


def test_a_table_takes_the_place_of_the_rule(tmp_path):
    window = tiles.Window(3, 3, 1, 1, 1, 1, 1, 1, 1, 64, 64, False)
    (tmp_path / "tiles.json").write_text(json.dumps({tiles.problem_key("forward", window, 1000, 1): START}))
    program = f"from fastbin.kernels.tiles import *; print(forward_tiles({window}, 900), forward_tiles({window}, 90))"
    environment = {**os.environ, "FASTBIN_TILES": str(tmp_path / "tiles.json")}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.strip() == f"{START} {tiles.forward_tiles(window, 90)}"
