"""What all figures share: the grid, colours, literal text and saving."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fastbin.data.class_names import printable
from fastbin.errors import FastbinError, unknown_choice

LEGEND_LIMIT = 40


def panels(count: int, columns: int, size: tuple[float, float], **shared: Any) -> tuple[Figure, list[Axes]]:
    """`count` axes of `size` inches, row by row."""
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure((size[0] * columns, size[1] * rows), dpi=130, layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


def literal(text: str) -> str:
    """A user's name for something, safe from matplotlib's reading of $...$ as a formula and from its fonts."""
    return printable(text).replace("$", r"\$")


def class_colours(count: int) -> np.ndarray:
    """RGB from 0 to 1, as distinct as their number allows."""
    if count <= 20:
        pairs = colormaps["tab20"](np.arange(20))[:, :3]
        return np.concatenate([pairs[::2], pairs[1::2]])[:count]
    golden_steps = np.arange(count) * 0.381966 % 1
    return colormaps["hsv"](golden_steps)[:, :3] * np.resize([1.0, 0.65], count)[:, None]


def add_legend(figure: Figure, handles: list[Any], names: list[str]) -> None:
    """Beside the panels, which keep their size. Too many names to tell apart by colour get no legend."""
    if not 0 < len(names) <= LEGEND_LIMIT:
        return
    columns = math.ceil(len(names) / (4 * figure.get_figheight()))
    labels = [literal(name) for name in names]
    legend = figure.legend(handles, labels, loc="outside right center", ncols=columns, frameon=False, fontsize=9)
    figure.set_figwidth(figure.get_figwidth() + legend.get_window_extent().width / figure.dpi)


def check_picture_path(path: Path) -> None:
    """Before the work, so that a typo costs nothing and no other kind of file is overwritten."""
    formats = [".png", ".pdf", ".svg", ".jpg", ".jpeg", ".webp"]
    if path.suffix.lower() not in formats:
        raise unknown_choice("picture format", path.suffix, formats)


def save_figure(figure: Figure, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)
    except OSError as error:
        raise FastbinError(f"Cannot write {path}: {error.strerror}.") from None
