"""The picture of a run's metrics."""

import json
import math
from collections import defaultdict
from io import BytesIO
from pathlib import Path

from fastbin.training.folder import CURVES, METRICS, write_file
from fastbin.training.log import numbers_in

_NOT_DRAWN = {"step", "epoch", "samples", "step_seconds", "data_wait_seconds"}
_COLUMNS = 4


def draw_curves(folder: Path) -> None:
    """One panel for each number in metrics.jsonl, evaluation first."""
    from matplotlib.figure import Figure  # slow to import, and needed late

    panels: defaultdict[str, defaultdict[str, dict[float, float]]] = defaultdict(lambda: defaultdict(dict))
    rows = [json.loads(line) for line in (folder / METRICS).read_bytes().splitlines()]
    for row in sorted(rows, key=lambda row: row["split"] == "train"):
        for name, value in numbers_in(row).items():
            if name not in _NOT_DRAWN:
                panels[name][row["split"]][row["epoch"]] = value
    height = max(math.ceil(len(panels) / _COLUMNS), 1)
    figure = Figure(figsize=(3.4 * _COLUMNS, 2.8 * height))
    figure.subplots_adjust(0.05, 0.18 / height, 0.98, 1 - 0.12 / height, wspace=0.3, hspace=0.5)
    for number, (name, splits) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(height, _COLUMNS, number, xlabel="epoch")
        for split, points in splits.items():
            colour, marker = "C0" if split == "train" else "C1", "." if len(points) < 50 else ""
            axes.plot(list(points), list(points.values()), marker=marker, color=colour, label=split)
        axes.set_title(name, parse_math=False)
        axes.legend(loc="best", frameon=False)
    picture = BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    write_file(folder / CURVES, picture.getvalue())
