import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import fastbin
from fastbin.errors import FastbinError
from fastbin.layers import quantize_layer, quantized_layers
from fastbin.tasks.fine_tuning import adopt_fitted_weights


def images(count=48, seed=0, size=12):
    """Smooth, as photos are."""
    coarse = torch.randn(count, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
    return F.interpolate(coarse, size, mode="bilinear")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, padding=1)
        self.body = nn.Sequential(
            nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(),
            nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.SiLU(), nn.Conv2d(16, 16, 1),
        )  # fmt: skip
        self.hidden, self.head = nn.Linear(16, 24), nn.Linear(24, 5)

    def forward(self, x):
        x = self.stem(x).relu()
        return self.head(self.hidden((x + self.body(x)).flatten(2).mT).relu()).mean(1)


def net(scheme, kind=Net):
    torch.manual_seed(0)
    return fastbin.quantize(kind().eval(), scheme, images(2))


@torch.no_grad()
def error(model, *inputs):
    inputs = inputs or (images(seed=1),)
    with fastbin.full_precision(model):
        expected = model(*inputs)
    return ((model(*inputs) - expected).norm() / (expected - expected.mean(0)).norm()).item()


def assert_same_state(model, state):
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("scheme", ["w3a3", "w4a8", "w3a32", "lsq-w3a3", "pact-w3a3", "dorefa-w3a3"])
def test_fitting_beats_the_extremes_on_other_images_and_keeps_the_float_model(scheme):
    model, plain = net(scheme), net("float")
    extremes = error(fastbin.calibrate(model, [images()], method="minmax"))
    assert error(fastbin.calibrate(model, [images()])) < 0.5 * extremes
    with fastbin.full_precision(model):
        torch.testing.assert_close(model(images()), plain(images()))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(8, 12, (3, 2), 2, (2, 1), 2, groups=2), (8, 9, 11)),
        (lambda: nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect", bias=False), (8, 7, 7)),
        (lambda: nn.Conv1d(8, 6, 5, padding=2), (8, 30)),
        (lambda: nn.ConvTranspose2d(8, 6, 3, 2, 1, groups=2), (8, 6, 6)),
        (lambda: nn.Linear(8, 6, bias=False), (8,)),
        (lambda: nn.Linear(2, 1), (2,)),
    ],
)
def test_every_kind_of_layer_is_fitted_and_packed(layer, shape, tmp_path):
    torch.manual_seed(0)
    x = (torch.randn(400, *shape).movedim(1, -1) * torch.logspace(0, -1, shape[0]) + 0.1).movedim(-1, 1)
    model = nn.Sequential(layer())
    plain = copy.deepcopy(model)
    quantize_layer(model[0], 4, 4)
    extremes = error(fastbin.calibrate(model.eval(), [x], method="minmax"), x)
    assert error(fastbin.calibrate(model, [x]), x) < 0.9 * extremes
    fastbin.export(model, tmp_path / "packed.safetensors")
    torch.testing.assert_close(fastbin.load(tmp_path / "packed.safetensors", into=plain)(x), model(x))


@pytest.mark.parametrize("method", ["fit", "minmax"])
def test_batching_does_not_matter(method):
    x, labels = images(), torch.arange(48)
    whole = fastbin.calibrate(net("lsq-w4a4"), [x], method)
    parts = fastbin.calibrate(net("lsq-w4a4"), iter([x[:1], (x[1:8], labels[1:8]), {"images": x[8:]}]), method)
    torch.testing.assert_close(parts(x), whole(x))


def test_two_bits_and_then_six_equal_six():
    straight, detour = net("w4a4"), net("w4a4")
    fastbin.set_bits(detour, 2, 2)
    fastbin.calibrate(detour, [images()])
    for model in (straight, detour):
        fastbin.set_bits(model, 6, 6)
    fastbin.calibrate(straight, [images()], method="minmax")
    assert detour(images()).equal(straight(images()))  # a fit for other widths plays no part
    assert_same_state(fastbin.calibrate(detour, [images()]), fastbin.calibrate(straight, [images()]).state_dict())


@pytest.mark.parametrize("scheme", ["w4a4", "lsq-w4a4", "pact-w4a4", "dorefa-w4a4"])
def test_training_starts_from_the_fit_and_calibration_does_not_undo_it(scheme):
    model = fastbin.calibrate(net(scheme), [images()])
    expected, adopted = model(images()), copy.deepcopy(model)
    adopt_fitted_weights(adopted)
    torch.testing.assert_close(adopted(images()), expected)
    model.train().body[1].eval()
    output = model(images())
    torch.testing.assert_close(output, expected)
    output.square().sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.parameters())
    torch.optim.SGD(model.parameters(), 1e-4).step()
    trained = copy.deepcopy(model.state_dict())
    assert_same_state(fastbin.calibrate(model, [3 * images()]), trained)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_gradients_with_a_scale_for_each_channel(backend, device):
    torch.manual_seed(0)
    layer = quantize_layer(nn.Conv2d(20, 16, 3, padding=1), 4, 4).to(device)
    x = (torch.rand(4, 20, 5, 5) * torch.logspace(0, -1, 20)[:, None, None]).to(device).requires_grad_()
    fastbin.calibrate(layer, [x.detach()])
    upstream, weight = torch.randn(4, 16, 5, 5, device=device), layer.effective_weight(torch.float32)
    plain = F.conv2d(layer.input_quantizer.requantize(x), weight, layer.product_bias, padding=1)
    with fastbin.use_backend(backend):
        output = layer(x)
        gradients = torch.autograd.grad(output, [x, layer.weight], upstream)
    torch.testing.assert_close(output, plain, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(gradients, torch.autograd.grad(plain, [x, layer.weight], upstream), rtol=1e-3, atol=1e-3)


def test_a_fit_travels_with_the_state(tmp_path):
    model, fresh, x = fastbin.calibrate(net("w4a4"), [images()]), net("w4a4"), images()
    unfitted = copy.deepcopy(fastbin.calibrate(fresh, [x], method="minmax"))
    fastbin.save(model, tmp_path / "model.safetensors")
    fresh.load_state_dict(model.state_dict())
    for other in (fresh, copy.deepcopy(model), fastbin.load(tmp_path / "model.safetensors", into=Net())):
        assert other(x).equal(model(x))
    fresh.load_state_dict(unfitted.state_dict())
    assert fresh(x).equal(unfitted(x))
    assert fastbin.calibrate(model, [x], method="minmax")(x).equal(unfitted(x))


class Shared(Net):
    def forward(self, x):
        x = self.stem(x).relu()
        return self.head(self.hidden((self.body(5 * x) + self.body(x)).mean((2, 3))))


class Stateful(Net):
    def forward(self, x):
        self.skips = [self.stem(x).relu()]
        return self.head(self.hidden((self.body(self.skips[0]) + self.skips.pop()).mean((2, 3))))


class Branching(Net):
    def forward(self, x):
        x = self.stem(x).relu()
        tokens = self.body(x).flatten(2).mT
        chosen = tokens[tokens[..., 0] > tokens[..., 0].median()]
        return self.head(tokens.mean(1) @ torch.ones(16, 24) + self.hidden(chosen).mean(0))


@pytest.mark.parametrize("kind", [Shared, Stateful, Branching])
def test_unusual_forward_passes(kind):
    model, x = net("w4a4", kind), images(160)
    extremes = error(fastbin.calibrate(model, [x], method="minmax"))
    assert error(fastbin.calibrate(model, [x])) < 0.6 * extremes


def test_the_model_runs_a_few_times_however_deep_it_is():
    torch.manual_seed(0)
    model = fastbin.quantize(nn.Sequential(*(nn.Conv2d(3, 3, 1) for _ in range(20))), "w4a4", images(1))
    seen = []
    model[0].register_forward_hook(lambda _, inputs, output: seen.append(len(output)))
    fastbin.calibrate(model, [images()])
    assert sum(seen) < 4 * 48


def test_a_long_stream_is_not_kept(monkeypatch):
    monkeypatch.setattr("fastbin.calibration.samples.MOST_SAMPLES", 20)
    samples = fastbin.calibration.samples.Samples(net("float"))
    for index in range(50):
        samples.add(fastbin.models.examples.Arguments((torch.full((4, 3, 8, 8), float(index)),)))
    kept = torch.cat([chunk.arguments().args[0][:, 0, 0, 0] for chunk in samples.chunks()])
    assert len(kept) == 20
    assert kept.min() < 15 < 35 < kept.max()


class TwoInputs(Net):
    def forward(self, rgb, depth):
        return super().forward(rgb + depth)


@pytest.mark.parametrize("form", [tuple, list, lambda pair: {"rgb": pair[0], "depth": pair[1], "label": 1}])
def test_several_inputs(form):
    torch.manual_seed(0)
    pair = images(), images(seed=2)[:, :1]
    model = fastbin.calibrate(fastbin.quantize(TwoInputs().eval(), "w8a8", pair), [form(pair)])
    assert error(model, *pair) < 0.05


def test_an_interrupted_fit_changes_nothing():
    model = fastbin.calibrate(net("w4a4"), [images()])
    before = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        model.hidden.weight[0, 0] = before["hidden.weight"][0, 0] = torch.inf
    with pytest.raises(FastbinError, match="hidden"):
        fastbin.calibrate(model, [2 * images()])
    assert_same_state(model, before)
    assert all("convolve" not in vars(layer) and layer.quantizes_input for layer in quantized_layers(model).values())


def test_constant_inputs_and_ambient_modes():
    model = net("w4a4")
    with torch.inference_mode(), torch.autocast("cpu"):
        fastbin.calibrate(model, [torch.zeros(1, 3, 16, 16)])
    model.train()(images()).sum().backward()
    assert model.hidden.weight.grad.isfinite().all()


def test_pruned_weights_stay_zero():
    model = net("w4a4")
    prune.l1_unstructured(layer := model.body[0], "weight", 0.6)
    fastbin.calibrate(model, [images()])
    assert not layer.quantized_weight().codes[layer.weight_mask == 0].any()


@pytest.mark.parametrize(("spread", "scales"), [(0, 1), (3, 8)])
def test_eight_bits_keep_one_scale_unless_it_erases_small_channels(spread, scales):
    layer = quantize_layer(nn.Conv2d(8, 8, 3, groups=8, bias=False), 8, 8).eval()
    x = torch.rand(32, 8, 8, 8) * torch.logspace(0, -spread, 8)[:, None, None]
    output = fastbin.calibrate(layer, [x])(x)
    assert len(layer.input_quantizer.grid()) == scales
    expected = F.conv2d(x, layer.weight, groups=8)
    assert ((output - expected).std((0, 2, 3)) < 0.03 * expected.std((0, 2, 3))).all()


def test_a_filter_too_long_to_refit_is_still_rounded():
    layer, x = quantize_layer(nn.Linear(60_000, 2), 4, 8).eval(), torch.randn(16, 60_000)
    assert error(fastbin.calibrate(layer, [x]), x) < 0.15
