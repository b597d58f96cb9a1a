"""Images with boxes and instance masks, in the Pascal VOC and COCO layouts."""

from pathlib import Path

from fastbin.data.detection.annotations import AnnotatedImage, DetectionDataset
from fastbin.data.detection.coco import coco_splits, read_coco
from fastbin.data.detection.digits import digit_detection
from fastbin.data.detection.voc import read_voc, voc_roots
from fastbin.errors import FastbinError

__all__ = ["AnnotatedImage", "DetectionDataset", "open_detection"]


def open_detection(
    source: str | Path | None,
    train_split: str | None = None,
    val_split: str | None = None,
    masks: bool = False,
) -> DetectionDataset:
    """Read a VOC or COCO folder. With no source, scenes made of scikit-learn's digits."""
    if source is None:
        return digit_detection()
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

    for role, images in (("training", dataset.train), ("evaluation", dataset.val)):
        if all(image.ignored.all() for image in images):
            raise FastbinError(f"The {role} split of {folder} has no objects.")
    shared = {image.image for image in dataset.train} & {image.image for image in dataset.val}
    if shared:
        raise FastbinError(
            f"{len(shared)} images, such as {min(map(str, shared))}, are in both the training and the "
            "evaluation split. Choose splits that share none with --train-split and --val-split."
        )
    return dataset
