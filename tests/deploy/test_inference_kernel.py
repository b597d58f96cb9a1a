import re

import pytest
import torch
from torch import nn

import fastbin
from fastbin import use_backend
from fastbin.deploy import freeze
from fastbin.fusion import unit as described
from fastbin.fusion.unit import Flow, Shortcut
from fastbin.fusion.walk import run_block
from fastbin.layers import QuantConv2d
from fastbin.ops.epilogue import Epilogue
from fastbin.ops.norm import Activation
from fastbin.ops.quantize import Encoding
from fastbin.ops.rules import make_grid
from tests.deploy.trained import settle
from tests.kernels.ahead_of_time import TARGETS, compile_launches

pytest.importorskip("triton")


class Unit(nn.Module):
    """One unit, and the layer whose codes it emits."""

    def __init__(self, scheme, inputs, outputs, act, shortcut=None, **window):
        super().__init__()
        scheme = fastbin.get_scheme(scheme)
        precision = {"weight": scheme.weight, "activation": scheme.activation}
        self.conv = QuantConv2d(inputs, outputs, **{"kernel_size": 3, "padding": 1, **window}, **precision)
        self.bn, self.act, self.shortcut = nn.BatchNorm2d(outputs), act, shortcut
        self.gate = nn.Parameter(torch.ones(outputs)) if shortcut == "gated" else None
        self.next, self.next_bn = QuantConv2d(outputs, 2, 1, **precision), nn.BatchNorm2d(2)

    def run(self, x, next_shortcut=Shortcut()):  # noqa: B008
        shortcut = Shortcut(gate=self.gate) if self.shortcut else None
        following = described.Unit(self.next, self.next_bn, shortcut=next_shortcut)
        return run_block(Flow(x), [described.Unit(self.conv, self.bn, self.act, shortcut)], [following])

    def forward(self, x):
        return self.next(self.run(x).value)


UNITS = {
    "binary": lambda: Unit("irnet", 33, 33, nn.Hardtanh(), "plain", bias=False),
    "rprelu and shifted signs": lambda: Unit("reactnet", 16, 16, fastbin.layers.RPReLU(16), "plain"),
    "gate": lambda: Unit("bbg", 16, 16, None, "gated"),
    "zero points and a stride": lambda: Unit("w8a8", 3, 65, nn.ReLU(), stride=2),
    "half-integer weights": lambda: Unit("dorefa-w2a2", 8, 24, nn.ReLU6(), kernel_size=1, padding=0),
    "depthwise": lambda: Unit("w4a4", 32, 32, nn.ReLU(), "plain", groups=32),
    "activation that is not fused": lambda: Unit("lsq-w3a3", 8, 8, nn.SiLU(), dilation=2),
}


def unit_and_input(case):
    unit = UNITS[case]()
    x = torch.randn(2, unit.conv.in_channels, 7, 6).contiguous(memory_format=torch.channels_last)
    return settle(unit, x), x


@torch.no_grad()
@pytest.mark.parametrize("case", UNITS)
def test_the_kernel_agrees_with_the_trained_unit(case, device):
    unit, x = unit_and_input(case)
    expected, engine = unit.run(x), freeze(unit).to(device)
    with use_backend("triton"):
        found, alone = engine.run(x.to(device)), engine.conv(x.to(device))
    torch.testing.assert_close(alone.cpu(), unit.conv(x))
    torch.testing.assert_close(found.value.cpu(), expected.value)
    assert (found.encoded is None) == (expected.encoded is None)
    if expected.encoded is not None:
        assert expected.encoded.codes.unique().numel() > 1
        assert torch.equal(found.encoded.codes.cpu(), expected.encoded.codes)
        assert torch.equal(found.encoded.scale.cpu(), expected.encoded.scale)


@torch.no_grad()
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_in_half_precision_it_rounds_where_the_training_kernels_do(layout, device):
    unit, x = unit_and_input("binary")
    engine, x = freeze(unit).to(device), x.to(device, torch.float16, memory_format=layout)
    with use_backend("triton"), torch.autocast(device.type, torch.float16):
        found, expected = engine.run(x), unit.to(device).run(x)
    assert found.value.stride() == expected.value.stride()
    assert torch.equal(found.value, expected.value)
    assert torch.equal(found.encoded.codes, expected.encoded.codes)


@torch.no_grad()
def test_codes_alone_are_the_same_codes_and_a_nan_reaches_the_output(backend, device):
    unit, x = unit_and_input("zero points and a stride")
    engine, x = freeze(unit).to(device), x.to(device)
    expected = engine.run(x).encoded.codes
    flow = engine.run(x, next_shortcut=None)
    assert flow.written is None
    assert torch.equal(flow.encoded.codes, expected)
    x[0, 0, 0, 0] = torch.nan
    assert engine.next.run_unit(engine.run(x, next_shortcut=None), None).value.isnan().all()


def test_a_shortcut_of_another_shape_is_refused(backend, device):
    unit, x = unit_and_input("zero points and a stride")
    unit.shortcut = "plain"
    with pytest.raises(fastbin.FastbinError, match="does not fit its branch"):
        freeze(unit).to(device).run(x.to(device))


@torch.no_grad()
def test_the_op_passes_opcheck(device):
    unit, x = unit_and_input("zero points and a stride")
    engine, calls = freeze(unit).to(device), []
    with pytest.MonkeyPatch.context() as patch, use_backend("triton"):
        patch.setattr("fastbin.ops.inference.unit_forward", lambda _, **named: calls.append(named) or (x, x, x))
        engine.run(x.to(device))
    torch.library.opcheck(
        torch.ops.fastbin.unit_forward, tuple(calls[0].values()), test_utils=("test_schema", "test_faketensor")
    )


def resnet_units():
    """ResNet-18's at batch 256: binary with a shortcut, and 8-bit passing codes alone."""
    torch.set_grad_enabled(False)  # in a process of its own
    for scheme, channels, side in (("irnet", 64, 56), ("w8a8", 256, 14)):
        spec = fastbin.get_scheme(scheme)
        with use_backend("torch"):
            conv = QuantConv2d(
                channels, channels, 3, padding=1, bias=False, weight=spec.weight, activation=spec.activation
            )
            layer = freeze(settle(conv, torch.randn(1, channels, 2, 2)))
            encoded = layer.input_quantizer.encode(torch.zeros(1, channels, 1, 1))
        x = torch.empty(256, side, side, channels, dtype=torch.bfloat16).permute(0, 3, 1, 2)
        vector, is_binary = torch.empty(channels), scheme == "irnet"
        epilogue = Epilogue(
            torch.empty(2, channels), vector, vector, Activation(-1.0, 1.0), x if is_binary else None, None,
            Encoding(make_grid(torch.ones(1)), layer.input_quantizer.rule),
        )  # fmt: skip
        with torch.autocast("cpu"):
            layer.run_unit(Flow(x, encoded._replace(codes=torch.empty_like(x, dtype=torch.int8))), epilogue, is_binary)


TENSOR_CORES = {
    "sm_80": r"mma\.sync.*s32\.s8\.s8",
    "sm_89": r"mma\.sync.*s32\.s8\.s8",
    "sm_90": r"wgmma.*s32\.s8\.s8",
    "gfx942": r"v_mfma_i32\w*i8",
}


@pytest.mark.parametrize("target", TARGETS)
def test_it_compiles_to_int8_tensor_cores_without_spills(target):
    kernels = compile_launches(resnet_units, target)
    assert [kernel.name for kernel in kernels] == ["_run_unit"] * 2
    for kernel in kernels:
        assert re.search(TENSOR_CORES[target], kernel.assembly)
        assert re.search(r"st\.global\.v[24]|_store_dwordx[24]", kernel.assembly)
        assert kernel.spilled == 0
