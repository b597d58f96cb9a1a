"""Predictions drawn over their images. Each function takes uint8 (3, H, W) images by title."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from pycocotools import mask as rle
from torch import Tensor

from fastbin.data.detection.annotations import Detections
from fastbin.figures.canvas import add_legend, class_colours, literal, panels

OPACITY = 0.55
MOST_PANELS = 60


def draw_detections(
    images: Mapping[str, Tensor], found: Sequence[Detections], classes: Sequence[str], threshold: float
) -> Figure:
    figure, axes = _show(images)
    colours = class_colours(len(classes))
    for panel, image, detections in zip(axes, images.values(), found, strict=True):
        overlay = np.zeros((*image.shape[1:], 4), dtype=np.float32)
        for row in np.argsort(detections.scores):  # the surest on top
            if detections.scores[row] < threshold:
                continue
            left, top, right, bottom = detections.boxes[row]
            label = detections.labels[row] - 1
            box = Rectangle((left, top), right - left, bottom - top, fill=False, color=colours[label], lw=1.3)
            panel.add_patch(box)
            caption = f"{literal(classes[label])} {detections.scores[row]:.2f}"
            tag = {"facecolor": colours[label], "linewidth": 0, "pad": 1}
            ink = "black" if colours[label] @ (0.3, 0.6, 0.1) > 0.55 else "white"
            panel.text(left, top, caption, color=ink, fontsize=6, va="top", bbox=tag, clip_on=True)
            if detections.masks is not None:
                overlay[rle.decode(detections.masks[row]) > 0] = (*colours[label], OPACITY)
        _cover(panel, overlay)
    return figure


def draw_segments(images: Mapping[str, Tensor], masks: Sequence[Tensor], classes: Sequence[str]) -> Figure:
    figure, axes = _show(images)
    colours = class_colours(len(classes))
    for panel, mask in zip(axes, masks, strict=True):
        _cover(panel, colours[mask.cpu().numpy()], alpha=OPACITY)
    present = sorted({label for mask in masks for label in mask.unique().tolist()})
    add_legend(figure, [Patch(color=colours[label]) for label in present], [classes[label] for label in present])
    return figure


def draw_depths(images: Mapping[str, Tensor], depths: Sequence[Tensor]) -> Figure:
    figure, axes = _show(images)
    nearest, farthest = (
        min(float(depth.min()) for depth in depths),
        max(float(depth.max()) for depth in depths),
    )
    for panel, depth in zip(axes, depths, strict=True):
        _cover(panel, depth.cpu().numpy(), alpha=0.75, cmap="turbo_r", vmin=nearest, vmax=farthest)
    figure.colorbar(axes[0].images[-1], ax=axes, label="depth (m)", shrink=0.8)
    return figure


def draw_classes(images: Mapping[str, Tensor], probabilities: Tensor, classes: Sequence[str]) -> Figure:
    figure, axes = _show(images, width=2.4)
    for panel, row in zip(axes, probabilities, strict=True):
        best = row.topk(min(3, len(row)))
        lines = [f"{literal(classes[label])} {share:.2f}" for share, label in zip(*best, strict=True)]
        tag = {"facecolor": "black", "alpha": 0.65, "linewidth": 0}
        panel.text(
            0.03,
            0.04,
            "\n".join(lines),
            color="white",
            fontsize=8,
            bbox=tag,
            transform=panel.transAxes,
            clip_on=True,
        )
    return figure


def _show(images: Mapping[str, Tensor], width: float = 4.0) -> tuple[Figure, list[Axes]]:
    shape = np.clip(np.mean([image.shape[1] / image.shape[2] for image in images.values()]), 0.3, 2)
    figure, axes = panels(len(images), round(12 / width), (width, width * shape + 0.3))
    for panel, (title, image) in zip(axes, images.items(), strict=True):
        _cover(panel, image.permute(1, 2, 0).cpu().numpy())
        panel.set_title(literal(title), fontsize=8)
        panel.set_axis_off()
    return figure, axes


def _cover(panel: Axes, picture: np.ndarray, **style: Any) -> None:
    """In the coordinates of boxes, where a pixel's corner and not its centre is a whole number."""
    panel.imshow(picture, extent=(0, picture.shape[1], picture.shape[0], 0), **style)
