"""Each layer's error at each weight width, and the widths that were chosen."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from fastbin.calibration import Sensitivity
from fastbin.figures.canvas import add_legend, literal, panels

_DRAWN_WIDTHS = (2, 3, 4, 6, 8)


def sensitivity_figure(layers: Mapping[str, Sensitivity], bits: Mapping[str, int]) -> Figure:
    """A row for each layer, with a dot for each width and a ring at the one in `bits`."""
    figure, (axes,) = panels(1, 1, (7, 1.2 + 0.17 * len(layers)))
    rows = range(len(layers))
    dots = [axes.plot([each.errors[width] for each in layers.values()], rows, ".")[0] for width in _DRAWN_WIDTHS]
    chosen = [(each.errors[bits[name]], row) for row, (name, each) in enumerate(layers.items()) if bits[name] > 1]
    ring = axes.scatter([error for error, _ in chosen], [row for _, row in chosen], facecolors="none", edgecolors="k")
    axes.set_yticks(rows, [f"{literal(name)}  w{bits[name]}" for name in layers], fontsize=7)
    axes.set(xscale="log", ylim=(len(layers), -1), xlabel="Estimated squared error of the output, over its variance")
    axes.grid(alpha=0.3)
    add_legend(figure, [*dots, ring], [*(f"{width} bits" for width in _DRAWN_WIDTHS), "chosen"])
    return figure
