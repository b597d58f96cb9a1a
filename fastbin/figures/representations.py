"""Figures of what a network computes and stores."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from sklearn.manifold import TSNE
from torch import Tensor
from torch.nn import functional as F

from fastbin.figures.canvas import LEGEND_LIMIT, add_legend, class_colours, literal, panels


def tsne_panels(features: Mapping[str, Tensor], labels: Tensor, classes: Sequence[str], seed: int = 0) -> Figure:
    """One t-SNE of the (images, features) matrix of each setting, by cosine distance, coloured by class."""
    present, colour_of = np.unique(labels.numpy(), return_inverse=True)
    colours = class_colours(len(present))
    figure, axes = panels(len(features), 4, (3.4, 3.6))
    for panel, (setting, vectors) in zip(axes, features.items(), strict=True):
        directions = F.normalize(vectors.float()).numpy()
        if (directions == directions[0]).all():  # t-SNE would divide by their spread
            panel.text(0.5, 0.5, "the same features\nfor every image", ha="center", va="center")
        else:
            perplexity = min(30, (len(labels) - 1) / 3)
            points = TSNE(perplexity=perplexity, random_state=seed).fit_transform(directions)
            panel.scatter(points[:, 0], points[:, 1], c=colours[colour_of], s=9, linewidths=0)
        panel.set(title=literal(setting), xticks=[], yticks=[])
    handles = [Line2D([], [], color=colour, marker="o", linestyle="") for colour in colours]
    add_legend(figure, handles, [classes[label] for label in present])
    return figure


def similarity_panels(activations: Mapping[str, Tensor], labels: Tensor, classes: Sequence[str]) -> Figure:
    """Cosines between the images' activations, sorted by class: good codes show blocks on the diagonal."""
    labels, order = labels.sort(stable=True)
    present, counts = labels.unique_consecutive(return_counts=True)
    same = (labels[:, None] == labels).numpy()
    others = ~np.eye(len(labels), dtype=bool)
    directions = [F.normalize(values[order].flatten(1).float()) for values in activations.values()]
    cosines = [(rows @ rows.T).numpy() for rows in directions]
    # The diagonal is always 1 and would wash out the rest. One scale for all panels keeps them comparable.
    low, high = np.quantile([matrix[others] for matrix in cosines], [0.01, 0.99])
    figure, axes = panels(len(cosines), 3, (5.0, 4.6))
    for panel, title, matrix in zip(axes, activations, cosines, strict=True):
        picture = panel.imshow(matrix, vmin=low, vmax=high)
        means = {"within classes": same & others, "between": ~same}
        summary = ", ".join(f"{name} {matrix[pairs].mean():.3f}" for name, pairs in means.items() if pairs.any())
        panel.set_title(f"{literal(title)}\n{summary}", fontsize=10)
        named = slice(None if len(present) <= LEGEND_LIMIT else 0)
        centres = (counts.cumsum(0) - counts / 2 - 0.5)[named]
        names = [literal(classes[label]) for label in present[named]]
        panel.set_xticks(centres, names, rotation=90, fontsize=8)
        panel.set_yticks(centres, names, fontsize=8)
    figure.colorbar(picture, ax=axes, label="cosine similarity", shrink=0.8, extend="both")
    return figure


def weight_histograms(weights: Mapping[str, Tensor], quantized: Mapping[str, Tensor]) -> Figure:
    """Each layer's stored weights, with the values that it computes with, if they differ, over them."""
    figure, axes = panels(len(weights), 5, (2.7, 1.9))
    styles = {"stored": ("tab:blue", weights), "quantized": ("tab:orange", quantized)}
    for panel, name in zip(axes, weights, strict=True):
        values = {label: _finite(source[name]) for label, (_, source) in styles.items() if name in source}
        edges = np.histogram_bin_edges(np.concatenate(list(values.values())), bins=61)
        for label in values:
            counts, _ = np.histogram(values[label], edges)
            # Each to its own peak: two binary spikes would flatten the stored weights.
            panel.stairs(
                counts / max(counts.max(), 1), edges, fill=True, color=styles[label][0], alpha=0.6, label=label
            )
        panel.set_title(literal(name), fontsize=9)
        panel.set_yticks([])
        panel.tick_params(labelsize=8)
    add_legend(figure, *max((panel.get_legend_handles_labels() for panel in axes), key=lambda pair: len(pair[0])))
    return figure


def _finite(weight: Tensor) -> np.ndarray:
    return weight[weight.isfinite()].detach().cpu().double().numpy()
