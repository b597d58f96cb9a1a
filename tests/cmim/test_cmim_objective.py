import copy
import math

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeCopyMode, FakeTensorMode

import fastbin
from fastbin.data import Preprocessing
from fastbin.errors import FastbinError
from fastbin.objectives.cmim import CMIM
from fastbin.objectives.cmim_loss import CMIMLoss, log_partition
from fastbin.objectives.distillation import Teacher
from tests.cmim.nets import SIDE, make_batch, small_net
from tests.critic.formulas import anchor_loss

EXAMPLE = torch.zeros(2, 3, SIDE, SIDE)
SETTINGS = {
    "banks": {"bank_size": 12},
    "in-batch": {},
    "literal": {"form": "literal"},
    "teacher": {"form": "teacher", "taps": None, "bank_size": 12},
}
every_form = pytest.mark.parametrize("setting", SETTINGS)


def make_teacher():
    size = Preprocessing(size=SIDE)
    return Teacher(nn.Sequential(nn.Flatten(), nn.Linear(3 * SIDE**2, 10), nn.Tanh(), nn.Linear(10, 3)), size, size)


def make_objective(setting, scheme="bnn", **options):
    teacher = make_teacher() if setting == "teacher" else None
    options = {"taps": ["*"], "features": 8, "teacher": teacher, "distill_weight": 0} | SETTINGS[setting] | options
    return CMIM(small_net(scheme), EXAMPLE, **options)


def clipped_sign(x):
    return torch.where(x >= 0, 1.0, -1.0) + (x - x.detach()) * (x.abs() <= 1)


class Oracle:
    """The method sample by sample, on a copy of the objective's weights, with banks of its own."""

    def __init__(self, objective, setting, critic, leave_out):
        self.copy, self.setting, self.critic, self.leave_out = (
            copy.deepcopy(objective),
            setting,
            critic,
            leave_out,
        )
        self.stored = {}  # image -> (label, {(tap, side): row})

    def views(self, images):
        layers, x, pairs = self.copy.model, images, []
        for index, layer in enumerate(layers):
            if getattr(layer, "input_quantizer", None) is not None:
                pairs.append((clipped_sign(x), x))
            if index == len(layers) - 1 and self.setting == "teacher":
                pairs = [(x, self.copy.teacher.model[:-1](images))]
            x = layer(x)
        return x, pairs

    def __call__(self, batch):
        logits, pairs = self.views(batch["images"])
        samples = list(zip(batch["indices"].tolist(), batch["labels"].tolist(), strict=True))
        if self.setting == "literal":
            flat = [(binary.flatten(1) / binary[0].numel(), real.flatten(1)) for binary, real in pairs]
            losses = [self.direction(*pair, samples, None, 1.0) for pair in flat]
        else:
            heads, partition = self.copy.loss.heads, math.exp(log_partition(8, 0.1))
            embedded = {
                (tap, side): F.normalize(heads[side * len(pairs) + tap](x.mean((2, 3)) if x.ndim == 4 else x))
                for tap, pair in enumerate(pairs)
                for side, x in enumerate(pair)
            }
            losses = [
                sum(
                    self.direction(embedded[tap, 1 - side], embedded[tap, side], samples, (tap, side), partition)
                    for side in (0, 1)
                )
                for tap in range(len(pairs))
            ]
            self.remember(samples, embedded)
        weights = [1 / 2.0 ** (len(losses) - 1 - k) for k in range(1, len(losses) + 1)]
        weighted = sum(weight * loss for weight, loss in zip(weights, losses, strict=True)) / sum(weights)
        return F.cross_entropy(logits.float(), batch["labels"]) + 0.5 * weighted

    def direction(self, anchors, keys, samples, view, partition):
        pool = [(image, label, key) for (image, label), key in zip(samples, keys, strict=True)]
        positives = {image: key for image, _, key in pool}
        if self.copy.loss.bank is not None:
            first = self.copy.loss.bank.embeddings.unflatten(0, (2, -1))[1 - view[1], view[0]]
            held = {image: (label, rows[view]) for image, (label, rows) in self.stored.items()}
            pool = [(image, *held.get(image, (None, row))) for image, row in enumerate(first)]
            positives = {image: held.get(image, (None, key.detach()))[1] for image, key in positives.items()}
            pool = [(image if label is not None else None, label, key) for image, label, key in pool]
        total = 0
        for anchor, (image, label) in zip(anchors, samples, strict=True):
            by_class = self.leave_out == "class"
            negatives = torch.stack([key for i, c, key in pool if (c != label if by_class else i != image)])
            terms = (anchor @ positives[image] / 0.1).exp(), (negatives @ anchor / 0.1).exp()
            total = total + anchor_loss(*terms, self.critic, partition)
        return total / len(anchors)

    def remember(self, samples, embedded):
        for position, (image, label) in enumerate(samples):
            fresh = {view: rows[position].detach() for view, rows in embedded.items()}
            old = self.stored.get(image, (label, fresh))[1]
            self.stored[image] = label, {view: F.normalize(old[view] + fresh[view], dim=0) for view in fresh}


def gradients(loss, module):
    return torch.autograd.grad(loss, [weight for weight in module.parameters() if weight.requires_grad])


@every_form
@pytest.mark.parametrize(("critic", "leave_out"), [("nce", "class"), ("nce", "image"), ("softmax", "class")])
def test_loss_and_gradients_follow_the_formulas(setting, critic, leave_out):
    objective = make_objective(setting, weight=0.5, critic=critic, leave_out=leave_out).double()
    oracle = Oracle(objective, setting, critic, leave_out)
    for indices in ([0, 1, 2, 3, 4, 5], [4, 5, 6, 7, 8, 9], [9, 0, 4, 11, 7, 2]):
        batch = make_batch(indices, torch.float64)
        actual, expected = objective(batch)[0], oracle(batch)
        torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)
        torch.testing.assert_close(gradients(actual, objective), gradients(expected, oracle.copy), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("setting", ["banks", "in-batch"])
def test_backends_agree(device, setting):
    first = make_objective(setting, negatives=7).to(device)
    results = []
    for backend in ("torch", "triton"):
        objective = copy.deepcopy(first)
        torch.manual_seed(1)
        with fastbin.use_backend(backend):
            loss = sum(objective(make_batch(range(6), device=device))[0] for _ in range(2))
        results.append((loss, gradients(loss, objective), objective.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("features", "tau"), [(128, 0.1), (8, 0.5), (3, 0.01)])
def test_partition_is_the_mean_over_random_directions(features, tau):
    angles = torch.linspace(0, math.pi, 200_001, dtype=torch.float64)
    density = angles.sin() ** (features - 2)
    expected = ((angles.cos() / tau).exp() * density).sum() / density.sum()
    assert log_partition(features, tau) == pytest.approx(expected.log().item(), abs=1e-6)


def test_fresh_banks_cost_what_the_released_code_reports():
    objective = make_objective("teacher", features=128, bank_size=8192, negatives=4096)
    objective.loss.bank.owners.copy_(torch.arange(8192))  # positives are random rows too, as they are there
    assert objective(make_batch(range(256)))[1]["cmim"].item() == pytest.approx(2 * 9.7, abs=0.3)


@pytest.mark.parametrize(
    "scheme", ["xnor", "xnorpp", "dorefa", "bireal", "irnet", "rbnn", "reactnet", "bbg", "w1a1", "adabin", "recu"]
)
def test_stacks_on_every_binary_scheme(scheme):
    model = fastbin.create_model("resnet20_cifar", scheme=scheme, num_classes=3)
    for form in ("pooled", "literal"):
        objective = CMIM(model, EXAMPLE, form=form, bank_size=12)
        assert [tap.name for tap in objective.loss.taps] == [f"layer{stage}.2.conv2" for stage in (1, 2, 3)]
        with torch.autocast("cpu", torch.bfloat16):
            contrastive = objective(make_batch(range(6)))[1]["cmim"]
        (gradient,) = torch.autograd.grad(contrastive, model.conv1.weight)
        assert 0 < gradient.norm() < math.inf


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("seresnet18", {}, [f"layer{stage}.1.conv2" for stage in (1, 2, 3)]),
        ("vgg_small", {}, 3),
        ("test_vit", {"img_size": 64}, ["blocks.5.mlp.fc2"]),
    ],
)
def test_taps_end_each_stage_of_any_model(name, options, expected):
    model = fastbin.create_model(name, scheme="bnn", num_classes=3, **options)
    side = 32 if name == "vgg_small" else 64
    objective = CMIM(model, torch.zeros(2, 3, side, side))
    names = [tap.name for tap in objective.loss.taps]
    assert (len(names) if isinstance(expected, int) else names[:3]) == expected
    assert objective(make_batch(range(3), side=side))[0].isfinite()


def test_finding_taps_changes_nothing():
    model = small_net("w1a1")
    model[1].eval()
    before = copy.deepcopy(model.state_dict())
    CMIMLoss(model, torch.randn_like(EXAMPLE))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (model.training, model[1].training, model[3].training) == (True, False, True)


def test_the_weight_rises_over_the_warm_up():
    objective, batch = make_objective("in-batch", weight=0.8, warmup=0.5), make_batch(range(6))
    for step, weight in ((0, 0), (25, 0.4), (50, 0.8), (99, 0.8)):
        objective.start_step(step, 100)
        loss, scalars = objective(batch)
        torch.testing.assert_close(loss, scalars["cross_entropy"] + weight * scalars["cmim"])


@every_form
def test_distillation_adds_to_any_form_with_one_pass_of_the_teacher(setting):
    objective = make_objective(setting, teacher=make_teacher(), distill_weight=2.0, weight=0.5)
    passes = []
    objective.teacher.model.register_forward_hook(lambda *_: passes.append(1))
    loss, scalars = objective(make_batch(range(6)))
    torch.testing.assert_close(loss, scalars["cross_entropy"] + 2 * scalars["distillation"] + scalars["cmim"] / 2)
    assert len(passes) == 1


def test_a_timm_teacher_of_another_size_and_other_classes():
    teacher = Teacher(timm.create_model("test_convnext"), Preprocessing(size=32), Preprocessing(size=SIDE))
    objective = make_objective("teacher", teacher=teacher, train_heads=False)
    assert [head.in_features for head in objective.loss.heads] == [16, teacher.model.num_features]
    objective(make_batch(range(6)))[0].backward()
    trained = {name.split(".")[0] for name, weight in objective.named_parameters() if weight.grad is not None}
    assert trained == {"model"}


@every_form
def test_a_step_never_reads_the_device(setting):
    """Fake tensors have no values, so reading one on the host fails, as does a shape that depends on one."""
    objective, mode = make_objective(setting, negatives=7, warmup=0.5), FakeTensorMode()
    with FakeCopyMode(mode):
        objective, batch = copy.deepcopy((objective, make_batch(range(6))))
    with mode, fastbin.use_backend("triton"):
        objective.start_step(1, 10)
        objective(batch)[0].backward()
    assert all(weight.grad is not None for weight in objective.parameters() if weight.requires_grad)


@pytest.mark.parametrize("setting", ["banks", "literal"])
def test_compiles_as_one_graph(setting):
    objective, batch = make_objective(setting), make_batch(range(6))
    twin = copy.deepcopy(objective)
    losses = objective(batch)[0], torch.compile(twin, fullgraph=True, backend="aot_eager")(batch)[0]
    torch.testing.assert_close(gradients(losses[0], objective), gradients(losses[1], twin), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(objective.state_dict(), twin.state_dict())


def test_evaluation_leaves_the_banks_alone():
    objective = make_objective("banks").eval()
    before = copy.deepcopy(objective.loss.bank.state_dict())
    objective(make_batch(range(6)))
    torch.testing.assert_close(objective.loss.bank.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "w4a4"}, "needs binary activations"),
        ({"taps": ["44"]}, "Unknown binary layer '44'. Nearest: 4"),
        ({"form": "pool"}, "Nearest: pooled"),
        ({"form": "teacher", "taps": None}, "needs a --teacher"),
        ({"form": "teacher"}, "--cmim-taps needs"),
        ({"mixup": 0.2}, "--cmim-bank-size 0"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(FastbinError, match=message):
        make_objective("banks", **options)
