"""The pictures of bench/timings.md."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from bench.report.comparisons import Machine
from bench.report.others import counted_steps
from bench.report.timings import plot_name, plotted_steps, step_peers
from bench.rows import Row

COUNTS = {"launches": "launches", "bytes_moved": "bytes moved", "peak_bytes": "peak memory"}


def plots(machines: list[Machine], counts: list[Row]) -> dict[str, Figure]:
    """By file name."""
    figures = {}
    shares = {
        case: {name: counted["fastbin"][key] / counted["eager"][key] for key, name in COUNTS.items()}
        for case, counted in counted_steps(counts).items()
    }
    if shares:
        figures["counts.png"] = _bars(shares, "Counted, not timed", "fastbin's share of the eager peer's count")
    for machine in machines:
        multiples = {
            found.case: {kind: found.speed_up(row) for kind, row in step_peers(found).items()}
            for found in plotted_steps(machine)
        }
        if multiples:
            title = f"{machine.hardware}, {machine.precision}"
            figures[plot_name(machine)] = _bars(
                multiples, title, "Step time over fastbin's (above 1, fastbin is faster)"
            )
    return figures


def _bars(groups: Mapping[str, Mapping[str, float | None]], title: str, axis: str) -> Figure:
    names = next(iter(groups.values()))
    series = [name for name in names if any(values[name] for values in groups.values())]
    figure = Figure((8, 1.3 + 0.11 * len(groups) * (len(series) + 1)), dpi=90, layout="constrained")
    axes, places, height = figure.subplots(), np.arange(len(groups)), 0.8 / len(series)
    for index, name in enumerate(series):
        lengths = [values[name] or np.nan for values in groups.values()]
        axes.barh(places + (index + 0.5) * height - 0.4, lengths, height, label=name)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(places, list(groups), parse_math=False)
    axes.set(xlabel=axis, ylim=(len(groups) - 0.4, -0.6))
    axes.set_title(title, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(series), frameon=False)
    return figure
