import warnings
from collections import Counter
from copy import deepcopy
from itertools import product

import pytest
import torch
from timm.layers import convert_sync_batchnorm
from torch._dynamo.testing import CompileCounter

from bench.peers import ssql as peer
from fastbin import FastbinError, batched_weights, create_model, full_precision, quantize, use_backend
from fastbin.layers import quantized_layers
from fastbin.models import frozen_ranges, observe_ranges
from fastbin.objectives.self_supervised import SelfSupervised
from fastbin.objectives.ssql import SSQL, Synergy
from fastbin.objectives.ssql_methods import BYOL, MoCo, SimCLR, SimSiam
from fastbin.training import TrainConfig, TrainStep
from fastbin.training.graph import WARMUP_STEPS, GraphedStep
from tests.training.emulated_graphs import emulate

METHODS = {
    "simsiam": lambda: SimSiam(16, 16),
    "byol": lambda: BYOL(16, 16),
    "moco": lambda: MoCo(16, 16, queue_size=16, key_groups=2),
    "simclr": lambda: SimCLR(16, 16),
}
STEP_OF_PAIR = {Synergy().bits(0, step): step for step in range(400)}


def backbone(scheme="float"):
    net = create_model("resnet18_cifar", width=0.125, num_classes=0)
    for stage in (net.layer1, net.layer2, net.layer3, net.layer4):
        del stage[1]
    return quantize(net, scheme)


def one_block():
    net = backbone()
    net.layer3 = net.layer4 = net.layer2 = torch.nn.Sequential()
    net.num_features = net.head_hidden_size = 8
    return net


def views(count=8, device="cpu"):
    return {"images": torch.randn(2 * count, 3, 8, 8, device=device).to(memory_format=torch.channels_last)}


def test_bits_are_uniform_independent_and_set_by_seed_and_step_alone():
    state = torch.get_rng_state()
    draws = [Synergy().bits(3, step) for step in range(7000)]
    counts = Counter(draws)
    assert set(counts) == set(product(range(2, 9), range(4, 9)))
    assert 150 < min(counts.values()) <= max(counts.values()) < 250
    assert [Synergy().bits(3, step) for step in (6999, 5)] == [draws[6999], draws[5]]
    assert [Synergy().bits(4, step) for step in range(20)] != draws[:20]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "switches", [{"weight_bits": ()}, {"activation_bits": (4, 16)}, {"quantized_prediction": False}]
)
def test_impossible_switches_are_refused(switches):
    with pytest.raises(FastbinError):
        Synergy(**switches)


def test_the_papers_placement():
    objective = SSQL(backbone(), SimSiam(16, 16), Synergy(weight_bits=(2,), activation_bits=(5,)))
    objective.start_step(0, 1)
    bits = {
        name: tuple(q and int(q.bits) for q in (layer.weight_quantizer, layer.input_quantizer))
        for name, layer in quantized_layers(objective).items()
    }
    assert bits.pop("model.conv1") == (8, None)
    assert bits.pop("model.layer1.0.conv1") == (2, 8)
    assert [bits.pop(f"loss.projector.{index}") for index in (0, 3, 6)] == [(8, None)] * 3
    assert set(bits.values()) == {(2, 5)}
    assert not quantized_layers(objective.loss.method)


@pytest.mark.parametrize("method", ["simsiam", "byol"])
@pytest.mark.parametrize("auxiliary", [True, False])
@pytest.mark.parametrize(("prediction", "target"), [(True, False), (False, True), (True, True)])
def test_ablation_switches_choose_the_terms(method, auxiliary, prediction, target):
    switches = {"quantized_prediction": prediction, "quantized_target": target, "auxiliary_loss": auxiliary}
    ours = SSQL(backbone(), METHODS[method](), Synergy(weight_bits=(3,), **switches)).double()
    ours.start_step(0, 1)
    spelled_out = deepcopy(ours)
    images = views()["images"].double()

    def float_and_quantized(encoder):
        with observe_ranges(encoder):
            floats = [encoder(view) for view in images.chunk(2)]
        with frozen_ranges(encoder):
            return floats, [encoder(view) for view in images.chunk(2)]

    def term(embeddings, targets):
        pairs = zip(map(spelled_out.loss.method.predictor, embeddings), reversed(targets), strict=True)
        return -sum(torch.cosine_similarity(p, t.detach()).mean() for p, t in pairs) / 2

    online = float_and_quantized(torch.nn.Sequential(spelled_out.model, spelled_out.loss.projector))
    targets = online if method == "simsiam" else float_and_quantized(spelled_out.loss.averaged)
    expected = term(online[prediction], targets[target])
    if auxiliary:
        expected = (expected + term(online[0], targets[0])) / 2
    loss, _ = ours({"images": images})

    torch.testing.assert_close(loss, expected)
    loss.backward()
    expected.backward()
    torch.testing.assert_close([p.grad for p in ours.parameters()], [p.grad for p in spelled_out.parameters()])


@pytest.mark.parametrize("method", ["moco", "simclr"])
@pytest.mark.parametrize("prediction", [True, False])
def test_contrastive_methods_take_quantized_targets(method, prediction):
    losses, gradients = [], []
    for target in (True, False):
        torch.manual_seed(0)
        synergy = Synergy(weight_bits=(2,), quantized_target=target, quantized_prediction=prediction or not target)
        objective = SSQL(backbone(), METHODS[method](), synergy)
        objective.start_step(0, 1)
        loss, scalars = objective(views())
        loss.backward()
        assert all(p.grad.isfinite().all() for p in objective.parameters() if p.requires_grad)
        losses.append((scalars["float_loss"].item(), scalars["quantized_loss"].item()))
        gradients.append(next(objective.model.parameters()).grad)
    assert losses[0][0] == losses[1][0]
    assert not torch.allclose(*gradients)
    if method == "moco" or prediction:  # SimCLR's loss is the same with its two sides exchanged
        assert losses[0][1] != losses[1][1]


@pytest.mark.parametrize(("moved", "passes"), [(False, 2), (True, 4)])
def test_quantized_passes_move_running_statistics_only_on_request(moved, passes):
    objective = SSQL(backbone(), SimSiam(16, 16), Synergy(quantized_statistics=moved))
    objective(views())
    counts = {int(count) for name, count in objective.named_buffers() if name.endswith("batches_tracked")}
    assert counts == {passes}


def test_synchronised_norms_keep_their_statistics_in_hand_but_unmoved():
    ours, batch, tracked = SSQL(one_block(), SimSiam(16, 16)), views(), []
    synchronised = convert_sync_batchnorm(deepcopy(ours))
    synchronised.model.bn1.register_forward_pre_hook(lambda norm, _: tracked.append(norm.track_running_stats))
    ours(batch)
    synchronised(batch)[0].backward()
    assert tracked == [True] * 4
    assert synchronised.model.bn1.momentum == 0.1
    torch.testing.assert_close(synchronised.model.bn1.running_var, ours.model.bn1.running_var)


def test_the_scale_gradient_changes_gradients_only():
    results = []
    for through_scale in (True, False):
        torch.manual_seed(0)
        objective = SSQL(backbone(), SimSiam(16, 16), Synergy(weight_bits=(2,), scale_gradient=through_scale))
        objective.start_step(0, 1)
        loss, _ = objective(views())
        loss.backward()
        results.append((loss, objective.model.layer1[0].conv2.weight.grad.flatten(1)))
    assert results[0][0] == results[1][0]
    assert (results[0][1] != results[1][1]).sum(1).max() == 1  # each filter's largest weight


@pytest.mark.parametrize("name", ["mobilenetv3_small_050", "test_vit", "test_convnext"])
def test_other_backbones_go_through_the_general_conversion(name):
    net = create_model(name, num_classes=0, **({"img_size": 32} if "vit" in name else {}))
    objective = SSQL(net, SimSiam(16, 16), Synergy(weight_bits=(2,)))
    objective.start_step(0, 1)
    loss, scalars = objective({"images": torch.randn(8, 3, 32, 32)})
    loss.backward()
    assert scalars["quantized_loss"] != scalars["float_loss"]
    assert all(p.grad.isfinite().all() for p in objective.parameters())


@torch._dynamo.config.patch(error_on_recompile=True)
def test_all_35_bit_pairs_share_one_compiled_graph():
    objective, batch, counter = SSQL(one_block(), SimSiam(16, 16)).double(), views(), CompileCounter()
    batch["images"] = batch["images"].double()  # in float32 a last digit may tip a code
    compiled = torch.compile(objective, backend=counter, fullgraph=True)
    losses = set()
    for step in STEP_OF_PAIR.values():
        objective.start_step(step, 400)
        loss = compiled(batch)[0]
        loss.backward()
        torch.testing.assert_close(loss, objective(batch)[0])
        losses.add(loss.item())
    assert (counter.frame_count, len(losses)) == (1, 35)


def test_the_peer_compiles_once_for_all_bits():
    counter, (x1, x2) = CompileCounter(), views()["images"].chunk(2)
    compiled = torch.compile(peer.SSQL(one_block(), "simsiam", 16, 16), backend=counter, fullgraph=True)
    losses = {compiled(x1, x2, *torch.tensor(pair).unbind()).item() for pair in STEP_OF_PAIR}
    assert (counter.frame_count, len(losses)) == (1, 35)


@pytest.mark.parametrize("method", METHODS)
def test_one_captured_graph_serves_all_35_bit_pairs(method, device, monkeypatch):
    """Without a GPU the graph is emulated: it refuses a host synchronisation and freezes Python's values."""
    objective, batch, losses = SSQL(one_block(), METHODS[method]()), views(4, device), []
    if device.type == "cpu":
        emulate(monkeypatch, free_bytes=90)
    for graphed in (False, True):
        own = deepcopy(objective)
        step = TrainStep(own, lambda raw: raw, TrainConfig(lr=0.0, cuda_graph=graphed), device)
        if graphed and device.type == "cpu":
            step.graph = GraphedStep(step._run, device)
        losses.append([])
        for number in STEP_OF_PAIR.values():
            own.start_step(number, 400)
            losses[-1].append(step(batch)["loss"].item())
    assert step.graph.replays == 35 - WARMUP_STEPS
    assert len(set(losses[0])) > 30
    assert losses[1] == pytest.approx(losses[0], abs=1e-6)


def test_a_step_on_the_kernels_agrees_with_the_reference(device):
    objective, batch, results = (
        SSQL(one_block(), SimCLR(16, 16), Synergy(weight_bits=(3,))),
        views(2, device),
        [],
    )
    for backend in ("torch", "triton"):
        own = deepcopy(objective).to(device, memory_format=torch.channels_last)
        own.start_step(0, 1)
        with use_backend(backend), batched_weights(own.model):
            loss, _ = own(batch)
        loss.backward()
        results.append((loss, torch.cat([p.grad.flatten() for p in own.parameters()])))
    torch.testing.assert_close(results[1][0], results[0][0], atol=1e-4, rtol=0)
    assert torch.cosine_similarity(results[0][1], results[1][1], dim=0) > 0.999


def test_pact_pretraining_runs_quantized_and_learns_its_clipping():
    objective, batch = SelfSupervised(backbone("pact-w2a4"), SimSiam(16, 16)), views()
    step = TrainStep(objective, lambda raw: raw, TrainConfig(lr=0.1), torch.device("cpu"))
    step(batch)
    assert objective.model.layer1[0].conv2.input_quantizer.clip < 10
    with full_precision(objective):
        in_float = objective(batch)[0]
    assert objective(batch)[0] != in_float


def test_a_constant_predictor_lr_keeps_only_the_predictor_off_the_schedule():
    objective = SSQL(backbone(), SimSiam(16, 16), constant_predictor_lr=True)
    groups = TrainStep(objective, lambda raw: raw, TrainConfig(), torch.device("cpu")).optimizer.param_groups
    constant = {weight for group in groups if not group["scheduled"] for weight in group["params"]}
    assert constant == set(objective.loss.method.predictor.parameters())


@pytest.mark.parametrize("collapse", ["to a point", "to a line", None])
def test_collapsed_embeddings_raise_a_warning(collapse):
    objective, batch = SelfSupervised(backbone(), SimSiam(16, 16)), views(16)
    last = objective.loss.projector[-2].weight
    with torch.no_grad():
        if collapse:
            last.copy_(torch.randn(16, 1) * last[:1] * (collapse == "to a line"))
    objective(batch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        objective.start_epoch(1, 2)
    assert ["collapsed" in str(warning.message) for warning in caught] == [True] * bool(collapse)
