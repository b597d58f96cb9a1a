"""Every kind of measurement at toy size. Without a GPU its CUDA lines run on an emulation of graphs and events."""

import math
from dataclasses import replace
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from bench import steps, timing
from bench.ceilings import measure_ceilings
from bench.compiled_counts import count_compiled
from bench.counts import Tally, count_step
from bench.micro import case
from bench.micro.case import Case, measure_case
from bench.plan import plan
from bench.tasks import Settings
from bench.workloads import Workload
from fastbin.ops import host
from tests.training import emulated_graphs

TOY = Settings(size="toy", precision="fp32")


class OnAGpu(Settings):
    on_gpu = True


class TickingEvent:
    clock = count()

    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self.moment = next(self.clock)

    def elapsed_time(self, later):
        return 3.0 * (later.moment - self.moment)


@pytest.fixture
def gpu_settings(monkeypatch):
    """The emulated graph refuses what a real one would: reading a tensor, or copying one from the host."""
    if torch.cuda.is_available():
        return Settings(size="toy")
    emulated_graphs.emulate(monkeypatch, free_bytes=90)
    for name, stand_in in {
        "graph": partial(torch.cuda.graph, capture_error_mode="global"),
        "Event": TickingEvent,
        "synchronize": lambda device: None,
        "reset_peak_memory_stats": lambda device: None,
        "memory_allocated": lambda device: 2**20,
        "max_memory_allocated": lambda device: 5 * 2**20,
        "get_device_properties": lambda device: SimpleNamespace(L2_cache_size=2**20),
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(host, "is_readable", lambda tensor: False)  # as on a GPU
    card = torch.device("cuda")
    for module in (steps, case):
        monkeypatch.setattr(module, "captured", lambda call, _: timing.captured(call, card))
        monkeypatch.setattr(module, "time_call", lambda call, _, seconds: timing.time_call(call, card, seconds))
        monkeypatch.setattr(module, "compiled", lambda function, autotune=False: function)
    return OnAGpu(size="toy", precision="bf16")


def test_every_kernel_and_call_agrees_with_its_peers_and_can_be_captured(gpu_settings):
    tasks = [task for job in plan(gpu_settings) for task in job if task.section == "kernels" or "Ops and" in task.case]
    # Compiling each would take minutes.
    rows = [task.measure() for task in tasks if task.contender != "compiled"]
    assert len(rows) > 50
    assert all(0 < row["low_ms"] <= row["median_ms"] <= row["high_ms"] for row in rows)


def test_a_contender_that_computes_something_else_is_not_timed():
    contenders = {"fastbin": lambda: torch.relu, "eager": lambda: torch.abs}
    wrong = Case("table", "label", lambda: (torch.randn(64, device=TOY.device),), contenders, None)
    with pytest.raises(ArithmeticError, match="away from the peer"):
        measure_case(wrong, "fastbin", TOY)
    contenders["fastbin"] = lambda: lambda x: x * torch.nan
    with pytest.raises(ArithmeticError, match="nan"):
        measure_case(wrong, "fastbin", TOY)


@pytest.mark.parametrize(
    ("method", "model", "peers"),
    [
        ("CMIM", "resnet20_cifar", ["eager", "compiled", steps.OWN_LOOP]),
        ("W8A8", "test_resnet", ["compiled", "fused fake-quantize, compiled"]),
    ],
)
def test_steps_start_from_the_same_loss(gpu_settings, method, model, peers):
    workload = Workload(method, model).at("toy")
    ours = steps.measure_step(workload, "fastbin", gpu_settings)
    assert ours["peak_mib"] > 0
    for peer in peers:
        assert steps.measure_step(workload, peer, gpu_settings)["first_loss"] == pytest.approx(
            ours["first_loss"], rel=0.05
        )


def test_the_cpu_path_gives_times_and_ceilings_but_no_peak():
    row = steps.measure_step(Workload("CMIM", "resnet20_cifar").at("toy"), "float", TOY)
    assert row["median_ms"] > 0
    assert (row["peak_mib"] is None) != TOY.on_gpu
    assert all(0 < rate < math.inf for rate in measure_ceilings(TOY).values())


def test_the_tally_counts_what_is_read_and_written():
    a, b, rows = torch.ones(10, 20), torch.ones(20, 30), torch.arange(2)
    with Tally() as tally:
        product = a.t().t() @ b
        product.add_(b[0].expand(10, 30))
        product.index_select(0, rows)
        del product
        torch.zeros_like(a)
    assert tally.bytes_moved == {
        "mm": 4 * (200 + 600 + 300),
        "add_": 4 * (300 + 30 + 300),
        "index_select": 2 * 4 * 60 + 16,
        "zeros_like": 4 * 200,
    }
    assert (tally.launches.total(), tally.operations) == (4, 2 * 10 * 20 * 30)
    assert tally.peak_bytes == 4 * (300 + 60)


def test_a_counted_step_is_on_the_kernels_and_in_the_steady_state():
    workload = replace(Workload("W4A4", "test_resnet"), side=64)
    tallies = {name: Tally() for name in ("fastbin", "eager")}
    ours, eager = (count_step(workload, name, tally) for name, tally in tallies.items())
    assert ours["triton_launches"] > 0 == eager["triton_launches"]
    assert tallies["fastbin"].launches["convolution"] == 1  # the first layer's
    assert not tallies["fastbin"].launches["aminmax"]
    assert tallies["fastbin"].launches["_foreach_norm"] == 1
    for key in ("launches", "bytes_moved", "bytes_saved", "peak_bytes"):
        assert 0 < ours[key] < eager[key]
    assert 1.5 < eager["backward_operations"] / eager["forward_operations"] <= 2


def test_the_compiled_count_sees_that_passes_are_fused():
    class Chain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(4096))

        def forward(self, x):
            return (self.weight * x).sin().cos().exp().sum()

    launches, moved = count_compiled(Chain(), (torch.ones(4096),))
    assert launches == 2
    assert 5 * 4 * 4096 <= moved < 6 * 4 * 4096  # each pass reads both vectors, and backward writes one
