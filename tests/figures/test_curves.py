import json

import pytest
from matplotlib.figure import Figure

from fastbin.figures.runs import training_curves
from fastbin.training.curves import curve, draw_curves


def log(epoch_steps, epochs=4):
    """Rows every 50 steps and at each epoch's end. The loss is 1, but 9 in a row of one step."""
    steps = sorted({*range(50, epoch_steps * epochs, 50), *range(epoch_steps, epoch_steps * epochs + 1, epoch_steps)})
    return [
        {"split": "train", "step": step, "epoch": step / epoch_steps, "loss": 9 if step - last == 1 else 1, "lr": step}
        for last, step in zip([0, *steps], steps, strict=False)
    ]


@pytest.mark.parametrize("epoch_steps", [51, 49, 101])
def test_a_row_of_one_step_weighs_as_one_step(epoch_steps):
    rows = log(epoch_steps)
    assert max(row["loss"] for row in rows) == 9
    (line,) = training_curves({"run": rows}).axes[0].lines
    assert 1 < max(line.get_ydata()) < 1.2
    assert line.get_xdata()[-1] == 4
    assert list(curve(rows, "train", "lr").values()) == [row["step"] for row in rows]


def test_a_log_of_every_step_is_drawn_whole():
    rows = [{"split": "train", "step": step, "epoch": step, "loss": step % 3} for step in range(1, 9)]
    assert curve(rows, "train", "loss") == {step: step % 3 for step in range(1, 9)}


@pytest.mark.parametrize("top5", [100.0, 80.0])
def test_a_top_5_that_cannot_miss_has_no_panel(tmp_path, monkeypatch, top5):
    rows = [*log(51), {"split": "val", "step": 204, "epoch": 4, "top1": 50.0, "top5": top5}]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    panels = {}
    monkeypatch.setattr(Figure, "savefig", lambda self, *_, **__: panels.update({a.get_title(): a for a in self.axes}))
    draw_curves(tmp_path)
    assert ("top5" in panels) == (top5 < 100)
    assert max(panels["loss"].lines[0].get_ydata()) < 1.2
