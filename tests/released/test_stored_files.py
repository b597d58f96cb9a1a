"""Files that 0.1.0 wrote open and resume, and training gives the numbers that it gave. See write.py."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fastbin
from tests.released.cases import OBJECTIVES, RUNS, STORED, launch, loss_curve, resumed_steps


@pytest.fixture
def _among_the_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "runs", tmp_path / "runs"))


@pytest.mark.parametrize("name", sorted(path.stem for path in (STORED / "packed").iterdir()))
def test_a_packed_file_gives_the_logits_that_it_gave(name):
    outputs = load_file(STORED / "packed_outputs.safetensors")
    engine = fastbin.load(STORED / "packed" / f"{name}.safetensors")
    with torch.no_grad():
        logits = engine(outputs[f"{name}/images"].float())
    torch.testing.assert_close(logits, outputs[f"{name}/logits"], rtol=1e-4, atol=1e-4)
    assert engine.metadata["classes"] == list("abcd")


@pytest.mark.usefixtures("_among_the_runs")
@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_resumes_with_the_steps_that_it_would_have_taken(name):
    """The second step shows that each weight got its own optimizer state back."""
    expected = json.loads((STORED / "resumed_steps.json").read_text())[name]
    assert resumed_steps(name) == pytest.approx(expected, rel=2e-5)


@pytest.mark.usefixtures("_among_the_runs")
def test_a_checkpoint_resumes_to_its_end_in_float32_and_in_two_parts():
    launch(f"{RUNS['cmim']} --output cmim --resume --max-steps 4")
    launch(f"{RUNS['cmim']} --output cmim --resume")
    assert json.loads(Path("cmim/result.json").read_text())["finished"]
    assert fastbin.load("cmim").metadata["classes"] == list("0123456789")


@pytest.mark.usefixtures("_among_the_runs")
def test_other_settings_are_still_refused():
    with pytest.raises(SystemExit, match=r"--lr was 0\.002, is now 0\.5"):
        launch(f"{RUNS['cmim']} --output cmim --resume --lr 0.5")


@pytest.mark.parametrize("name", OBJECTIVES)
def test_the_loss_curve_has_not_drifted(name):
    expected = json.loads((STORED / "loss_curves.json").read_text())[name]
    assert loss_curve(name) == pytest.approx(expected, rel=1e-5, abs=1e-6)
