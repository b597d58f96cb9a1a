from collections import Counter

import pytest
import torch

import fastbin
from fastbin import FastbinError, use_backend
from fastbin.deploy import Replay, freeze, replay
from fastbin.layers import quantized_layers, tap_inputs
from fastbin.ops import host, rules
from fastbin.ops.conv import convolve_codes
from tests.deploy.trained import SCHEMES, SHALLOW, SSQL_PLACEMENT, images, packed, trained
from tests.training.emulated_graphs import emulate

ARCHITECTURES = {
    "stem and downsampling": ("w4a4", "resnet18", 32, SHALLOW),
    "pooled downsampling": ("reactnet", "resnet18", 32, SHALLOW),
    "bottleneck": ("bbg", "resnet50", 32, SHALLOW),
    "squeeze and excite": ("w8a8", "seresnet18", 32, SHALLOW),
    "quantized shortcuts": (SSQL_PLACEMENT, "resnet18", 32, SHALLOW),
    "vgg": ("bbg", "vgg_small", 16, {"width": 0.125}),
    "reactnet": ("reactnet", "reactnet_a", 32, {"width": 0.125}),
    "depthwise": ("irnet", "test_efficientnet", 32, {}),
    "standardised weights": ("w4a4", "test_nfnet", 32, {}),
    "transformer": ("w4a4", "test_vit", 32, {"img_size": 32}),
}


@pytest.fixture(autouse=True)
def _references():
    """The native kernels have their tests in tests/cpu."""
    with torch.no_grad(), use_backend("torch"):
        yield


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_gives_the_trained_logits_to_the_bit(scheme, tmp_path):
    model = trained(scheme)
    engine = packed(model, tmp_path)
    for x in (images(), channels_last(images(size=21))):
        assert torch.equal(engine(x), model(x))
    assert engine(images()).std(0).min() > 0


@pytest.mark.parametrize("case", ARCHITECTURES)
def test_every_kind_of_block_gives_the_trained_logits_to_the_bit(case, tmp_path):
    scheme, name, size, arguments = ARCHITECTURES[case]
    model = trained(scheme, name, size, **arguments)
    engine = packed(model, tmp_path)
    for x in (images(size=size), channels_last(images(size=size))):
        assert torch.equal(engine(x), model(x))


@pytest.mark.parametrize("scheme", ["irnet", "w4a4", "w8a8", "dorefa-w8a8"])
def test_each_layer_has_the_accumulators_of_training(scheme, tmp_path):
    def accumulators(layer, x):
        quantizer, weight = layer.input_quantizer, layer.quantized_weight()
        codes, geometry = quantizer.encode(x).codes, layer.geometry(x)
        grid = quantizer.grid() if rules.has_zero_point(quantizer.rule) else None
        size, one = geometry.output_size(x.shape, weight.codes.shape), torch.ones(1, dtype=torch.float64)
        return convolve_codes(
            False, codes, one, grid, weight.codes, one, weight.zero, None, list(geometry), size,
            torch.float64, True, False,
        )[0]  # fmt: skip

    model = trained(scheme)
    ours, theirs = quantized_layers(packed(model, tmp_path)).values(), quantized_layers(model).values()
    with tap_inputs(theirs) as inputs:
        model(images())
    for packed_layer, trained_layer, (x,) in zip(ours, theirs, inputs, strict=True):
        assert torch.equal(accumulators(packed_layer, x), accumulators(trained_layer, x))
        assert torch.equal(packed_layer(x), trained_layer(x))


def test_integer_layers_hold_no_float_weights():
    model = trained("w4a4", width=2.0)
    engine = freeze(model)

    def size(module):
        return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))

    assert size(engine) < 0.28 * size(model)


def test_hooks_and_taps_see_float_tensors():
    model = trained("w4a4")
    seen = []
    for net in (model, freeze(model)):
        outputs = []
        for module in (net.layer1[0].bn1, net.layer1[1].conv2, net.layer2[0].act1, net.layer2[1]):
            module.register_forward_hook(lambda _, inputs, output, to=outputs: to.extend([*inputs, output]))
        with tap_inputs([net.layer3[0].conv2]) as taps:
            logits = net(channels_last(images()))
        seen.append([*outputs, *taps[0], logits])
    torch.testing.assert_close(*seen, rtol=0, atol=0)


def test_autocast_and_float64_follow_the_trained_model(tmp_path):
    model, x = trained("w4a4"), channels_last(images())
    with torch.autocast("cpu"):
        assert torch.equal(freeze(model)(x), model(x))
    assert torch.equal(packed(model.double(), tmp_path)(x.double()), model(x.double()))


def test_a_cast_to_16_bits_leaves_grids_and_scales_alone():
    engine = freeze(trained("w8a8"))
    layer = engine.layer1[0].conv1
    grid, scale = layer.input_quantizer.grid(), layer.weight_quantizer.scale
    assert engine.bfloat16()(images().bfloat16()).dtype == torch.bfloat16
    assert torch.equal(layer.input_quantizer.grid(), grid)
    assert torch.equal(layer.weight_quantizer.scale, scale)


def test_a_result_depends_on_neither_the_batch_nor_the_mode():
    engine = freeze(trained("w4a4").double())
    x = images().double()
    together = engine(x)
    torch.testing.assert_close(engine.train()(x[:1]), together[:1])
    assert engine(x[:0]).shape == (0, 10)


def test_the_engine_compiles_as_one_graph():
    engine, x = freeze(trained("w4a4", "resnet18", **SHALLOW)), channels_last(images(size=32))
    assert torch.equal(torch.compile(engine, fullgraph=True, backend="eager")(x), engine(x))


@pytest.mark.parametrize(("scheme", "unwritten"), [("w4a4", 9), ("irnet", 0), ("reactnet", 0)])
def test_a_unit_is_one_launch_and_writes_floats_only_for_shortcuts(scheme, unwritten, monkeypatch, device):
    triton = pytest.importorskip("triton")
    engine, launches, placeholders = freeze(trained(scheme)).to(device), Counter(), []

    def record(kernel, _):
        def count(*args, **options):
            launches[kernel.fn.__name__] += 1
            if dict(zip(kernel.arg_names, args, strict=False)).get("out", True) is None:
                placeholders.append(kernel)

        return count

    monkeypatch.setattr(triton.KernelInterface, "__getitem__", record)
    with use_backend("triton"):
        engine(channels_last(images()).to(device))
    assert launches == {"_normalize": 1, "_run_unit": 18}
    assert len(placeholders) == unwritten


def check_replay(engine, device):
    graphed = Replay(engine, shapes=2)
    batches = [images(count, seed=seed).to(device) for seed, count in enumerate((2, 2, 3, 1, 2, 1))]
    results = [graphed(x) for x in batches]
    for x, result in zip(batches, results, strict=True):
        assert torch.equal(result, engine(channels_last(x)))
    assert [shape[0] for shape, _ in graphed._graphs] == [2, 1]


def test_replay_under_the_rules_of_cuda_graphs(monkeypatch):
    engine = freeze(trained("reactnet", "resnet18", **SHALLOW))
    with pytest.raises(FastbinError, match="GPU"):
        Replay(engine)
    emulate(monkeypatch, free_bytes=100)
    monkeypatch.setattr(host, "is_readable", lambda tensor: False)  # as on a GPU
    monkeypatch.setattr(replay, "_gpu_of", lambda model: torch.device("cpu"))
    check_replay(engine, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["irnet", "w8a8"])
def test_replay_as_a_cuda_graph(scheme):
    check_replay(freeze(trained(scheme)).cuda(), "cuda")


def test_a_backbone_gives_its_feature_maps(tmp_path):
    model = trained("irnet", "resnet18", 32, features_only=True, **SHALLOW)
    fastbin.export(model, tmp_path / "m.safetensors")
    x = channels_last(images(size=32))
    torch.testing.assert_close(fastbin.load(tmp_path / "m.safetensors")(x), model(x), rtol=0, atol=0)
