"""The picture of a run's metrics."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from fastbin.data.class_names import printable
from fastbin.training.folder import CURVES, METRICS, write_file
from fastbin.training.log import numbers_in

_NOT_DRAWN = {"step", "epoch", "samples", "step_seconds", "data_wait_seconds"}
_NOT_MEANS = {"lr", "step", "epoch"}
_NEARBY = 2
_COLUMNS = 4


def curve(rows: Sequence[Mapping[str, Any]], split: str, name: str) -> dict[float, float]:
    """One metric of a log's rows, by epoch.

    A training row is a mean over its steps, and the end of an epoch or a checkpoint may cut it down to one.
    Such a row is far noisier than the rest, so it is averaged with its neighbours, step for step.
    """
    own = [row for row in rows if row["split"] == split]
    epochs = [row["epoch"] for row in own]
    has_value = [name in numbers_in(dict(row)) for row in own]
    # What only some rows have was measured once, not averaged.
    if split != "train" or name in _NOT_MEANS or not all(name in row and "step" in row for row in own):
        return {row["epoch"]: row[name] for row, has in zip(own, has_value, strict=True) if has}
    steps = np.diff([row["step"] for row in own], prepend=0).clip(min=1) * np.array(has_value, int)
    # Judged by the rows around it, since --log-every may change when a run is resumed.
    enough = [steps[max(place - _NEARBY, 0) : place + _NEARBY + 1].max() / 2 for place in range(len(steps))]
    groups: list[list[int]] = []
    is_open = False
    for place in np.flatnonzero(steps).tolist():
        is_short = steps[place] < enough[place]
        if groups and (is_short or is_open):
            groups[-1].append(place)
        else:
            groups.append([place])
        is_open = is_short and len(groups[-1]) == 1  # the first row has none before it
    return {
        epochs[group[-1]]: float(np.average([own[place][name] for place in group], weights=steps[group]))
        for group in groups
    }


def draw_curves(folder: Path) -> None:
    """One panel for each number in metrics.jsonl, evaluation first."""
    from matplotlib.figure import Figure  # slow to import, and needed late

    rows = [json.loads(line) for line in (folder / METRICS).read_bytes().splitlines()]
    in_order = sorted(rows, key=lambda row: row["split"] == "train")
    panels: defaultdict[str, dict[str, dict[float, float]]] = defaultdict(dict)
    for name, split in dict.fromkeys((name, row["split"]) for row in in_order for name in numbers_in(row)):
        if name not in _NOT_DRAWN:
            panels[name][split] = curve(rows, split, name)
    if all(score == 100 for points in panels.get("top5", {}).values() for score in points.values()):
        panels.pop("top5", None)  # five classes or fewer
    height = max(math.ceil(len(panels) / _COLUMNS), 1)
    figure = Figure(figsize=(3.4 * _COLUMNS, 2.8 * height))
    figure.subplots_adjust(0.05, 0.18 / height, 0.98, 1 - 0.12 / height, wspace=0.3, hspace=0.5)
    for number, (name, splits) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(height, _COLUMNS, number, xlabel="epoch")
        for split, points in splits.items():
            colour, marker = "C0" if split == "train" else "C1", "." if len(points) < 50 else ""
            axes.plot(list(points), list(points.values()), marker=marker, color=colour, label=split)
        axes.set_xlim(0, 1.02 * max(row["epoch"] for row in rows) or 1)
        axes.set_title(printable(name), parse_math=False)
        axes.legend(loc="best", frameon=False)
    picture = BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    write_file(folder / CURVES, picture.getvalue())
