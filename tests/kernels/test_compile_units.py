"""Every kernel but the critic's, compiled for real cards with the arguments of real layers."""

import re

import pytest
import torch
from torch import nn

import fastbin
from fastbin.fusion.unit import Flow, Shortcut, Unit
from fastbin.fusion.walk import run_block
from fastbin.layers import RPReLU
from fastbin.ops.quantize import fake_quantize
from fastbin.ops.rules import make_grid
from tests.kernels.ahead_of_time import compile_launches

INT8_PRODUCT = {
    "sm_80": r"mma\.sync\S*\.s8\.s8",
    "sm_90": r"wgmma\.mma_async\S*\.s32\.s8\.s8",
    "gfx942": r"v_mfma_i32\w*_i8",
}
BF16_PRODUCT = {
    "sm_80": r"mma\.sync\S*\.bf16\.bf16",
    "sm_90": r"wgmma\.mma_async\S*\.bf16\.bf16",
    "gfx942": r"v_mfma_f32\w*bf16",
}
WIDE_LOAD = r"ld\.global\S*\.v4|cp\.async\.cg|_load_dwordx4"
KERNELS = {
    "_encode", "_encode_backward", "_update_range", "_range_grid", "_quantize_filters", "_quantize_filters_backward",
    "_zero_point_terms", "_convolve", "_input_gradient", "_weight_gradient", "_tile_moments", "_merge_moments",
    "_normalize", "_parameter_sums", "_normalize_backward", "_pool", "_unpool", "_range_parts",
}  # fmt: skip


def images(channels, size, batch=32, dtype=torch.bfloat16):
    return torch.empty(batch, channels, size, size, dtype=dtype, memory_format=torch.channels_last).requires_grad_()


def layer(scheme, *args, **kwargs):
    scheme = fastbin.get_scheme(scheme)
    conv = fastbin.QuantConv2d(*args, bias=False, weight=scheme.weight, activation=scheme.activation, **kwargs)
    return conv.to(memory_format=torch.channels_last)


def backward(output):
    output.backward(torch.empty_like(output))


def unit(scheme, channels, size, activation, gated=False, batch=32, **options):
    """A unit with a shortcut around it, which emits codes for another like it."""
    conv, norm = layer(scheme, channels, channels, 3, padding=1, **options), nn.BatchNorm2d(channels)
    with torch.autocast("cpu", torch.bfloat16):
        gate = torch.ones(channels, requires_grad=True) if gated else None
        own = Unit(conv, norm, activation, Shortcut("unit", gate=gate))
        backward(run_block(Flow(images(channels, size, batch)), [own], [Unit(conv, norm)]).value)


def alone(scheme, inputs, outputs, window, size, batch=32, **options):
    with torch.autocast("cpu", torch.bfloat16):
        backward(layer(scheme, inputs, outputs, window, **options)(images(inputs, size, batch)))


def every_kernel():
    unit("irnet", 16, 32, nn.Hardtanh())
    unit("w4a4", 64, 28, nn.ReLU())
    alone("w4a4", 256, 512, 1, 14)
    backward(fake_quantize(images(64, 8), make_grid(torch.ones(64)), "sign_rbnn"))
    stem = nn.Conv2d(3, 64, 7, 2, 3, bias=False).to(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        pooled = Unit(stem, nn.BatchNorm2d(64), nn.ReLU(), after=[nn.MaxPool2d(3, 2, 1)])
        backward(run_block(Flow(images(3, 16, 2)), [pooled]).value)


def other_shipped_tiles():
    unit("irnet", 32, 32, nn.Hardtanh())
    unit("irnet", 64, 28, nn.Hardtanh())
    unit("irnet", 128, 28, nn.Hardtanh())
    unit("w4a4", 128, 28, nn.ReLU())
    unit("w4a4", 512, 7, nn.ReLU(), batch=8)
    unit("bbg", 128, 28, None, gated=True)
    unit("reactnet", 128, 28, RPReLU(128))
    unit("w4a4", 128, 28, nn.SiLU())
    alone("irnet", 64, 128, 3, 56, stride=2, padding=1)
    alone("lsq-w4a4", 128, 128, 3, 28, padding=1)
    alone("dorefa-w2a2", 128, 128, 3, 28, padding=1)
    alone("w4a4", 96, 96, 5, 14, padding=2, groups=96)


def mobile_widths():
    """Multiples of 8 that are none of 16, which is all that Triton itself specialises on."""
    unit("w4a4", 200, 14, nn.Hardswish(), groups=200)
    alone("w4a4", 24, 72, 1, 56)


def contiguous_layers():
    for scheme in ("w4a4", "irnet"):
        conv = layer(scheme, 128, 128, 3, padding=1).to(memory_format=torch.contiguous_format)
        with torch.autocast("cpu", torch.bfloat16):
            backward(conv(images(128, 28).contiguous()))


def float32_inputs_under_bfloat16():
    """As after a LayerNorm, whose output CUDA's autocast makes float32."""
    for scheme in ("lsq-w4a4", "irnet"):
        with torch.autocast("cpu", torch.bfloat16):
            backward(layer(scheme, 384, 1536, 1)(images(384, 14, dtype=torch.float32)))


def widest_tiles():
    unit("irnet", 128, 28, nn.Hardtanh())
    alone("w4a4", 256, 512, 1, 14)


def odd_shapes_in_float32():
    x = torch.empty(8, 33, 15, 15, requires_grad=True)
    backward(fastbin.QuantConv2d(33, 65, 3, stride=2, dilation=2)(x))


def check_products(kernels, target):
    for kernel in kernels:
        if kernel.name == "_convolve":
            assert re.search(INT8_PRODUCT[target], kernel.assembly)
        if kernel.name in ("_input_gradient", "_weight_gradient"):
            assert re.search(BF16_PRODUCT[target], kernel.assembly), kernel.name
        if kernel.name in (
            "_convolve",
            "_input_gradient",
            "_weight_gradient",
            "_encode",
            "_normalize",
            "_pool",
        ):
            assert re.search(WIDE_LOAD, kernel.assembly), kernel.name


def spills(kernels):
    return [(kernel.name, kernel.spilled) for kernel in kernels if kernel.spilled]


@pytest.mark.parametrize("target", INT8_PRODUCT)
def test_every_kernel_compiles_to_tensor_cores_and_wide_loads(target):
    kernels = compile_launches(every_kernel, target)
    assert {kernel.name for kernel in kernels} == KERNELS
    check_products(kernels, target)
    assert spills(kernels) == []


@pytest.mark.parametrize("workload", [float32_inputs_under_bfloat16, widest_tiles])
def test_the_products_fit_a_consumer_card(workload):
    kernels = compile_launches(workload, "sm_89")  # which holds each to the card's shared memory
    check_products(kernels, "sm_80")


def test_no_shipped_tile_spills_on_sm_90():
    kernels = compile_launches(other_shipped_tiles, "sm_90")
    check_products(kernels, "sm_90")
    assert spills(kernels) == []


def test_mobile_widths_move_whole_vectors():
    kernels = compile_launches(mobile_widths, "sm_90")
    on_activations = [kernel for kernel in kernels if not re.search("filters|zero_point", kernel.name)]
    assert [kernel.name for kernel in on_activations if re.search(r"(ld|st)\.global\S*\.b16", kernel.assembly)] == []
    assert spills(kernels) == []


def test_contiguous_layers_keep_their_products_pipelined():
    kernels = compile_launches(contiguous_layers, "sm_90")
    products = [kernel for kernel in kernels if re.search("convolve|gradient", kernel.name)]
    assert len(products) == 6
    for kernel in products:
        loop = kernel.assembly[: kernel.assembly.rindex("wgmma.mma_async")]
        assert not re.search(r"ld\.global\S*\.b16", loop), kernel.name
    assert spills(kernels) == []


def test_odd_shapes_compile_in_float32():
    kernels = compile_launches(odd_shapes_in_float32, "sm_90")
    assert any(re.search(INT8_PRODUCT["sm_90"], kernel.assembly) for kernel in kernels)
    assert spills(kernels) == []
