"""What `fastbin eval` prints."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastbin.data.class_names import readable
from fastbin.training.confusion import Confusion

MOST_IN_TABLE = 20
MOST_MISTAKES = 10
MOST_IN_MATRIX = 2000
TOP = 5
IMAGES_OF = {
    "val": "validation images",
    "train": "training images (not a validation score)",
    "all": "images of all splits (a validation score only if none was trained on)",
}


def headline(scores: Mapping[str, Any], outputs: int, split: str) -> str:
    """One line. With five outputs or fewer, top-5 is always 100% and is left out."""
    top5 = f", top-5 {scores['top5']:.2f}%" if outputs > TOP else ""
    return f"top-1 {scores['top1']:.2f}%{top5} on {scores['samples']:,} {IMAGES_OF[split]}"


def as_json(scores: Mapping[str, Any], confusion: Confusion, split: str) -> dict[str, Any]:
    """`confusion[i][j]` images of `classes[i]` were taken for `classes[j]`. It is None past 2,000 classes."""
    classes = [confusion.classes[label] for label in confusion.involved()]
    matrix = confusion.matrix()[1].tolist() if len(classes) <= MOST_IN_MATRIX else None
    per_class = [{"class": name, **score} for name, score in confusion.per_class().items()]
    return {**scores, "split": split, "per_class": per_class, "classes": classes, "confusion": matrix}


def class_table(confusion: Confusion) -> str:
    """Each class's accuracy beside its row of the confusion matrix; of many classes, the worst and their mistakes."""
    scores = confusion.per_class()
    mean = f"Mean over {len(scores):,} classes: {sum(score['top1'] for score in scores.values()) / len(scores):.2f}%."

    def cells(name: str) -> list[str]:
        score = scores.get(name)
        return (
            [readable(name), f"{score['top1']:.2f}%", f"{score['samples']:,}"] if score else [readable(name), "", "0"]
        )

    if len(confusion.involved()) <= MOST_IN_TABLE:
        classes, counts = confusion.matrix()
        rows = [["#", "class", "top-1", "images", "taken for #", *map(str, range(len(classes)))]]
        rows += [[str(place), *cells(name), "", *map(str, counts[place])] for place, name in enumerate(classes)]
        return f"{_aligned(rows, left=1)}\n{mean}"
    worst = sorted(scores, key=lambda name: scores[name]["top1"])[:MOST_IN_TABLE]
    lines = [_aligned([["worst classes", "top-1", "images"], *map(cells, worst)], left=0), mean]
    for true, taken, count in confusion.mistakes(MOST_MISTAKES):
        lines.append(f"{count:,} x {readable(true)} taken for {readable(taken)}")
    return "\n".join([*lines, "--json and --confusion give every class."])


def _aligned(rows: Sequence[Sequence[str]], left: int) -> str:
    """Column `left` holds text, and the others numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(widths[at]) if at == left else cell.rjust(widths[at]) for at, cell in enumerate(row))
        for row in rows
    )
