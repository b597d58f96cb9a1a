"""`auto` gives the reference's result by the fastest route that is right, and keeps to it."""

import pytest
import torch

from fastbin.ops import choices, routes, rules, tuning
from fastbin.ops.backend import AUTO, use_backend
from fastbin.ops.conv import convolve_codes
from fastbin.ops.geometry import Geometry
from fastbin.ops.quantize import encode
from tests.ops.helpers import grid_for

CPU = torch.device("cpu")
X = torch.arange(4.0)


@pytest.fixture(autouse=True)
def _nothing_chosen(monkeypatch, tmp_path):
    monkeypatch.setenv("FASTBIN_CACHE", str(tmp_path))
    monkeypatch.setattr(choices, "_chosen", {})


class Race:
    """Routes that double a tensor, on a clock that says what they cost."""

    def __init__(self, monkeypatch, **costs):
        self.costs, self.calls, self.timed = costs, [], 0
        self.routes = tuning.Routes(lambda x: 2 * x, {name: self._route(name) for name in costs}, torch.equal)
        monkeypatch.setattr(tuning, "seconds_of", self._clock)

    def _route(self, name):
        def run(x):
            self.calls.append(name)
            if name == "unbuildable":
                raise RuntimeError("out of shared memory\nand much more")
            return (
                None if name == "unsuited" or (name == "picky" and len(x) > 4) else 3 * x if name == "wrong" else 2 * x
            )

        return run

    def _clock(self, call, device):
        call()
        self.timed += 1
        return self.costs[self.calls[-1]]

    def winner(self, x=X):
        assert torch.equal(tuning.run_fastest(self.routes, "doubling", CPU, (x,)), 2 * x)
        return self.calls[-1]


def test_the_fastest_right_route_wins_and_the_faulty_are_named_once(monkeypatch):
    race = Race(monkeypatch, wrong=1, unbuildable=1, unsuited=1, slow=9, fast=5, slower=50)
    with pytest.warns(UserWarning, match="dropped") as caught:
        assert race.winner() == "fast"
    wrong, unbuildable = (str(warning.message) for warning in caught)
    assert "wrong for doubling (it disagrees" in wrong
    assert "unbuildable for doubling (RuntimeError: out of shared memory)" in unbuildable
    race.calls.clear()
    assert [race.winner()] == race.calls == ["fast"]


def test_the_reference_runs_if_no_route_is_right(monkeypatch):
    race = Race(monkeypatch, wrong=1, unbuildable=1)
    with pytest.warns(UserWarning, match="dropped"):
        race.winner()
    race.calls.clear()
    assert torch.equal(tuning.run_fastest(race.routes, "doubling", CPU, (X,)), 2 * X)
    assert race.calls == []


def test_a_winner_that_declines_never_hands_on_to_a_wrong_route(monkeypatch):
    race = Race(monkeypatch, wrong=1, picky=2, slow=9)
    for x, expected in ((X, "picky"), (torch.arange(5.0), "slow")):
        with pytest.warns(UserWarning, match="wrong"):
            assert race.winner(x) == expected
    assert race.winner() == "picky"


def test_zeros_decide_nothing(monkeypatch):
    race = Race(monkeypatch, wrong=1, right=2)
    assert not tuning.run_fastest(race.routes, "doubling", CPU, (0 * X,)).any()
    with pytest.warns(UserWarning, match="wrong"):
        assert race.winner() == "right"


def test_a_later_process_repeats_the_choice_and_a_run_overrides_the_cache(monkeypatch):
    assert Race(monkeypatch, first=2, second=1).winner() == "second"
    of_a_run = choices.snapshot()
    monkeypatch.setattr(choices, "_chosen", {})
    later = Race(monkeypatch, first=1, second=2)
    assert (later.winner(), later.timed) == ("second", 0)
    choices.adopt({machine: {"doubling": "first"} for machine in of_a_run} | {"another card": {"doubling": "second"}})
    assert later.winner() == "first"


@pytest.mark.parametrize("fault", ["damaged", "unwritable"])
def test_a_faulty_cache_costs_only_time(fault, monkeypatch, tmp_path):
    Race(monkeypatch, first=2, second=1).winner()
    (file,) = tmp_path.rglob("*.json")
    file.write_text("[1")
    if fault == "unwritable":
        monkeypatch.setenv("FASTBIN_CACHE", str(file))
    monkeypatch.setattr(choices, "_chosen", {})
    assert Race(monkeypatch, first=1, second=2).winner() == "first"


def test_nothing_is_timed_under_deterministic_algorithms(monkeypatch):
    assert Race(monkeypatch, slow=9, fast=1).winner() == "fast"
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    race = Race(monkeypatch, wrong=1, slow=9, fast=1)
    with pytest.warns(UserWarning, match="wrong"):
        assert (race.winner(), race.timed) == ("slow", 0)


def products(rule, window, dtype, device, groups=1):
    """The arguments of each of the three products, for binary weights."""
    x = torch.randn(2, 64, 6, 6).to(device, dtype, memory_format=torch.channels_last)
    grid, geometry = grid_for(rule).to(device), list(Geometry(1, 1, *[window // 2] * 4, groups=groups))
    codes, passes, scale, _ = encode(False, x, grid, rule, True, False, False)
    signs = (
        torch.randn(64, 64 // groups, window, window).sign().to(device, torch.int8, memory_format=torch.channels_last)
    )
    scales, upstream = torch.rand(64, device=device), torch.randn(2, 64, 6, 6).to(x, memory_format=torch.channels_last)
    source, kept = (x, x) if rule in rules.KEEPS_INPUT else (codes, passes)
    weight, zero = (signs * scales.view(-1, 1, 1, 1)).to(dtype), grid if rules.has_zero_point(rule) else None
    return {
        "convolve_codes": routes._Forward(
            codes, scale, zero, signs, scales, None, scales, geometry, [6, 6], dtype, True, True
        ),
        "input_gradient": routes._InputGradient(
            upstream, weight, kept, grid, rule, x, geometry, list(x.shape), dtype, True, rule in rules.LEARNED_COLUMN
        ),
        "weight_gradient": routes._WeightGradient(upstream, source, grid, rule, geometry, list(signs.shape)),
    }


def covering_routes(rule, window, dtype, device, on_cpu, groups=1):
    covering = set()
    for name, given in products(rule, window, dtype, device, groups).items():
        choice = routes.routes_of(name, on_cpu, dtype != torch.float32)
        for label, route in choice.candidates.items():
            if (result := route(given)) is not None:
                assert choice.agrees(result, choice.reference(given)), f"{name} by {label}"
                covering.add(label)
    return covering


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rule", ["sign_clip", "sign_shifted", "round_open", "round", "round_lsq"])
def test_every_route_of_a_cpu_is_right(rule, dtype):
    covering = set().union(*(covering_routes(rule, window, dtype, CPU, on_cpu=True) for window in (1, 3)))
    assert covering >= {"float32", "vendor's matmul", "vendor's convolution"}
    assert "depthwise" in covering_routes(rule, 3, dtype, CPU, on_cpu=True, groups=64)
    assert ("popcount" in covering) == (rule not in ("round", "round_lsq"))


@pytest.mark.parametrize(("rule", "window"), [("sign_ede", 1), ("round", 3)])
def test_every_route_of_a_gpu_is_right(rule, window, device):
    covering = covering_routes(rule, window, torch.float32, device, on_cpu=False)
    assert covering >= {"triton", "triton, narrow tile", "triton, small footprint", "vendor's convolution"}


def test_an_error_in_one_sum_is_seen():
    for name, given in products("sign_clip", 3, torch.float32, CPU).items():
        choice = routes.routes_of(name, True, False)
        faulty = choice.reference(given)
        (faulty if name == "weight_gradient" else faulty[0])[1, 2, 1, 1] += 0.5
        assert not choice.agrees(faulty, choice.reference(given))


def test_a_compiled_product_is_measured_too(monkeypatch):
    monkeypatch.setattr(routes, "_FEWEST_PRODUCTS", 0)
    given = products("sign_clip", 3, torch.float32, CPU)["convolve_codes"]
    with use_backend("auto"):
        result = torch.compile(lambda: convolve_codes(AUTO, *given)[0], backend="aot_eager", fullgraph=True)()
    assert torch.equal(result, convolve_codes(False, *given)[0])
    assert choices.count() == 1
