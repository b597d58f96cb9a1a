"""A classifier's confusion matrix."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from fastbin.figures.canvas import LEGEND_LIMIT, literal, panels

MOST_WITH_COUNTS = 25
LONGEST_NAME = 30


def confusion_matrix(counts: np.ndarray, classes: Sequence[str], title: str = "") -> Figure:
    """`counts[i, j]` images of class i were taken for class j. Colour is the share of a row, so rare classes show."""
    totals = counts.sum(1, keepdims=True)
    shares = np.ma.masked_array(100 * counts / totals.clip(min=1), np.broadcast_to(totals == 0, counts.shape))
    is_named = len(classes) <= LEGEND_LIMIT
    names = [literal(name if len(name) <= LONGEST_NAME else name[: LONGEST_NAME - 1] + "…") for name in classes]
    margin = 0.06 * max(map(len, names)) if is_named else 0
    side = float(np.clip(0.42 * len(classes), 3.2, 9)) + margin
    figure, (axes,) = panels(1, 1, (side + 1.6, side + 0.8))
    picture = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100, interpolation="nearest" if is_named else "auto")
    axes.set(xlabel="predicted class", ylabel="true class")
    axes.set_title(literal(title).replace(" (", "\n("), fontsize=9)
    if is_named:
        axes.set_xticks(range(len(names)), names, rotation=90, fontsize=8)
        axes.set_yticks(range(len(names)), names, fontsize=8)
    if len(classes) <= MOST_WITH_COUNTS:
        for true, taken in zip(*counts.nonzero(), strict=True):
            ink = "white" if shares[true, taken] > 55 else "black"
            axes.text(taken, true, str(counts[true, taken]), ha="center", va="center", color=ink, fontsize=8)
    figure.colorbar(picture, ax=axes, label="% of the true class", shrink=0.8)
    return figure
