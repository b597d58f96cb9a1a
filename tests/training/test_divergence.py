import pytest
import torch
from torch import nn

from fastbin.errors import FastbinError
from tests.training.toy import ToyConfig, saved, saved_step, train_toy


class Trap(nn.Module):
    """The identity, until `armed` and then only in the pass that is named."""

    def __init__(self, where):
        super().__init__()
        self.where, self.armed = where, False

    def forward(self, x):
        if not self.armed:
            return x
        return x * torch.nan if self.where == "forward" else x + (0 * x).abs().sqrt()


def assert_good_checkpoint(folder, step):
    assert saved_step(folder) == step
    assert not any(tensor.isnan().any() for tensor in saved(folder)["objective"].values())
    assert not (folder / "result.json").exists()


@pytest.mark.parametrize(
    ("scheme", "where", "message"),
    [
        ("float", "forward", r"the output of 4\.1 \(Trap\)"),
        ("w4a4", "forward", r"the output of 4\.1 \(Trap\)"),
        ("irnet", "forward", r"the output of 4\.1 \(Trap\)"),
        ("float", "backward", r"the gradient of 4\.0\.(weight|bias)"),
    ],
)
def test_the_step_and_the_first_bad_layer_are_named(scheme, where, message, tmp_path):
    trap = Trap(where)

    def insert(objective):
        for model in (objective.model, objective.average.model):
            model[4] = nn.Sequential(model[4], trap if model is objective.model else nn.Identity())

    def arm(epoch, position, batch):
        trap.armed = (epoch, position) == (1, 1)

    # The loop only looks at the end of the epoch, three steps later.
    config = ToyConfig(output=tmp_path, scheme=scheme, log_every=50)
    with pytest.raises(FastbinError, match=f"at step 7, first in {message}. The checkpoint of step 5 is kept"):
        train_toy(config, before=arm, change=insert)
    assert_good_checkpoint(tmp_path, 5)


def test_a_bad_input_is_named_and_no_checkpoint_by_time_takes_it_in(tmp_path):
    def spoil(epoch, position, batch):
        if position == 2:
            batch["images"][3, 0, 0, 0] = torch.inf

    with pytest.raises(FastbinError, match="at step 3, first in the input batch"):
        train_toy(ToyConfig(output=tmp_path, checkpoint_minutes=0, log_every=50), before=spoil)
    assert_good_checkpoint(tmp_path, 2)


def test_weights_that_overflow_in_the_update_are_not_saved(tmp_path):
    config = ToyConfig(output=tmp_path, lr=1e38, weight_decay=1e4, checkpoint_minutes=0)
    with pytest.raises(FastbinError, match=r"at step 1, first in 0\.weight. No checkpoint was written"):
        train_toy(config)
    assert not (tmp_path / "checkpoint.pt").exists()
