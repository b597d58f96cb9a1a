import pytest
import torch

from fastbin.cli import check
from fastbin.cli.__main__ import main
from fastbin.cli.kernel_cases import CASES, relative_error
from fastbin.kernels.cpu.training import norm


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_every_triton_kernel_is_right_in_bfloat16(name, device):
    assert relative_error(CASES[name], (8, 16), device, torch.bfloat16, "triton") <= 1


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr(check, "_speed", lambda device: "not timed")


def test_this_machine_passes(untimed, capsys):
    main(["check"])
    report = capsys.readouterr().out
    assert report.count(" ok\n") >= len(CASES)
    assert "warning" not in report
    assert "convolve_codes by" in report


@pytest.mark.skipif(torch.cuda.is_available(), reason="breaks a CPU kernel")
def test_a_wrong_kernel_is_named_and_the_rest_still_run(untimed, monkeypatch, capsys):
    monkeypatch.setattr(check, "CASES", {name: CASES[name] for name in ("IR-Net unit", "round-clip")})
    monkeypatch.setattr(norm, "_parameter_sums", lambda *arguments, curve: arguments[-1].zero_())
    with pytest.raises(SystemExit, match="checks failed"):
        main(["check"])
    lines = capsys.readouterr().out.splitlines()
    assert {line.split(",")[0] for line in lines if "FAILED" in line} == {"IR-Net unit"}
    assert any(line.startswith("round-clip") and line.endswith("ok") for line in lines)
