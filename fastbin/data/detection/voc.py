"""The Pascal VOC layout: Annotations/ID.xml, JPEGImages/ID.jpg and ImageSets/Main/SPLIT.txt."""

from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

from fastbin.data.class_names import one_spelling
from fastbin.data.detection.annotations import (
    Box,
    DetectionDataset,
    annotate,
    are_fractions,
    in_order,
    in_pixels,
    stated_size,
    stored_size,
)
from fastbin.data.images import IMAGE_SUFFIXES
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
    spelling = one_spelling(box.name for entry in train + val for box in entry.boxes)
    classes = tuple(sorted(set(spelling.values())))
    labels = {name: classes.index(usual) + 1 for name, usual in spelling.items()}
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
    listed = (line.strip() for line in lines if line.strip() and not line.startswith("#"))
    for name in dict.fromkeys(_image_name(line, images, splits[split]) for line in listed):
        entries.append(_read_annotation(images[name], root / "Annotations" / f"{name}.xml"))
    return entries


def _image_name(line: str, images: dict[str, Path], listing: Path) -> str:
    """A line may also be a path, from any system, with a suffix."""
    parts = PureWindowsPath(line).parts
    for start in range(len(parts)):
        tail = "/".join(parts[start:])
        for name in (tail, tail.rpartition(".")[0] if tail.lower().endswith((*IMAGE_SUFFIXES, ".xml")) else tail):
            if name in images:
                return name
    raise FastbinError(f"{listing} lists {line!r}, but {listing.parents[2] / 'JPEGImages'} has no such image.")


def _read_annotation(image: Path, annotation: Path) -> _Entry:
    with naming_file(annotation):
        tree = ElementTree.parse(annotation).getroot()
        for element in tree.iter():
            element.tag = element.tag.rpartition("}")[2].lower()  # no namespace
        if tree.tag != "annotation":
            raise ValueError(f"the root element is <{tree.tag}>, not <annotation>")
        size = stated_size(*((tree.findtext(f"size/{side}") or "").strip() for side in ("height", "width")))
        # Direct children only: a person's <part> elements hold names and boxes too.
        boxes = [_read_box(element) for element in tree.findall("object")]
        if are_fractions(boxes):
            size = size or stored_size(image)
            return _Entry(image, annotation, size, [in_pixels(box, *size) for box in boxes])
    return _Entry(image, annotation, size, list(map(_from_pixel_numbers, boxes)))


def _from_pixel_numbers(box: Box) -> Box:
    """VOC counts pixels from 1 and includes the last one. A click with no drag stays without area."""
    left, top, right, bottom = box.corners
    return box._replace(corners=(left - 1, top - 1, right, bottom)) if right > left and bottom > top else box


def _read_box(element: ElementTree.Element) -> Box:
    corners = in_order(*(float(_text(element, f"bndbox/{corner}")) for corner in CORNERS))
    difficult = (element.findtext("difficult") or "").strip().lower() or "0"
    if difficult not in ("0", "1", "false", "true"):
        raise ValueError(f"<difficult> is {difficult!r}, not 0 or 1")
    return Box(_text(element, "name"), corners, ignored=difficult in ("1", "true"))


def _text(element: ElementTree.Element, path: str) -> str:
    text = (element.findtext(path) or "").strip()
    if not text:
        raise ValueError(f"an <object> has no {path}")
    return text
