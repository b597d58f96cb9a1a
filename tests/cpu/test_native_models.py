"""Whole models in one native call, and what happens where that cannot be."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fastbin
from fastbin import FastbinError
from fastbin.deploy import freeze
from fastbin.deploy.cpu.entries import add_entries
from fastbin.deploy.cpu.native import programs_of
from fastbin.layers import QuantConv2d, tap_inputs
from tests.cpu.native import assert_agrees, engine_of, quantizers, run_natively, threads
from tests.deploy.trained import SHALLOW, SSQL_PLACEMENT, images, own_net, packed, settle, trained

MODELS = {
    **{scheme: (scheme, "resnet20_cifar", 16, {}) for scheme in ("irnet", "rbnn", "xnorpp", "bbg", "w4a32", "w32a4")},
    "pooled stem": ("w4a4", "resnet18", 32, SHALLOW),
    "pooled shortcuts": ("reactnet", "resnet18", 32, SHALLOW),
    "rounded shortcuts": (SSQL_PLACEMENT, "resnet18", 32, SHALLOW),
    "feature maps": ("w4a4", "resnet18", 32, {"features_only": True, **SHALLOW}),
    "repeated shortcuts": ("reactnet", "reactnet_a", 32, {"width": 0.25}),
    "mobile": ("w8a8", "mobilenetv3_small_050", 32, {}),
    "excited and bypassed": ("irnet", "test_efficientnet", 32, {}),
}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def reference(model, x):
    with fastbin.use_backend("torch"):
        return model(x)


@pytest.fixture(scope="module")
def original():
    with fastbin.use_backend("torch"):
        return freeze(trained("w4a4", "resnet18", 32, **SHALLOW))


@pytest.fixture
def engine(original):
    return copy.deepcopy(original)


@pytest.mark.parametrize("case", MODELS)
def test_a_loaded_model_is_one_native_call_with_the_trained_results(case, tmp_path):
    scheme, name, size, arguments = MODELS[case]
    with fastbin.use_backend("torch"):
        model = trained(scheme, name, size, **arguments)
    x = images(size=size)
    assert_agrees(run_natively(packed(model, tmp_path), x), reference(model, x))


@pytest.mark.parametrize("shape", [(1, 3, 33, 47), (5, 3, 9, 70), (3, 3, 130, 96)])
def test_the_result_depends_on_neither_threads_nor_batch_nor_layout(engine, shape):
    x = torch.randn(shape)
    alone = torch.cat([run_natively(engine, image[None]) for image in x])
    assert_agrees(alone, reference(engine, x))
    for count in (2, 3):
        with threads(count):
            assert torch.equal(run_natively(engine, x), alone)
    assert torch.equal(run_natively(engine, x.contiguous(memory_format=torch.channels_last)), alone)
    assert torch.equal(run_natively(engine, x.repeat_interleave(2, 3)[..., ::2]), alone)


def test_features_come_in_the_layout_that_pytorch_would_give(engine):
    x = images(size=64)
    for given in (x, x.contiguous(memory_format=torch.channels_last)):
        found, expected = run_natively(engine.forward_features, given), reference(engine.forward_features, given)
        assert_agrees(found, expected)
        assert found.stride() == expected.stride()
    assert not run_natively(engine.to(memory_format=torch.channels_last).forward_features, x).is_contiguous()


def test_threads_may_call_one_engine_at_once(engine):
    batches = [images(1 + seed % 3, size=32 + 8 * (seed % 2), seed=seed) for seed in range(24)]
    twin = copy.deepcopy(engine)
    with threads(2), ThreadPoolExecutor(4) as pool:
        found = list(pool.map(engine, batches))
    assert all(torch.equal(result, twin(x)) for result, x in zip(found, batches, strict=True))


def _send_result(engine, x, pipe):
    pipe.send(engine(x).tolist())


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads(engine):
    x, (receiving, sending) = images(1, size=32), multiprocessing.Pipe()
    with threads(2):
        expected = engine(x).tolist()
        child = multiprocessing.get_context("fork").Process(target=_send_result, args=(engine, x, sending), daemon=True)
        child.start()
    try:
        assert receiving.poll(60)
        assert receiving.recv() == expected
    finally:
        child.kill()


def test_hooks_are_called_and_the_rest_stays_native(engine):
    x, seen = images(size=32), []
    expected = engine(x)
    with engine.layer2.register_forward_hook(lambda _, inputs, output: seen.append(output)):
        assert_agrees(run_natively(engine, x, calls=4), expected)
    with engine.layer1[0].bn1.register_forward_hook(lambda _, inputs, output: output * 0):
        assert_agrees(run_natively(engine, x, calls=3 + 2), reference(engine, x))
    with tap_inputs([engine.layer3[0].conv2]) as taps:
        assert_agrees(engine(x), expected)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        run_natively(engine, x, calls=0)
    assert (seen[0].shape, taps[0][0].shape) == ((4, 16, 4, 4), (4, 24, 2, 2))
    assert any(module is engine.fc for module in seen)
    assert torch.equal(run_natively(engine, x), expected)


def _load_other_classifier(engine):
    engine.fc = nn.Linear(32, 10).requires_grad_(False)
    engine(images(size=32))
    engine.fc.load_state_dict(nn.Linear(32, 10).state_dict())


def _keep_five_classes(engine):
    for tensor in engine.fc.parameters():
        tensor.data = tensor.data[:5]


CHANGES = {
    "cut": _keep_five_classes,
    "turned": lambda engine: setattr(engine.conv1.weight, "data", engine.conv1.weight.data.mT),
    "load_state_dict": _load_other_classifier,
    "codes in place": lambda engine: engine.layer4[0].conv2.weight_codes.zero_(),
    "one element through data": lambda engine: engine.fc.bias.data[3].fill_(5),
    "weights through data": lambda engine: engine.conv1.weight.data.neg_(),
    "new data": lambda engine: setattr(engine.fc.weight, "data", -engine.fc.weight),
    "swapped": lambda engine: torch.utils.swap_tensors(engine.fc.weight, nn.Parameter(-engine.fc.weight, False)),
    "moved": lambda engine: engine.share_memory().fc.bias.data.neg_(),
    "new class": lambda engine: setattr(engine.act1, "__class__", nn.Hardswish),
    "new parameter": lambda engine: setattr(engine.fc, "bias", nn.Parameter(torch.ones(10), requires_grad=False)),
    "new child": lambda engine: setattr(engine.layer1[0], "act1", nn.Hardtanh()),
    "no classifier": lambda engine: engine.reset_classifier(0),
    "attribute": lambda engine: setattr(engine.maxpool, "stride", 1),
    "replaced forward": lambda engine: setattr(engine.fc, "forward", lambda x: x[:, :10]),
    "quantizer off": lambda engine: setattr(engine.layer2[0].conv1.input_quantizer, "enabled", False),
    "there and back": lambda engine: engine.bfloat16().float(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_change_to_the_model_goes_unseen(engine, change):
    x = images(size=32)
    before = engine(x)
    CHANGES[change](engine)
    after = engine(x)
    assert_agrees(after, reference(engine, x))
    assert not torch.equal(after, before)


WAYS_IN = {
    "data": lambda tensor: tensor.data,
    "state": lambda tensor: tensor.detach().data,
    "numpy": lambda tensor: tensor.numpy(),
    "shared": lambda tensor: tensor.share_memory_().data,
}


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize("way", WAYS_IN)
@pytest.mark.parametrize("width", [5, 201])
@pytest.mark.parametrize("name", ["0.weight_codes", "1.weight"])
def test_one_edited_number_is_seen_in_a_tensor_of_any_size(name, width, way, is_held):
    x = torch.rand(2, width, 1, 1)
    layers = nn.Sequential(QuantConv2d(width, width, 1, **quantizers("w8a8")), nn.Conv2d(width, width, 1))
    engine = engine_of(layers, x)
    tensor = engine.get_parameter(name)
    held = WAYS_IN[way](tensor) if is_held else None
    for place in (-1, width // 2):
        before = run_natively(engine, x)
        (held if is_held else WAYS_IN[way](tensor))[place, place] = -128
        engine[0](x)  # the layer has a watch of its own, which must not hide the edit from the model's
        after = run_natively(engine, x)
        assert not torch.equal(after, before)
        assert torch.equal(after, copy.deepcopy(engine)(x))


def test_large_tensors_of_a_loaded_model_are_not_summed_on_every_call(engine, tmp_path):
    loaded = packed(engine, tmp_path)
    loaded(images(size=32))
    large = {id(tensor) for tensor in loaded.parameters() if tensor.nbytes > 8192}
    assert large
    assert large.isdisjoint(map(id, programs_of(loaded).watch._summed))


def test_what_changes_nothing_keeps_the_program(engine):
    engine(images(size=32))
    programs = programs_of(engine)
    engine.train().eval().to("cpu").fc.register_forward_hook(print).remove()
    assert programs_of(engine) is programs


def test_other_precisions_and_gradients_run_in_pytorch(engine):
    x = images(size=32)
    with torch.autocast("cpu"):
        assert run_natively(engine, x, calls=0).dtype == torch.bfloat16
    with torch.enable_grad():
        engine.fc.requires_grad_(True)
        engine(x).sum().backward()
    assert engine.fc.weight.grad.any()
    assert run_natively(engine.double(), x.double(), calls=0).dtype == torch.float64


def test_it_loads_and_runs_in_inference_mode(engine, tmp_path):
    x = images(size=32)
    with torch.inference_mode():
        assert torch.equal(run_natively(packed(engine, tmp_path), x), engine(x))


def test_tracers_see_pytorchs_ops(engine):
    x = images(size=32)
    assert_agrees(run_natively(torch.compile(engine, fullgraph=True, backend="eager"), x, calls=0), engine(x))
    assert_agrees(torch.fx.symbolic_trace(engine)(x), engine(x))


def test_copies_are_native_too(engine):
    x = images(size=32)
    expected = engine(x)
    assert torch.equal(run_natively(pickle.loads(pickle.dumps(engine)), x), expected)


def test_bad_images_fare_as_in_pytorch(engine):
    x = images(size=32)
    assert engine(x[:0]).shape == (0, 10)
    with pytest.raises((FastbinError, RuntimeError), match="channels"):
        engine(x[:, :2])
    x[1, 2, 30, 31] = torch.nan
    assert engine(x)[1].isnan().all()
    assert run_natively(engine, images(size=32)).isfinite().all()


def test_weights_that_are_not_finite_show_in_the_result(engine):
    engine.conv1.weight[0] = torch.nan
    assert engine(images(size=32)).isnan().all()


def test_a_lazily_negated_image_keeps_its_sign(engine):
    x = images(1, size=32)
    assert_agrees(engine(torch._neg_view(x)), reference(engine, -x))


def test_a_number_that_is_replaced_by_an_equal_one_is_still_watched(engine):
    engine.act1, x = nn.PReLU().requires_grad_(False), images(size=32)
    before = engine(x)
    engine.act1.weight = copy.deepcopy(engine.act1.weight)
    engine(x)
    engine.act1.weight.fill_(-3)
    assert not torch.equal(engine(x), before)


class Counting(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.calls = inner, []

    def forward(self, x):
        self.calls.append(len(x))
        return self.inner(x)


def test_a_users_own_code_runs_on_every_call(engine):
    wrapped, x = add_entries(Counting(engine)), images(size=32)
    assert torch.equal(run_natively(wrapped, x), run_natively(wrapped, x))
    assert wrapped.calls == [4, 4]


@pytest.mark.parametrize(
    ("build", "size", "calls"),
    [
        (lambda: trained("w4a4", "test_vit", 32, img_size=32, depth=1), 32, 4),
        (lambda: trained("adabin", "resnet18", 32, **SHALLOW), 32, 8),
        (lambda: settle(fastbin.quantize(own_net(), "w4a4"), images()), 16, 5),
    ],
    ids=["transformer", "offsets", "own net"],
)
def test_an_uncovered_model_runs_layer_by_layer(build, size, calls):
    with fastbin.use_backend("torch"):
        model = build()
    x = images(size=size)
    assert_agrees(run_natively(freeze(model), x, calls), reference(model, x))
