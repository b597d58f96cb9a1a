"""Quantized linear layers, and the bare product of their codes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.micro.case import Case, Work, with_compiled
from bench.micro.convolutions import (
    Conv,
    Operands,
    convolution_work,
    forward_of_codes,
    on_operands,
    random_operands,
)
from bench.peers import minmax
from bench.peers.libraries import installed_libraries
from bench.tasks import OURS, Settings
from fastbin.layers import quantize_layer
from fastbin.ops import rules


def layer_contenders(make: Callable[[], nn.Module], kind: type, bits: int) -> dict[str, Any]:
    """A layer that quantizes its input and its weights on every call, as in training."""
    peers = {"eager": minmax.Rounding, **installed_libraries(kind)}
    return {
        OURS: lambda: quantize_layer(make(), bits, bits),
        **{
            name: lambda rounding=rounding: minmax.quantize_layer(make(), bits, bits, rounding)
            for name, rounding in peers.items()
        },
        "float": make,
    }


def random_rows(settings: Settings, rows: int, features: int) -> tuple[Tensor]:
    return (torch.randn(rows, features, dtype=settings.dtype, device=settings.device, requires_grad=True),)


def matmul_cases(settings: Settings) -> Iterator[Case]:
    full = [(4096, 4096, 4096), (8192, 8192, 8192), (50432, 384, 1536), (3000, 1000, 2504)]
    shapes = settings.sized(full, [(1024, 1024, 1024)], [(32, 32, 16)])
    size = settings.dtype.itemsize
    for rows, depth, columns in shapes:
        label, operations = f"{rows}x{depth}x{columns}", 2 * rows * depth * columns
        for bits in (2, 4, 8) if (rows, depth, columns) == shapes[0] else (8,):
            contenders = layer_contenders(partial(nn.Linear, depth, columns, bias=False), nn.Linear, bits)
            yield Case(
                "Linear layer, forward",
                f"{label}, {bits} bits",
                partial(random_rows, settings, rows, depth),
                with_compiled(settings, contenders, on_a_cpu_too=bits == 4),
                Work(size * rows * (depth + columns) + 4 * depth * columns, integer_operations=operations),
            )
    for rows, depth, columns in shapes:
        conv = Conv(depth, columns, 1, 1, 1, rows)
        functions = {OURS: _product_of_codes, "torch._int_mm": _int_mm, "float": _float_product}
        yield Case(
            "Product of int8 codes",
            f"{rows}x{depth}x{columns}",
            partial(_full_range_operands, conv, settings),
            {name: on_operands(function, conv) for name, function in functions.items()},
            convolution_work(conv, "forward", size),
        )


def _full_range_operands(conv: Conv, settings: Settings) -> Operands:
    given = random_operands(conv, settings)
    codes, weight_codes = (torch.randint_like(part, -128, 128) for part in (given.codes, given.weight_codes))
    grid = rules.make_grid(torch.ones_like(given.scale), 0.0, -128.0, 127.0)
    return given._replace(codes=codes, weight_codes=weight_codes, grid=grid, scale=grid[0, :1])


def _product_of_codes(conv: Conv, given: Operands) -> Tensor:
    return forward_of_codes(conv, given).flatten(1)


def _int_mm(conv: Conv, given: Operands) -> Tensor:
    return torch._int_mm(given.codes.flatten(1), given.weight_codes.flatten(1).T)


def _float_product(conv: Conv, given: Operands) -> Tensor:
    return F.linear(given.values.flatten(1), given.weight.flatten(1))
