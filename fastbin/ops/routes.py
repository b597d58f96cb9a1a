"""The routes among which `auto` chooses for the convolution's three products. `fastbin.ops.conv` has the references."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastbin.ops import conv, int8_products, rules
from fastbin.ops.backend import AUTO, REFERENCE
from fastbin.ops.geometry import Geometry, in_layout
from fastbin.ops.quantize import encode, encode_backward
from fastbin.ops.tuning import Route, Routes, run_fastest

_FEWEST_PRODUCTS = 1 << 17  # below this many, a CPU's time goes to the call, whatever the route
_FLOAT32_ERROR, _NARROW_ERROR = 2**-8, 2**-5  # of the largest value. The first leaves room for TF32.


class _Forward(NamedTuple):
    codes: Tensor
    scale: Tensor
    grid: Tensor | None
    weight_codes: Tensor
    weight_scale: Tensor
    weight_zero: Tensor | None
    bias: Tensor | None
    geometry: list[int]
    size: list[int]
    dtype: torch.dtype
    channels_last: bool
    with_moments: bool


class _InputGradient(NamedTuple):
    upstream: Tensor
    weight: Tensor
    kept: Tensor
    grid: Tensor
    rule: str
    addend: Tensor | None
    geometry: list[int]
    shape: list[int]
    dtype: torch.dtype
    channels_last: bool
    learns: bool


class _WeightGradient(NamedTuple):
    upstream: Tensor
    source: Tensor
    grid: Tensor
    rule: str
    geometry: list[int]
    shape: list[int]


@cache
def _kernels(module: str) -> Any:
    """Imported late, since Triton and Numba are slow to import, and Triton may be absent."""
    return import_module(f"fastbin.kernels.{module}")


def _has_two_levels(grid: Tensor | None) -> bool:
    """Whether the inputs are known to be binary. A GPU's grid is not read, since that would wait for it."""
    if grid is None or not grid.is_cpu:
        return grid is None
    first = rules.Columns(*grid[0].tolist())
    return first.high - first.low <= 1 or (first.low, first.high) == (-1, 1)


def _finished(out: Tensor, given: _Forward) -> tuple[Tensor, Tensor]:
    out = in_layout(out, given.dtype, given.channels_last)
    if not (given.with_moments and out.is_cuda):
        return out, given.scale.new_empty(0)
    shape = list(given.weight_codes.shape)
    return out, _kernels("conv").moments_of(out, shape, given.geometry, may_merge=given.weight_zero is None)


def _biased(out: Tensor | None, given: _Forward) -> tuple[Tensor, Tensor] | None:
    if out is None:
        return None
    return _finished(out if given.bias is None else out.add_(given.bias[:, None, None]), given)


def _input_zero(given: _Forward) -> Any:
    """The inputs' zero point, a number where it is free to read. None if the vendors' int8 products cannot serve."""
    if given.weight_zero is not None or given.scale.dtype != torch.float32:
        return None
    if given.codes.is_cpu and not int8_products.are_exact_on_this_cpu():
        return None
    zero = 0 if given.grid is None else rules.columns(given.grid[:1]).zero
    if isinstance(zero, Tensor):
        return zero.flatten() if zero.is_cuda else None
    return int(zero) if -128 <= zero <= 127 else None


def _by_popcount(given: _Forward) -> tuple[Tensor, Tensor] | None:
    if given.weight_zero is not None or not _has_two_levels(given.grid):
        return None
    grid = None if given.grid is None else rules.Columns(*given.grid[0].tolist())
    high, zero = (1, 0) if grid is None else (int(grid.high), int(grid.zero))
    out = _kernels("cpu.training.conv").convolve_bits(
        given.codes, high, zero, given.weight_codes, given.scale * given.weight_scale, given.bias,
        given.geometry, given.size, given.dtype,
    )  # fmt: skip
    return None if out is None else _finished(out, given)


def _depthwise(given: _Forward) -> tuple[Tensor, Tensor] | None:
    zero = 0 if given.grid is None else rules.columns(given.grid[:1]).zero
    if given.weight_zero is not None or isinstance(zero, Tensor):
        return None
    out = _kernels("cpu.training.depthwise").convolve_codes(
        given.codes, zero, given.weight_codes, given.scale * given.weight_scale, given.bias,
        given.geometry, given.size, given.dtype,
    )  # fmt: skip
    return None if out is None else _finished(out, given)


def _by_int8_convolution(given: _Forward) -> tuple[Tensor, Tensor] | None:
    if (zero := _input_zero(given)) is None:
        return None
    factor, dtype = given.scale * given.weight_scale, given.dtype if given.bias is None else torch.float32
    geometry = Geometry(*given.geometry)
    return _biased(int8_products.as_convolution(given.codes, zero, given.weight_codes, factor, geometry, dtype), given)


def _by_int8_matmul(given: _Forward) -> tuple[Tensor, Tensor] | None:
    if not Geometry(*given.geometry).is_matmul(given.weight_codes.shape) or (zero := _input_zero(given)) is None:
        return None
    factor = given.scale * given.weight_scale
    return _biased(int8_products.as_matmul(given.codes, zero, given.weight_codes, factor), given)


def _in_floats(given: _Forward) -> tuple[Tensor, Tensor]:
    return _finished(conv.convolve_codes(REFERENCE, *given)[0], given)


def _through_quantizer(product: Tensor | None, given: _InputGradient) -> tuple[Tensor, Tensor] | None:
    """The input's gradient from that of its quantized values, which it may overwrite."""
    if product is None:
        return None
    if product.is_cpu:
        product = in_layout(product, product.dtype, channels_last=True)
        gradient = product if product.dtype == given.dtype else torch.empty_like(product, dtype=given.dtype)
        learned = _kernels("cpu.training.quantize").straight_through(
            product, given.kept, given.grid, given.rule, given.learns, given.addend, gradient
        )
        return None if learned is None else (in_layout(gradient, given.dtype, given.channels_last), learned)
    gradient, learned = encode_backward(AUTO, product, given.kept, given.grid, given.rule, given.learns)
    gradient = in_layout(gradient, given.dtype, given.channels_last)
    return gradient if given.addend is None else gradient.add_(given.addend), learned


def _own_input_gradient(given: _InputGradient, module: str) -> tuple[Tensor, Tensor] | None:
    kernel = _kernels(f"cpu.training.{module}").input_gradient
    return _through_quantizer(kernel(given.upstream, given.weight, given.geometry, given.shape), given)


def _input_gradient_by_vendor(given: _InputGradient, as_convolution: bool) -> tuple[Tensor, Tensor] | None:
    geometry = Geometry(*given.geometry)
    if not (as_convolution or geometry.is_matmul(given.weight.shape)):
        return None
    return _through_quantizer(geometry.input_gradient(given.upstream, given.weight, given.shape, as_convolution), given)


def _weight_gradient_by_tables(given: _WeightGradient) -> Tensor | None:
    kernels, first = _kernels("cpu.training.weight_gradient"), rules.Columns(*given.grid[0].tolist())
    is_input = given.source.is_floating_point()
    if rules.is_sign(given.rule):
        shifts = rules.Columns(*given.grid.T).shift
        threshold = -shifts if is_input and given.rule == "sign_shifted" else shifts.new_zeros(1)
        low, high = -1.0, 1.0
    elif _has_two_levels(given.grid) and not is_input and len(given.grid) == 1:
        threshold, low, high = given.grid.new_full((1,), first.high), first.low - first.zero, first.high - first.zero
    else:
        return None
    levels = kernels.TwoLevels(low, high, first.scale, threshold.float().expand(given.source.shape[1]).contiguous())
    return kernels.weight_gradient(given.upstream, given.source, levels, given.geometry, given.shape)


def _depthwise_weight_gradient(given: _WeightGradient) -> Tensor | None:
    if Geometry(*given.geometry).groups != given.shape[0]:
        return None
    codes, grid = given.source, rules.Columns(*given.grid.T)
    if len(given.grid) > 1 and (grid.zero != grid.zero[0]).any():
        return None
    if codes.is_floating_point():
        codes = encode(AUTO, codes, given.grid, given.rule, False, False, False)[0]
    kernel = _kernels("cpu.training.depthwise").weight_gradient
    sums = kernel(given.upstream, codes, grid.zero[0].item(), given.geometry, given.shape)
    return None if sums is None else in_layout(sums * grid.scale.view(-1, 1, 1, 1), given.upstream.dtype, True)


def _weight_gradient_by_vendor(given: _WeightGradient, as_convolution: bool) -> Tensor | None:
    geometry, source, dtype = Geometry(*given.geometry), given.source, given.upstream.dtype
    if not (as_convolution or geometry.is_matmul(given.shape)):
        return None
    if source.is_floating_point():
        values = encode(AUTO, source, given.grid, given.rule, False, False, True)[0].to(dtype)
    elif source.is_cpu:
        values = _kernels("cpu.training.quantize").decode(source, given.grid, dtype)
    else:
        grid = rules.columns(given.grid)
        values = source.to(dtype).sub_(grid.zero).mul_(grid.scale)
    if values is None:
        return None
    return in_layout(geometry.weight_gradient(given.upstream, values, given.shape, as_convolution), dtype, True)


def _same_sums(result: tuple[Tensor, Tensor], expected: tuple[Tensor, Tensor]) -> bool:
    """Exact accumulators, up to the rounding of the scale and the bias."""
    (out, _), (wanted, _) = result, expected
    slack = 4 * torch.finfo(torch.float32).eps * wanted.abs().max().item()
    return torch.allclose(out, wanted, rtol=torch.finfo(wanted.dtype).eps, atol=slack)


def _close_gradients(result: Any, expected: Any, narrow: bool) -> bool:
    pairs = zip(result, expected, strict=True) if isinstance(expected, tuple) else [(result, expected)]
    for number, (own, wanted) in enumerate(pairs):
        # A learned column's gradient is a sum that may cancel, so it is held to less.
        error = (_NARROW_ERROR if narrow else _FLOAT32_ERROR) * (8 if number else 1)
        if own.shape != wanted.shape or (own.numel() and not (own - wanted).abs().max() <= error * wanted.abs().max()):
            return False
    return True


def _with_vendor(function: Callable[..., Any]) -> dict[str, Route]:
    return {
        "vendor's matmul": partial(function, as_convolution=False),
        "vendor's convolution": partial(function, as_convolution=True),
    }


def _with_triton(module: str, name: str) -> dict[str, Route]:
    tiles, launcher = _kernels("tiles"), getattr(_kernels(module), name)
    return {
        variant: lambda given, variant=variant: tiles.in_variant(variant, launcher, *given)
        for variant in tiles.VARIANTS
    }


_ON_A_CPU: dict[str, dict[str, Route]] = {
    "convolve_codes": {"popcount": _by_popcount, "depthwise": _depthwise, "int8 convolution": _by_int8_convolution},
    "input_gradient": {
        "tables": partial(_own_input_gradient, module="input_gradient"),
        "depthwise": partial(_own_input_gradient, module="depthwise"),
    },
    "weight_gradient": {"tables": _weight_gradient_by_tables, "depthwise": _depthwise_weight_gradient},
}
_EVERYWHERE: dict[str, dict[str, Route]] = {
    "convolve_codes": {"int8 matmul": _by_int8_matmul, "float32": _in_floats},
    "input_gradient": _with_vendor(_input_gradient_by_vendor),
    "weight_gradient": _with_vendor(_weight_gradient_by_vendor),
}


@cache
def routes_of(name: str, on_cpu: bool, narrow: bool) -> Routes:
    """The routes of the op `name`, each of which takes a record of its arguments. `narrow` is for 16-bit products."""
    is_forward = name == "convolve_codes"
    own = _ON_A_CPU[name] if on_cpu else _with_triton("conv" if is_forward else "conv_backward", name)
    return Routes(
        _in_floats if is_forward else lambda given: getattr(conv, name)(REFERENCE, *given),
        own | _EVERYWHERE[name],
        _same_sums if is_forward else partial(_close_gradients, narrow=narrow),
        () if on_cpu else tuple(own),
    )


def _run(name: str, given: Any, output: Sequence[int], weight: Sequence[int], dtype: torch.dtype, *details: Any) -> Any:
    """Problems whose batches and images are within a factor of two in size share their route."""
    device, pixels = given[0].device, output[2] * output[3]
    routes, is_cpu = routes_of(name, device.type == "cpu", dtype != torch.float32), device.type == "cpu"
    if output[0] * pixels * math.prod(weight) < (_FEWEST_PRODUCTS if is_cpu else 1):
        return routes.reference(given)
    threads = f", {torch.get_num_threads()} threads" if is_cpu else ""
    sizes = f"{1 << (output[0] - 1).bit_length()} x {1 << (pixels - 1).bit_length()} pixels"
    problem = f"{name} {list(weight)} {given.geometry} on {sizes}, {dtype} {details}{threads}"
    return run_fastest(routes, problem, device, (given,))


def convolve_codes(*arguments: Any) -> tuple[Tensor, Tensor]:
    """`fastbin.ops.conv.convolve_codes`, by its fastest route."""
    given = _Forward(*arguments)
    output, zeros = (len(given.codes), 0, *given.size), (given.grid is not None, given.weight_zero is not None)
    details = (
        *zeros,
        _has_two_levels(given.grid),
        given.bias is not None,
        given.channels_last,
        given.with_moments and given.codes.is_cuda,
    )
    return _run("convolve_codes", given, output, given.weight_codes.shape, given.dtype, *details)


def input_gradient(*arguments: Any) -> tuple[Tensor, Tensor]:
    """`fastbin.ops.conv.input_gradient`, by its fastest route."""
    given = _InputGradient(*arguments)
    details = given.rule, _has_two_levels(given.grid), given.kept.dtype, given.addend is not None, given.channels_last
    return _run("input_gradient", given, given.upstream.shape, given.weight.shape, given.upstream.dtype, *details)


def weight_gradient(*arguments: Any) -> Tensor:
    """`fastbin.ops.conv.weight_gradient`, by its fastest route."""
    given = _WeightGradient(*arguments)
    details = given.rule, _has_two_levels(given.grid), given.source.dtype
    return _run("weight_gradient", given, given.upstream.shape, given.shape, given.upstream.dtype, *details)
