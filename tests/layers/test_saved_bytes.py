"""What a step of resnet18 keeps for backward, counted on tensors that have a shape and no data."""

from functools import cache

import pytest
import torch

import fastbin


def saved_bytes(model, batch, dtype):
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    images = torch.empty(batch, 3, 224, 224, dtype=dtype, device="meta", memory_format=torch.channels_last)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(images)
    for tensor in model.state_dict().values():
        storages.pop(tensor.untyped_storage()._cdata, None)
    return sum(storage.nbytes() for storage in storages.values())


def bytes_per_image(scheme, dtype):
    model = resnet18(scheme).to(dtype)
    return (saved_bytes(model, 4, dtype) - saved_bytes(model, 2, dtype)) / 2


@cache
def resnet18(scheme):
    return fastbin.create_model("resnet18", scheme).to("meta", memory_format=torch.channels_last)


@cache
def float_bytes(dtype):
    return bytes_per_image("float", dtype)


def test_the_count_of_the_float_net_is_the_known_one():
    assert float_bytes(torch.float32) / 2**20 == pytest.approx(21.2, abs=0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("scheme", "limit"), [("w8a8", 0.6), ("bnn", 0.6), ("irnet", 0.75)])
def test_a_quantized_step_keeps_less_than_a_float_one(scheme, limit, dtype, backend):
    assert bytes_per_image(scheme, dtype) <= limit * float_bytes(dtype)
