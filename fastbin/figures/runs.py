"""Figures that compare runs."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from fastbin.data.paired import naming_file
from fastbin.errors import FastbinError, unknown_choice
from fastbin.figures.canvas import add_legend, class_colours, literal, panels
from fastbin.models.files.model_file import read_model_file
from fastbin.schemes import get_scheme
from fastbin.training.curves import curve
from fastbin.training.folder import CONFIG, METRICS, RESULT
from fastbin.training.log import numbers_in

Sweep = Mapping[str, Mapping[str, float]]
"""The metrics of each setting, such as "float" or "w4a4"."""

HEADLINES = ("top1", "ap50", "miou", "log_rmse")


def bit_widths(sweeps: Mapping[str, Sweep], metric: str | None = None) -> Figure:
    """One line for each run, from float down to the fewest bits. It is dotted if it passes settings it lacks."""
    rows = [scores for sweep in sweeps.values() for scores in sweep.values()]
    shared = [name for name in rows[0] if all(name in row for row in rows)]
    metric = metric or next((name for name in HEADLINES if name in shared), HEADLINES[0])
    if metric not in shared:
        raise unknown_choice("metric of these runs", metric, shared)
    settings = sorted({name for sweep in sweeps.values() for name in sweep}, key=_precision, reverse=True)
    figure, (axes,) = panels(1, 1, (max(5, 0.7 * len(settings)), 3.6))
    for colour, sweep in zip(class_colours(len(sweeps)), sweeps.values(), strict=True):
        places = [place for place, name in enumerate(settings) if name in sweep]
        values = [sweep[settings[place]][metric] for place in places]
        skips_settings = places[-1] - places[0] >= len(places)
        axes.plot(places, values, marker="o", color=colour, linestyle=":" if skips_settings else "-")
    axes.set_xticks(range(len(settings)), [literal(name) for name in settings])
    axes.set(xlabel="bits of weights (w) and activations (a)", ylabel=literal(metric))
    axes.grid(alpha=0.3)
    add_legend(figure, list(axes.lines), list(sweeps))
    return figure


def training_curves(logs: Mapping[str, Sequence[dict[str, Any]]], metrics: Sequence[str] = ()) -> Figure:
    """One panel for each metric and split, one line for each run. By default the loss and the main score."""
    logged = {(row["split"], name) for rows in logs.values() for row in rows for name in numbers_in(row)}
    names = {name for _, name in logged}
    for name in set(metrics) - names:
        raise unknown_choice("metric of these runs", name, names)
    chosen = [
        (split, name)
        for name in metrics or ("loss", *HEADLINES)
        for split in ("train", "val")
        if (split, name) in logged
    ]
    if not chosen:
        raise FastbinError("These runs have logged no loss or score yet.")
    figure, axes = panels(len(chosen), 2 if len(chosen) == 4 else 3, (4.2, 3.4), sharex=True)
    for panel, (split, name) in zip(axes, chosen, strict=True):
        for colour, rows in zip(class_colours(len(logs)), logs.values(), strict=True):
            points = curve(rows, split, name)
            panel.plot(list(points), list(points.values()), marker="." if len(points) < 50 else "", color=colour)
        panel.set(title=literal(f"{split} {name}"), xlabel="epoch")
        panel.tick_params(labelbottom=True)
        panel.grid(alpha=0.3)
    add_legend(figure, list(axes[0].lines), list(logs))
    return figure


def read_log(run: Path) -> list[dict[str, Any]]:
    with naming_file(run / METRICS):
        # A running job may be halfway through its last line.
        *complete, _ = (run / METRICS).read_bytes().split(b"\n")
        return [row | {"split": row["split"], "epoch": float(row["epoch"])} for row in map(json.loads, complete)]


def read_sweeps(runs: Mapping[str, Path]) -> dict[str, Sweep]:
    """A run's sweep is a line of its own. Other runs are points on the line of the model they started from."""
    sweeps: dict[str, Any] = {}
    listed = {run.resolve() for run in runs.values()}
    for name, run in runs.items():
        with naming_file(run / RESULT):
            result = dict(json.loads((run / RESULT).read_bytes()))
            if result.get("sweep"):
                sweeps[name] = {setting: numbers_in(scores) for setting, scores in result["sweep"].items()}
                continue
        model, scheme = _model_and_scheme(run)
        if Path(model).resolve() in listed:  # quantized from a run in the picture: continue that run's line
            model, _ = _model_and_scheme(Path(model))
        repeated = scheme in sweeps.get(model, {})
        sweeps.setdefault(name if repeated else model, {})[scheme] = numbers_in(result)
    return sweeps


def _model_and_scheme(run: Path) -> tuple[str, str]:
    with naming_file(run / CONFIG):
        config = json.loads((run / CONFIG).read_bytes())
        if config["scheme"] == "ssql":
            raise FastbinError(
                f"{run} is a pretraining run, with no one bit width. Plot a run of ssql_linear.py on it."
            )
        return config["model"], get_scheme(config["scheme"] or read_model_file(run).plan.scheme).name


def short_names(paths: Iterable[Path]) -> dict[str, Path]:
    """The last part of each path, or the whole paths if those would not tell them apart."""
    named = {str(path): path for path in paths}
    if not named:
        raise FastbinError("Name at least one run.")
    short = {path.absolute().name: path for path in named.values()}
    return short if len(short) == len(named) else named


def _precision(setting: str) -> tuple[int, int, str]:
    """Weight bits first, as the papers order them. The named schemes are the binary ones."""
    if bits := re.search(r"w(\d+)a(\d+)", setting):
        return int(bits[1]), int(bits[2]), setting
    return (32, 32, setting) if setting == "float" else (1, 1, setting)
