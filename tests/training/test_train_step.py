from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastbin.errors import FastbinError
from fastbin.objectives.supervised import Supervised
from fastbin.training import TrainConfig, TrainStep
from fastbin.training.step import autocast_dtype
from tests.training.toy import ToyBatches, toy_model

CPU = torch.device("cpu")


def step_for(model, **settings):
    return TrainStep(Supervised(model), lambda batch: batch, TrainConfig(**{"precision": "fp32"} | settings), CPU)


def one_batch(size=16):
    return next(ToyBatches(batch_size=size).epoch(0))


def weights_of(model):
    return nn.utils.parameters_to_vector(weight.detach().contiguous() for weight in model.parameters())


def test_steps_equal_a_plain_loop():
    model = toy_model()
    twin = deepcopy(model)
    step = step_for(model, clip_grad=0.2)
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)
    for batch in ToyBatches().epoch(0):
        scalars = step(batch)
        optimizer.zero_grad()
        loss = F.cross_entropy(twin(batch["images"]), batch["labels"])
        loss.backward()
        norm = nn.utils.clip_grad_norm_(twin.parameters(), 0.2)
        optimizer.step()
        assert norm > 0.2
        torch.testing.assert_close([scalars["loss"], scalars["grad_norm"]], [loss, norm])
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(("size", "parts", "sizes"), [(16, 4, [4] * 4), (11, 3, [3, 4, 4]), (5, 8, [2, 3])])
def test_accumulation_equals_the_whole_batch(size, parts, sizes):
    model = toy_model(norm=nn.Identity)
    twin, seen = deepcopy(model), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    torch.testing.assert_close(step_for(model, accumulate=parts)(one_batch(size)), step_for(twin)(one_batch(size)))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert seen == sizes


def test_accumulation_slices_lists_and_repeats_what_has_no_rows():
    parts = step_for(toy_model(), accumulate=2).parts({"side": 7, "targets": list("abcd")})
    assert parts == [({"side": 7, "targets": ["a", "b"]}, 0.5), ({"side": 7, "targets": ["c", "d"]}, 0.5)]


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "lars"])
def test_no_weight_moves_from_the_first_bad_loss_on(optimizer):
    model = toy_model()
    step = step_for(model, optimizer=optimizer)
    assert not step(one_batch())["halted"]
    before = weights_of(model)
    assert step(one_batch() | {"images": torch.full((16, 3, 6, 6), torch.nan)})["halted"]
    assert step(one_batch())["halted"]
    assert torch.equal(weights_of(model), before)


def test_fp16_skips_an_overflow_and_goes_on():
    model = toy_model()
    step = step_for(model, precision="fp16")
    step.scaler = torch.GradScaler("cpu", init_scale=2.0**30, backoff_factor=2.0**-20)
    before = weights_of(model)
    assert not step(one_batch())["grad_norm"].isfinite()
    assert torch.equal(weights_of(model), before)
    scalars = step(one_batch())
    assert not scalars["halted"]
    moved = (weights_of(model) - before).norm().item()
    assert 0 < moved == pytest.approx(0.1 * scalars["grad_norm"].item(), rel=0.01)


def test_bf16_multiplies_in_bf16_and_keeps_fp32_weights():
    model, dtypes = toy_model(), []
    model[0].register_forward_hook(lambda _, inputs, output: dtypes.append(output.dtype))
    step_for(model, precision="bf16")(one_batch())
    assert dtypes == [torch.bfloat16]
    assert weights_of(model).dtype == torch.float32


def test_auto_precision_follows_the_launcher_then_the_device(monkeypatch):
    gpu = torch.device("cuda")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation)
    assert autocast_dtype("auto", gpu) == torch.float32
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    assert autocast_dtype("auto", gpu) == torch.bfloat16
    assert autocast_dtype("fp32", gpu) == torch.float32
    for has_it, expected in ((False, torch.float32), (True, torch.bfloat16)):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda has_it=has_it: {"avx512_bf16": has_it})
        assert autocast_dtype("auto", CPU) == expected
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    assert autocast_dtype("auto", gpu) == torch.float16
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp8")
    with pytest.raises(FastbinError, match="fp8 is not supported"):
        autocast_dtype("auto", gpu)
