"""What a user's quantizer computes with is in its file, or the quantizer is refused."""

from dataclasses import replace

import pytest
import torch

import fastbin
from fastbin import FastbinError
from fastbin.quantizers import CodedInput, CodedWeight, Codes, QuantizerSpec, with_gradient_of
from fastbin.quantizers.registry import INPUT_QUANTIZERS, WEIGHT_QUANTIZERS


class Annealed(CodedInput):
    """Its schedule changes only the gradient."""

    sharpness, threshold = 1.0, 0.0

    def start_epoch(self, epoch, epochs):
        self.sharpness = 1.0 + epoch

    def codes(self, x):
        return with_gradient_of(torch.where(x >= self.threshold, 1.0, -1.0), (self.sharpness * x).tanh())


class Drifting(Annealed):
    def start_epoch(self, epoch, epochs):
        self.threshold = epoch / epochs


class FirstMagnitude(CodedWeight):
    def __init__(self, spec, weight):
        super().__init__(spec, weight)
        self.alpha = weight.abs().mean()

    def codes(self, weight):
        return Codes(with_gradient_of(torch.where(weight >= 0, 1.0, -1.0), weight), self.alpha)


@pytest.fixture
def model_with(monkeypatch):
    def build(kind):
        is_input = issubclass(kind, CodedInput)
        monkeypatch.setitem(INPUT_QUANTIZERS if is_input else WEIGHT_QUANTIZERS, "own", kind)
        role = {"activation" if is_input else "weight": QuantizerSpec("own")}
        return fastbin.create_model("test_resnet", replace(fastbin.get_scheme("bnn"), **role))

    return build


@pytest.mark.parametrize(("kind", "name"), [(Drifting, "threshold"), (FirstMagnitude, "alpha")])
def test_a_plain_attribute_that_changes_the_result_is_refused_before_training(model_with, kind, name):
    with pytest.raises(FastbinError, match=f"computes with {name}, which no file would hold"):
        model_with(kind)


@pytest.mark.parametrize("write", [fastbin.save, fastbin.export])
def test_one_that_was_set_later_is_refused_only_if_it_changes_the_result(model_with, write, tmp_path):
    model, x, path = model_with(Annealed).eval(), torch.randn(2, 3, 32, 32), tmp_path / "m.safetensors"
    fastbin.start_epoch(model, 1, 2)
    write(model, path)
    torch.testing.assert_close(fastbin.load(path)(x), model(x))
    model.layer1[0].conv2.input_quantizer.threshold = 0.5
    with pytest.raises(FastbinError, match=r"computes with .*threshold"):
        write(model, path)
