from contextlib import contextmanager
from unittest.mock import patch

import torch

import fastbin
from fastbin.deploy import freeze
from fastbin.deploy.cpu.program import Program


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run_natively(function, x, calls=1):
    """function(x), which must make this many native calls."""
    with patch.object(Program, "__call__", autospec=True, side_effect=Program.__call__) as native:
        result = function(x)
    assert native.call_count == calls
    return result


def engine_of(layer, example):
    """An engine of one layer, which has taken its ranges from the example."""
    with torch.no_grad(), fastbin.use_backend("torch"):
        layer.train()(example)
        return freeze(layer.eval())


def quantizers(scheme):
    scheme = fastbin.get_scheme(scheme)
    return {"weight": scheme.weight, "activation": scheme.activation}


def check_exact(engine, x):
    """Equal products of one factor with whole numbers below 2^24 mean equal whole numbers."""
    with fastbin.use_backend("torch"):
        expected = engine(x)
    found = run_natively(engine, x)
    assert torch.equal(found, expected)
    assert found.stride() == expected.stride() or 1 in found.shape


def assert_agrees(found, expected):
    """A last bit may move a code, and with it one image's result, so one image in four may differ."""
    for ours, theirs in zip(*([each] if torch.is_tensor(each) else each for each in (found, expected)), strict=True):
        assert ours.shape == theirs.shape
        errors = (ours - theirs).flatten(1).abs().amax(1) / theirs.abs().max()
        assert (errors < 1e-5).sum() >= len(errors) - len(errors) // 4, errors
