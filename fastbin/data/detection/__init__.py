"""Images with boxes and instance masks, in the Pascal VOC and COCO layouts."""

from pathlib import Path

from fastbin.data.detection.annotations import AnnotatedImage, DetectionDataset
from fastbin.data.detection.coco import coco_splits, read_coco
from fastbin.data.detection.digits import digit_detection
from fastbin.data.detection.voc import read_voc, voc_roots
from fastbin.data.paired_splits import kept_apart
from fastbin.data.record import Earlier
from fastbin.errors import FastbinError

__all__ = ["AnnotatedImage", "DetectionDataset", "open_detection"]


def open_detection(
    source: str | Path | None,
    train_split: str | None = None,
    val_split: str | None = None,
    masks: bool = False,
    earlier: Earlier | None = None,
) -> DetectionDataset:
    """Read a VOC or COCO folder. With no source, scenes made of scikit-learn's digits.

    Args:
        train_split, val_split: None takes the layout's usual one.
        masks: Also read each object's outline, which only COCO has.
        earlier: The `metadata` of trained models, by name. No image that they trained on is scored.
    """
    if source is None:
        return kept_apart(digit_detection(), None, earlier)
    folder = Path(source).expanduser()
    if coco_splits(folder):
        dataset = read_coco(folder, train_split, val_split, masks)
    elif not voc_roots(folder):
        raise FastbinError(
            f"{folder} is neither a VOC folder (Annotations, JPEGImages, ImageSets/Main) nor a COCO folder "
            "(annotations/instances_SPLIT.json and SPLIT/)."
        )
    elif masks:
        raise FastbinError(f"Masks are read from the COCO layout only, and {folder} is a VOC folder.")
    else:
        dataset = read_voc(folder, train_split, val_split)

    dataset = kept_apart(dataset, folder, earlier)
    for role, images in (("training", dataset.train), ("evaluation", dataset.val)):
        if all(image.ignored.all() for image in images):
            raise FastbinError(f"The {role} split of {folder} has no objects.")
        if (skipped := sum(image.skipped_boxes for image in images)) > sum(len(image.boxes) for image in images):
            raise FastbinError(
                f"Most boxes of the {role} split of {folder} ({skipped:,}) have no area or lie outside their image. "
                "Were the images resized after they were labelled?"
            )
    return dataset
