"""The COCO layout: annotations/instances_SPLIT.json beside a folder of images for each split."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from fastbin.data.detection.annotations import AnnotatedImage, Box, DetectionDataset, Outline, annotate
from fastbin.data.notices import announce
from fastbin.data.paired import naming_file
from fastbin.errors import FastbinError, unknown_choice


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
        for name in names.values():
            labels.setdefault(name, len(labels) + 1)
        images = _by_id(document, "images")
        sizes = {key: (int(image["height"]), int(image["width"])) for key, image in images.items()}
        paths = {key: image_folder / image["file_name"] for key, image in images.items()}
        boxes = defaultdict(list)
        for entry in document["annotations"]:
            with naming_file(file, f"annotation {entry.get('id')}"):
                for field, known in (("image_id", images), ("category_id", names)):
                    if entry[field] not in known:
                        raise ValueError(f"its {field} {entry[field]!r} is not listed")
                x, y, width, height = map(float, entry["bbox"])
                outline = _outline(entry.get("segmentation"), sizes[entry["image_id"]]) if masks else None
                crowd = bool(int(entry.get("iscrowd") or 0))
                box = Box(names[entry["category_id"]], (x, y, x + width, y + height), crowd, outline)
                boxes[entry["image_id"]].append(box)
        for path in paths.values():
            if not path.is_file():
                raise ValueError(f"it lists {path}, which does not exist")
    return [annotate(paths[key], file, sizes[key], boxes[key], labels) for key in images]


def _class_names(document: dict[str, Any]) -> dict[Any, str]:
    """By id, without the unused parent category that Roboflow's exports begin with."""
    categories = _by_id(document, "categories")
    used = {entry.get("category_id") for entry in document["annotations"]}
    parents = {entry.get("supercategory") for entry in categories.values()}
    names = {
        key: str(entry["name"])
        for key, entry in sorted(categories.items())
        if key in used or entry.get("supercategory") != "none" or entry["name"] not in parents
    }
    if len(set(names.values())) < len(names):
        raise ValueError("two categories have the same name")
    return names


def _by_id(document: dict[str, Any], table: str) -> dict[Any, dict[str, Any]]:
    entries = {entry["id"]: entry for entry in document[table]}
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
