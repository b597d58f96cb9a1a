from unittest.mock import Mock

import pytest
import torch

import fastbin
from fastbin.ops import backend
from fastbin.training import host


@pytest.mark.parametrize(
    ("launched", "told", "flags", "processes", "expected"),
    [
        (True, {}, [], "1", 8),
        (True, {}, [], "3", 2),
        (True, {}, [], "16", 1),
        (True, {"OMP_NUM_THREADS": "1"}, [], "1", None),
        (True, {}, ["--num-cpu-threads-per-process=1"], "1", None),
        (False, {}, [], "1", None),
    ],
)
def test_processes_share_the_cores_unless_the_user_chose(launched, told, flags, processes, expected, monkeypatch):
    environment = {"OMP_NUM_THREADS": "1", "LOCAL_WORLD_SIZE": processes}
    monkeypatch.setattr(host.os, "environ", environment | ({"ACCELERATE_MIXED_PRECISION": "no"} if launched else {}))
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(host.psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(host.psutil, "Process", lambda _: Mock(environ=lambda: told, cmdline=lambda: flags))
    monkeypatch.setattr(torch, "set_num_threads", threads := Mock())
    host.share_cores()
    assert [call.args[0] for call in threads.call_args_list] == ([expected] if expected else [])


def test_without_a_c_compiler_a_gpu_runs_the_references(monkeypatch):
    triton = Mock()
    triton.runtime.driver.active.get_current_target.side_effect = RuntimeError("Failed to find C compiler")
    monkeypatch.setattr(backend, "import_module", lambda _: triton)
    monkeypatch.setattr(backend, "_obstacles", {})
    monkeypatch.setattr(backend, "_HAS_TRITON", True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 9))
    on_gpu = Mock(is_cpu=False, is_cuda=True, dtype=torch.float32, device=torch.device("cuda", 0))
    with pytest.warns(UserWarning, match="C compiler and Python's headers"):
        assert not backend.uses_kernels(on_gpu)
    with fastbin.use_backend("triton"), pytest.raises(fastbin.FastbinError, match="C compiler"):
        backend.uses_kernels(on_gpu)


@pytest.mark.parametrize("bits", [{}, {"weight": 4, "activation": None}, {"weight": 4, "activation": 4}])
@pytest.mark.parametrize("window", [3, 5])
def test_taps_that_see_only_padding_get_no_gradient_in_bfloat16(window, bits):
    conv = (fastbin.QuantConv2d if bits else torch.nn.Conv2d)(32, 32, window, 2, window // 2, **bits)
    conv.to(memory_format=torch.channels_last)
    if bits:
        conv.weight_quantizer.how = conv.weight_quantizer.how._replace(scale_gradient=False)
    x = torch.randn(8, 32, 4, 1)
    with torch.autocast("cpu", torch.bfloat16), host.sound_bfloat16(host.strided_float_convolutions(conv)):
        output = conv(x)
    for size in (500, 5_000, 50_000, 200_000):  # for uninitialised memory to hold
        torch.full((size,), torch.nan)
    output.sum().backward()
    assert output.shape == (8, 32, 2, 1)
    assert conv.weight.grad.abs().sum((0, 1, 2)).nonzero().tolist() == [[window // 2]]
