"""The COCO layout: annotations/instances_SPLIT.json beside a folder of images for each split."""

import json
from collections import Counter, defaultdict
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from fastbin.data.class_names import one_spelling
from fastbin.data.detection.annotations import (
    AnnotatedImage,
    Box,
    DetectionDataset,
    Outline,
    annotate,
    are_fractions,
    in_order,
    in_pixels,
    stated_size,
    stored_size,
)
from fastbin.data.notices import announce
from fastbin.data.paired import naming_file
from fastbin.errors import FastbinError, unknown_choice

OVERHANG = 0.05


def coco_splits(folder: Path) -> dict[str, Path]:
    """The annotation file of each split, in the official layout or with one inside each image folder."""
    official = {path.stem.removeprefix("instances_"): path for path in folder.glob("annotations/instances_*.json")}
    return official or {path.parent.name: path for path in folder.glob("*/_annotations.coco.json")}


def read_coco(folder: Path, train_split: str | None, val_split: str | None, masks: bool) -> DetectionDataset:
    """The splits default to the newest ones whose names begin with `train` and `val`."""
    labels: dict[str, int] = {}
    train_split, val_split = train_split or _newest(folder, "train"), val_split or _newest(folder, "val")
    announce(f"Training on {train_split}, scoring on {val_split}.")
    train, val = (_read_split(folder, split, labels, masks) for split in (train_split, val_split))
    return DetectionDataset(train, val, tuple(labels), benchmark="coco")


def _newest(folder: Path, prefix: str) -> str:
    names = [name for name in coco_splits(folder) if name.startswith(prefix)]
    return max(names, key=lambda name: (name.removeprefix(prefix).isdigit(), name), default=prefix)


def _read_split(folder: Path, split: str, labels: dict[str, int], masks: bool) -> list[AnnotatedImage]:
    """Adds new category names to `labels`: ids have gaps, and may differ between files."""
    splits = coco_splits(folder)
    if split not in splits:
        raise unknown_choice(f"split of {folder}", split, splits)
    file = splits[split]
    candidates = (folder / split, folder / "images" / split, folder / "images")
    image_folder = next((path for path in candidates if path.is_dir()), None)
    if image_folder is None:
        raise FastbinError(f"{file} has no images: {candidates[0]} is not a folder.")

    with naming_file(file):
        document = json.loads(file.read_bytes())
        names = _class_names(document)
        spelling = one_spelling([*labels, *names.values()])
        names = {key: spelling[name] for key, name in names.items()}
        for name in names.values():
            labels.setdefault(name, len(labels) + 1)
        images = _by_id(document, "images")
        paths = {key: _locate(image["file_name"], image_folder, folder) for key, image in images.items()}
        sizes = {
            key: stated_size(image.get("height"), image.get("width")) or stored_size(paths[key])
            for key, image in images.items()
        }
        if len(set(paths.values())) < len(paths):
            twice = Counter(paths.values()).most_common(1)[0][0]
            raise ValueError(f"it lists {twice} under two ids, so each would lack the other's objects")
        boxes = defaultdict(list)
        for entry in document["annotations"]:
            with naming_file(file, f"annotation {entry.get('id')}"):
                for field, known in (("image_id", images), ("category_id", names)):
                    if str(entry[field]) not in known:
                        raise ValueError(f"its {field} {entry[field]!r} is not listed")
                key, (x, y, width, height) = str(entry["image_id"]), map(float, entry["bbox"])
                outline = _outline(entry.get("segmentation"), sizes[key]) if masks else None
                crowd = bool(int(entry.get("iscrowd") or 0))
                corners = in_order(x, y, x + width, y + height)
                boxes[key].append(Box(names[str(entry["category_id"])], corners, crowd, outline))
        _to_pixels(boxes, sizes)
        _refuse_corners_as_sizes(boxes, sizes)
    return [annotate(paths[key], file, sizes[key], boxes[key], labels) for key in images]


def _locate(name: str, *folders: Path) -> Path:
    """A listed name may be a path on the machine where it was labelled. The longest tail that exists is taken."""
    parts = PureWindowsPath(name).parts
    tails = [name, *("/".join(parts[start:]) for start in range(len(parts)))]
    for tail in tails:
        for folder in folders:
            if (path := folder / tail).is_file():
                return path
    raise ValueError(f"it lists {folders[0] / name}, which does not exist")


def _to_pixels(boxes: dict[str, list[Box]], sizes: dict[str, tuple[int, int]]) -> None:
    """Image by image, since merged files mix both. [0, 0, 1, 1] is a whole image only among fractions."""
    everywhere = are_fractions([box for own in boxes.values() for box in own])
    for key, own in boxes.items():
        if everywhere or are_fractions(own):
            boxes[key] = [in_pixels(box, *sizes[key]) for box in own]


def _refuse_corners_as_sizes(boxes: dict[str, list[Box]], sizes: dict[str, tuple[int, int]]) -> None:
    """Many boxes overhang their images, and every one would fit if it were [left, top, right, bottom]."""
    rows = [(*box.corners, *sizes[key][::-1]) for key, own in boxes.items() for box in own]
    start, end, size = np.hsplit(np.nan_to_num(rows, posinf=0, neginf=0).reshape(-1, 6), 3)
    fits_as_corners = (end - start >= start) & (end - start <= size + 1)
    overhangs = (end > size * (1 + OVERHANG)).any(1)
    if rows and fits_as_corners.all() and overhangs.mean() > OVERHANG and overhangs.sum() > 1:
        raise ValueError("its boxes look like [left, top, right, bottom], and COCO's are [left, top, width, height]")


def _class_names(document: dict[str, Any]) -> dict[str, str]:
    """By id, without the unused parent category that Roboflow's exports begin with."""
    categories = _by_id(document, "categories")
    used = {str(entry.get("category_id")) for entry in document["annotations"]}
    parents = {entry.get("supercategory") for entry in categories.values()}
    if nameless := [key for key, entry in categories.items() if entry["name"] in (None, "")]:
        raise ValueError(f"category {nameless[0]} has no name")
    return {
        key: str(entry["name"])
        for key, entry in sorted(categories.items(), key=lambda item: (len(item[0]), item[0]))
        if key in used or entry.get("supercategory") != "none" or entry["name"] not in parents
    }


def _by_id(document: dict[str, Any], table: str) -> dict[str, dict[str, Any]]:
    entries = {str(entry["id"]): entry for entry in document[table]}
    if len(entries) < len(document[table]):
        raise ValueError(f"two {table} have the same id")
    return entries


def _outline(segmentation: Any, size: tuple[int, int]) -> Outline:
    """Checked here because pycocotools' C code trusts its input."""
    if not segmentation:
        raise ValueError("it has no segmentation, which a mask detector needs")
    if isinstance(segmentation, dict):
        counts = segmentation["counts"]
        covers_image = isinstance(counts, str) or (min(counts) >= 0 and sum(counts) == size[0] * size[1])
        if tuple(segmentation["size"]) != size or not covers_image:
            raise ValueError(f"its run-length mask does not fit the image's {size[1]}x{size[0]} pixels")
        return segmentation
    reach = 10 * max(size)  # drawing takes memory in proportion to a polygon's perimeter
    for polygon in segmentation:
        if len(polygon) % 2 or not all(-reach < coordinate < reach for coordinate in polygon):
            raise ValueError("a polygon is not a list of x, y pairs on the image")
    # Fewer than three points enclose nothing, and pycocotools would take two for a box.
    return [polygon for polygon in segmentation if len(polygon) >= 6]
