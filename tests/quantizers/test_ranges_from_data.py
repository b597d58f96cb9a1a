"""Ranges come from the data, whatever happened first and however often a layer is called."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fastbin
from fastbin import FastbinError
from fastbin.models import observe_ranges
from fastbin.ops import host
from fastbin.quantizers import RunningRange

RANGED = ["w8a4", "lsq-w8a4", "pact-w8a4"]
ODD = {
    "zeros": torch.zeros_like,
    "bytes": lambda x: 255 * torch.rand_like(x),
    "tiny": lambda x: x / 1000,
    "inf": lambda x: x.index_fill(3, torch.tensor([0]), torch.inf),
    "nan": lambda x: x * torch.nan,
}


def chain(scheme):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 1, bias=False), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 2, 1)
    return fastbin.quantize(nn.Sequential(*layers), scheme, images())


def images(count=8):
    return torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(1))


def train(model, batches, lr=1e-4):
    optimizer = torch.optim.Adam(model.parameters(), lr)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return model


def ranges(model):
    return torch.cat([part.current()[:, :3] for part in model.modules() if isinstance(part, RunningRange)])


def error(model, x):
    with fastbin.full_precision(model):
        expected = model.eval()(x)
    return ((model(x) - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("odd", ODD)
@pytest.mark.parametrize("scheme", RANGED)
def test_a_shape_check_leaves_no_trace(scheme, odd):
    checked, x = chain(scheme), images()
    checked(ODD[odd](x))
    for model in (checked, plain := chain(scheme)):
        train(model, [x] * 3)
    if scheme == "w8a4":  # its moving average is left to forget a range that was not far off
        assert error(train(checked, [x] * 20), x) < 1.2 * error(train(plain, [x] * 20), x)
    else:
        assert_close(checked.state_dict(), plain.state_dict())


def test_nor_do_many_before_a_save_and_other_weights(tmp_path):
    checked, plain, x = chain("lsq-w4a4"), chain("lsq-w4a4"), images()
    checked[1].weight.data *= 3
    for _ in range(6):
        checked(2 * x).sum().backward()
    checked[1].weight.data.copy_(plain[1].weight)
    loaded = chain("lsq-w4a4")
    loaded.load_state_dict(checked.state_dict())
    expected = train(plain, [x] * 2).state_dict()
    for model in (checked, loaded):
        assert_close(train(model, [x] * 2).state_dict(), expected)


@pytest.mark.parametrize("gain", [0, 0.1, 100])
def test_an_odd_batch_that_was_trained_on_gives_way(gain):
    x = images()
    odd, plain = (train(chain("lsq-w8a4"), [first * x, x, x, x]) for first in (gain, 1))
    assert error(odd, x) < 1.2 * error(plain, x)


@pytest.mark.parametrize("how", ["trained", "calibrated", "released"])
def test_a_settled_step_stays(how):
    model, x = chain("lsq-w4a4"), images()
    if how == "calibrated":
        fastbin.calibrate(train(model, [x]), [x], method="minmax")
    state = train(model, [x] * {"trained": 3, "calibrated": 0, "released": 1}[how]).state_dict()
    added = ("share", "trials_left", "fixed_point_bits", "trained_bits") if how == "released" else ()
    loaded = chain("lsq-w4a4")
    loaded.load_state_dict({key: tensor for key, tensor in state.items() if not key.endswith(added)})
    loaded(torch.zeros_like(x))
    assert_close(ranges(loaded), ranges(model))


class Shared(nn.Module):
    """One layer that sees its input at several sizes."""

    def __init__(self, gains):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.head, self.out = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 2, 1)
        self.gains, self.run = gains, lambda layer, x: layer(x)

    def forward(self, x):
        levels = [gain * self.stem(x)[:, :, :rows] for gain, rows in self.gains]
        return torch.cat([self.out(self.run(self.head, level)) for level in levels], 2)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("scheme", ["w8a8", "lsq-w8a8"])
def test_a_layer_called_several_times_gets_the_range_of_all_calls(scheme, order):
    gains, x = [(30, 8), (1, 4), (0.01, 2)][::order], images()
    model = copy.deepcopy(fastbin.quantize(Shared(gains), scheme, x))
    whole = fastbin.layers.quantize_layer(nn.Conv2d(4, 4, 1), None, fastbin.get_scheme(scheme).activation)
    with torch.no_grad():
        for step in range(6):
            batch = x * (1 + step / 10)
            model(batch)
            whole(torch.cat([gain * model.stem(batch)[:, :, :rows] for gain, rows in gains], 2))
    assert_close(ranges(model.head.input_quantizer), ranges(whole))


@pytest.mark.parametrize("order", [1, -1])
def test_so_does_one_that_is_called_from_outside_any_converted_model(order, backend, device):
    layer, x = fastbin.QuantConv2d(3, 2, 1).to(device), images(2).to(device)
    whole = copy.deepcopy(train(layer, [x] * 3))
    kept_from_a_look = layer(x), whole(x)
    for model in (layer, whole):
        model(x).sum().backward()
        model(x).sum().backward()
    for step in range(1, 4):
        levels = [step * gain * x[:, :, :rows] for gain, rows in [(5, 8), (1, 4), (0.1, 2)][::order]]
        sum(layer(level).sum() for level in levels).backward()
        whole(torch.cat(levels, 2)).sum().backward()
    assert_close(ranges(layer), ranges(whole))
    assert ranges(layer)[0, 1] > 2 * x.max()
    del kept_from_a_look


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("how", ["by hand", "converted", "without gradients"])
@pytest.mark.parametrize("scheme", ["w8a8", "lsq-w8a8", "pact-w8a8"])
def test_from_its_first_step_on(scheme, how, order):
    x, activation = images(2), fastbin.get_scheme(scheme).activation
    levels = [3 * x, x[:, :, :4].relu(), x[:, :, :2].relu() / 100][::order]
    layer, whole = (fastbin.QuantConv2d(3, 2, 1, activation=activation) for _ in range(2))
    if how == "converted":
        layer = fastbin.quantize(nn.Sequential(nn.Conv2d(3, 2, 1)), scheme, x, overrides={"0": scheme})
    optimizer = torch.optim.SGD([*layer.parameters(), *whole.parameters()], 1e-4)
    for _ in range(5):
        with torch.set_grad_enabled(how != "without gradients"):
            loss = sum(layer(level).square().mean() for level in levels) + whole(torch.cat(levels, 2)).square().mean()
        if loss.requires_grad:
            loss.backward()
            optimizer.step()
        assert_close(ranges(layer)[-1], ranges(whole)[-1])


@pytest.mark.parametrize("odd", ["zeros", "bytes", "nan"])
def test_a_shape_check_whose_output_is_kept_is_no_part_of_the_first_step(odd):
    checked, plain, x = chain("lsq-w8a4"), chain("lsq-w8a4"), images()
    kept = checked(ODD[odd](x[:1]))
    assert_close(train(checked, [x] * 3).state_dict(), train(plain, [x] * 3).state_dict())
    del kept


@pytest.mark.parametrize("how", ["keyword", "colour", "bytes", "forward"])
def test_a_blank_image_is_no_data_however_it_is_passed(how, tmp_path):
    model, zeros = chain("w8a8"), torch.zeros(2, 3, 8, 8)
    if how == "keyword":
        model(input=zeros + 1)
    elif how == "colour":
        model(zeros + torch.tensor([1.0, 2.0, 3.0]).view(3, 1, 1))
    elif how == "bytes":
        model[0].register_forward_pre_hook(lambda _, inputs: inputs[0] / 255)
        model(zeros.byte())
    else:
        model.forward(zeros)
    with pytest.raises(FastbinError, match="guessed ranges"):
        fastbin.export(model, tmp_path / "m.safetensors")


@pytest.mark.parametrize("scheme", RANGED)
def test_other_float_weights_take_the_ranges_with_them_but_nearby_ones_do_not(scheme):
    x, fresh = images(), chain(scheme)
    model = train(chain(scheme), [x] * 4)
    floats = {key: tensor for key, tensor in fresh.state_dict().items() if "quantizer" not in key}
    before = ranges(model)
    model.load_state_dict(floats, strict=False)
    assert_close(ranges(model), before)
    for each in (model, fresh):
        each.load_state_dict({key: 3 * tensor for key, tensor in floats.items()}, strict=False)
    assert_close(train(model, [x] * 2).state_dict(), train(fresh, [x] * 2).state_dict())


def test_a_cast_of_all_buffers_keeps_the_widths_and_ranges():
    model, x = train(chain("w3a3"), [images()]).eval(), images()
    expected = model(x)
    assert model.type(torch.float32)(x).equal(expected)


@pytest.mark.parametrize("scheme", ["w4a4", "lsq-w4a4"])
def test_such_a_layer_may_be_checkpointed_or_compiled(scheme):
    x = images().double()
    models = [fastbin.quantize(Shared([(5, 8), (1, 4)]).double(), scheme, x) for _ in range(3)]
    models[1].run = lambda layer, level: checkpoint(layer, level, use_reentrant=False)
    torch.compiler.reset()
    models[2].compile(fullgraph=True, backend="eager")
    plain, *others = (train(model, [x, 1.5 * x, x, 2 * x]).state_dict() for model in models)
    assert_close(others, [plain] * 2)


def test_a_pass_that_fails_does_not_stop_the_ranges():
    model, x = train(chain("w8a8"), [images()] * 3), images()
    with pytest.raises(RuntimeError):
        model(x[:, :2])
    before = ranges(model[1])
    model[1](3 * model[0](x))
    assert (ranges(model[1]).abs() > 1.1 * before.abs()).all()


def test_observed_ranges_do_not_depend_on_the_batching():
    x, found = images(9) * torch.arange(1, 10).view(-1, 1, 1, 1), []
    for sizes in (9, [1, 8], [4, 4, 1]):
        with observe_ranges(model := chain("lsq-w4a4").eval()):
            for batch in x.split(sizes):
                model(batch)
        found.append(ranges(model))
    assert_close(found[1:], found[:1] * 2)


@pytest.mark.parametrize("scheme", ["w8a8", "lsq-w8a8"])
def test_without_ranges_each_sample_is_evaluated_by_its_own(scheme, backend, device):
    model, x = chain(scheme).to(device).eval(), images(2).to(device)
    x[1] *= 100
    state = copy.deepcopy(model.state_dict())
    assert error(model, x[1:]) < 0.1
    assert_close(model(x), torch.cat([model(sample[None]) for sample in x]))
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    with observe_ranges(calibrated := copy.deepcopy(model)):
        calibrated(x[1:])
    assert_close(model[1](model[0](x[1:])), calibrated[1](model[0](x[1:])), rtol=1e-3, atol=1e-2)


def test_a_blank_image_is_no_data_but_a_dead_layers_zeros_are(tmp_path):
    model, x = chain("w8a8"), images()
    for _ in range(5):
        model(torch.ones_like(x))
    assert error(model, x) < 0.05
    nn.init.constant_(model[1].bias, -100)
    model.train()(x)
    assert not ranges(model[3]).any()
    fastbin.export(model, tmp_path / "m.safetensors")


@pytest.mark.parametrize("first", [None, "zeros", "nan"])
@pytest.mark.parametrize("scheme", RANGED)
def test_without_ranges_there_is_no_export(scheme, first, tmp_path):
    model = chain(scheme)
    if first:
        model(ODD[first](images()))
    with pytest.raises(FastbinError, match="guessed ranges"):
        fastbin.export(model, tmp_path / "m.safetensors")


@pytest.mark.parametrize("scheme", [*RANGED, "adabin", "recu"])
def test_no_step_reads_from_the_device(scheme, monkeypatch):
    class NoReads(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert op is not torch.ops.aten._local_scalar_dense.default
            return op(*args, **(kwargs or {}))

    model = chain(scheme)
    monkeypatch.setattr(host, "is_readable", lambda _: False)
    monkeypatch.delattr(RunningRange, "is_calibrated")
    with fastbin.use_backend("torch"), NoReads():
        for _ in range(4):
            model(images()).sum().backward()
    assert all(part.is_primed for part in model.modules() if isinstance(part, RunningRange))
