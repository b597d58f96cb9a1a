import pytest
import torch

import fastbin
from fastbin.deploy import freeze


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("part", ["running_mean", "running_var", "bias"])
def test_an_engine_follows_edits_of_its_batchnorm(part, backend):
    model = fastbin.create_model("resnet20_cifar", "reactnet", width=0.5).eval()
    engine, x = freeze(model), torch.randn(2, 3, 8, 8)
    with torch.no_grad(), fastbin.use_backend(backend):
        before = engine(x)
        for each in (model, engine):
            getattr(each.layer3[-1].bn2, part).add_(3)
        torch.testing.assert_close(engine(x), model(x), rtol=1e-4, atol=1e-4)
        assert not torch.allclose(engine(x), before, atol=1e-3)
