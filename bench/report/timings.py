"""The tables of `python -m bench`."""

import statistics
from collections.abc import Callable

from bench.report.comparisons import OURS, Comparison, Machine, fastest
from bench.report.markdown import number, paragraphs, provenance, table, text
from bench.rows import Row

OWN_LOOP = "fastbin, own loop"
Line = dict[str, object]


def timing_parts(machines: list[Machine], counts: list[Row]) -> dict[str, str]:
    def each(render: Callable[[Machine], str]) -> str:
        parts = [(machine, render(machine)) for machine in machines]
        found = [paragraphs(f"**{_title(machine)}**", part) for machine, part in parts if part]
        return paragraphs(*found) or "No timing is stored."

    no_gpu = "**No GPU timing is stored**: the Triton kernels have not been timed."
    has_gpu = any(machine.has_gpu for machine in machines)
    return {
        "machines": paragraphs(None if has_gpu else no_gpu, table(list(map(_machine, machines))) if machines else None),
        "steps": each(lambda machine: _steps(machine, counts)),
        "kernels": each(lambda machine: _cases(machine.section("kernels"))),
        "interfaces": each(_interfaces),
    }


def _title(machine: Machine) -> str:
    return text(f"{machine.hardware}, {machine.precision}, {machine.size} sizes")


def _machine(machine: Machine) -> Line:
    rows = [row for comparison in machine.comparisons for row in comparison.rows.values()]
    ceilings = next((found.ceilings for found in machine.section("ceilings") if found.ceilings), {})
    tests = next((found.rows[OURS] for found in machine.section("tests")), {})
    rates = {
        "Copy, GB/s": ("bytes_per_s", 1e9),
        "Float product, TFLOP/s": ("float_operations_per_s", 1e12),
        "int8 product, TOP/s": ("integer_operations_per_s", 1e12),
    }
    cut = "" if tests.get("finished") else ", cut short"
    return {
        "Machine": machine.hardware,
        "Precision": machine.precision,
        "Threads": ceilings.get("threads"),
        **{name: number(ceilings[key] / unit) for name, (key, unit) in rates.items() if ceilings},
        "Tests": f"{tests['passed']} passed, {tests['failed']} failed{cut}"
        if "passed" in tests
        else tests.get("error"),
        "Software": provenance(rows),
    }


def _time(row: Row | None) -> str | None:
    """The median, and half the distance between the first and the last decile."""
    if row is None or "error" in row:
        return None if row is None else "failed"
    return f"{number(row['median_ms'])} ±{(row['high_ms'] - row['low_ms']) / 2 / row['median_ms']:.0%}"


def _ratio(value: float | None, goal: float | None = None) -> str | None:
    return None if value is None else f"{value:.2f}x" + (f" (goal {goal:g}x)" if goal else "")


def _problems(comparisons: list[Comparison]) -> str:
    lines = []
    for found in comparisons:
        lines += [f"{found.case}, {name}: {row['error']}" for name, row in found.rows.items() if "error" in row]
        lines += [f"{found.case}: no ratio, as the first loss of {name} differs." for name in found.disagreeing]
    return "\n".join(f"- {text(line)}" for line in lines)


def _steps(machine: Machine, counts: list[Row]) -> str:
    steps = machine.section("steps")
    lines = [_step(found, machine, counts) for found in steps]
    picture = f"![Step times as multiples of fastbin's](images/{plot_name(machine)})"
    return paragraphs(table(lines), _problems(steps), picture if plotted_steps(machine) else None) if steps else ""


def plot_name(machine: Machine) -> str:
    words = "".join(letter if letter.isalnum() else " " for letter in machine.hardware.lower()).split()
    return f"steps-{'-'.join(words)}-{machine.size}-{machine.precision}.png"


def plotted_steps(machine: Machine) -> list[Comparison]:
    return [found for found in machine.section("steps") if found.speed_up(fastest([*found.peers.values()]))]


def step_peers(found: Comparison) -> dict[str, Row | None]:
    """The best of each kind."""
    peers = found.peers.items()
    return {
        "eager": found.peers.get("eager"),
        "library": fastest([row for name, row in peers if name != "eager" and "compiled" not in name]),
        "compiled": fastest([row for name, row in peers if "compiled" in name]),
        "float": fastest([row for name, row in found.measured.items() if name.startswith("float")]),
    }


def _step(found: Comparison, machine: Machine, counts: list[Row]) -> Line:
    best, shape = step_peers(found), next(iter(found.measured.values()), {})
    goals = (machine.has_gpu and machine.size == "full" and shape.get("goals")) or (None, None)
    uncompiled = fastest([row for row in (best["eager"], best["library"]) if row])
    peaks = [row.get("peak_mib") for row in (found.ours, best["eager"]) if row]
    floor = found.floor_ms(_step_work(found, shape, counts)) if machine.has_gpu else None
    return {
        "Workload": found.case + (" (not tuned for)" if shape and not shape["goals"] else ""),
        "Batch, px": f"{shape['batch']}, {shape['side']}" if shape else None,
        "fastbin": _time(found.rows.get(OURS)),
        "Eager": _time(found.rows.get("eager")),
        "Library": best["library"] and f"{_time(best['library'])} ({best['library']['contender']})",
        "Compiled": _time(best["compiled"]),
        "Float": _time(best["float"]),
        "Over eager and libraries": _ratio(found.speed_up(uncompiled), goals[0]),
        "Over compiled": _ratio(found.speed_up(best["compiled"]), goals[1]),
        "Floor": floor and number(floor),
        "Peak MiB, fastbin / eager": " / ".join(f"{peak:,}" for peak in peaks)
        if len(peaks) == 2 and all(peaks)
        else None,
    }


def _step_work(found: Comparison, shape: Row, counts: list[Row]) -> Row:
    """fastbin's counted bytes, and the eager peer's operations with the forward ones at the int8 rate."""
    same = (found.case, shape.get("batch"), shape.get("side"))
    counted = {row["contender"]: row for row in counts if (row["case"], row["batch"], row["side"]) == same}
    if not {OURS, "eager"} <= counted.keys():
        return {}
    return {
        "bytes": counted[OURS]["bytes_moved"],
        "integer_operations": counted["eager"]["forward_operations"],
        "float_operations": counted["eager"]["backward_operations"],
    }


def _cases(comparisons: list[Comparison]) -> str:
    tables: dict[str, list[Comparison]] = {}
    for found in comparisons:
        tables.setdefault(found.case.partition(": ")[0], []).append(found)
    return paragraphs(*(_case_table(title, cases) for title, cases in tables.items()))


def _case_table(title: str, cases: list[Comparison]) -> str:
    contenders = dict.fromkeys(name for found in cases for name in found.rows)
    lines, of_resnets = [], []
    for found in cases:
        ours, speed_up = found.ours or {}, found.speed_up(fastest([*found.peers.values()]))
        floor, integer = found.floor_ms(ours), ours.get("integer_operations")
        lines.append(
            {title: found.case.partition(": ")[2]}
            | {name: _time(found.rows.get(name)) for name in contenders}
            | {"Over the best peer": _ratio(speed_up)}
            | {"Floor / fastbin": floor and f"{floor / ours['median_ms']:.0%}"}
            | {"TOP/s": number(integer / ours["median_ms"] / 1e9) if integer else None}
        )
        of_resnets += [speed_up] if speed_up and ours.get("of_resnets") else []
    mean = of_resnets and (
        f"Geometric mean over {len(of_resnets)} layers of ResNet-18 and ResNet-50: "
        f"{_ratio(statistics.geometric_mean(of_resnets))}."
    )
    return paragraphs(table(lines), mean or None, _problems(cases))


def _interfaces(machine: Machine) -> str:
    found = machine.section("interfaces")
    recipes = [each for each in found if each.case.startswith("Recipes: ")]
    commands = [each for each in found if each.case.startswith("Commands: ")]
    loops: list[Line] = [
        {
            "Converted model in a plain loop": step.case,
            "fastbin": _time(step.rows[OWN_LOOP]),
            "Over eager": _ratio(step.speed_up(step.peers.get("eager"), OWN_LOOP)),
        }
        for step in machine.section("steps")
        if OWN_LOOP in step.rows
    ]
    runs: list[Line] = [
        {
            "Recipe": each.case.partition(": ")[2],
            "Images": f"{row['images']:,}",
            "One step from cold, s": number(row["one_step_seconds"]),
            "Three epochs, s": number(row["three_epochs_seconds"]),
            "Images/s": number(row["images_per_s"]),
            "Waiting for data": f"{row['data_wait_share']:.1%}",
        }
        for each in recipes
        if (row := each.ours)
    ]
    tools: list[Line] = [
        {"Command": each.case.partition(": ")[2], "Seconds": number(each.ours["seconds"])}
        for each in commands
        if each.ours
    ]
    calls = _cases([each for each in found if each not in recipes + commands])
    return paragraphs(calls, *(table(lines) for lines in (loops, runs, tools) if lines), _problems(recipes + commands))
