"""The Pascal VOC layout: Annotations/ID.xml, JPEGImages/ID.jpg and ImageSets/Main/SPLIT.txt."""

from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from fastbin.data.detection.annotations import Box, DetectionDataset, annotate
from fastbin.data.notices import announce
from fastbin.data.paired import images_by_stem, naming_file
from fastbin.errors import FastbinError, unknown_choice

CORNERS = ("xmin", "ymin", "xmax", "ymax")


@dataclass(frozen=True)
class _Entry:
    image: Path
    annotation: Path
    size: tuple[int, int] | None
    boxes: list[Box]


def voc_roots(folder: Path) -> list[Path]:
    """The folder itself if it is a VOC set, else its years, oldest first."""
    candidates = [folder, *sorted(folder.glob("VOC*")), *sorted(folder.glob("VOCdevkit/VOC*"))]
    return [root for root in candidates if (root / "ImageSets" / "Main").is_dir()]


def read_voc(folder: Path, train_split: str | None, val_split: str | None) -> DetectionDataset:
    """Train on every year and evaluate on the oldest, as in the 07+12 protocol."""
    roots = voc_roots(folder)
    available = _splits(roots[0])
    val_split = val_split or ("test" if "test" in available else "val")
    train_split = train_split or ("trainval" if val_split == "test" and "trainval" in available else "train")
    years = " and ".join(root.name for root in roots)
    announce(f"Training on {train_split} of {years}, scoring on {val_split} of {roots[0].name}.")
    train = [entry for root in roots for entry in _read_split(root, train_split)]
    val = _read_split(roots[0], val_split)
    classes = tuple(sorted({box.name for entry in train + val for box in entry.boxes}))
    labels = {name: label for label, name in enumerate(classes, start=1)}
    train_images, val_images = (
        [annotate(entry.image, entry.annotation, entry.size, entry.boxes, labels) for entry in entries]
        for entries in (train, val)
    )
    return DetectionDataset(train_images, val_images, classes, benchmark="voc")


def _splits(root: Path) -> dict[str, Path]:
    return {path.stem: path for path in (root / "ImageSets" / "Main").glob("*.txt")}


def _read_split(root: Path, split: str) -> list[_Entry]:
    splits = _splits(root)
    if split not in splits:
        raise unknown_choice(f"split of {root}", split, splits)
    with naming_file(splits[split]):
        lines = splits[split].read_text(encoding="utf-8-sig").splitlines()
    images = images_by_stem(root / "JPEGImages")
    entries = []
    for name in dict.fromkeys(filter(None, map(str.strip, lines))):
        if name not in images:
            raise FastbinError(f"{splits[split]} lists {name!r}, but {root / 'JPEGImages'} has no such image.")
        entries.append(_read_annotation(images[name], root / "Annotations" / f"{name}.xml"))
    return entries


def _read_annotation(image: Path, annotation: Path) -> _Entry:
    with naming_file(annotation):
        tree = ElementTree.parse(annotation).getroot()
        if tree.tag != "annotation":
            raise ValueError(f"the root element is <{tree.tag}>, not <annotation>")
        height, width = (int(float(tree.findtext(f"size/{side}") or 0)) for side in ("height", "width"))
        # Direct children only: a person's <part> elements hold names and boxes too.
        boxes = [_read_box(element) for element in tree.findall("object")]
    return _Entry(image, annotation, (height, width) if height and width else None, boxes)


def _read_box(element: ElementTree.Element) -> Box:
    left, top, right, bottom = (float(_text(element, f"bndbox/{corner}")) for corner in CORNERS)
    if right > left and bottom > top:
        # VOC counts pixels from 1 and includes the last one. A click with no drag stays without area.
        left, top = left - 1, top - 1
    difficult = (element.findtext("difficult") or "").strip().lower() or "0"
    if difficult not in ("0", "1", "false", "true"):
        raise ValueError(f"<difficult> is {difficult!r}, not 0 or 1")
    return Box(_text(element, "name"), (left, top, right, bottom), ignored=difficult in ("1", "true"))


def _text(element: ElementTree.Element, path: str) -> str:
    text = (element.findtext(path) or "").strip()
    if not text:
        raise ValueError(f"an <object> has no {path}")
    return text
