"""Images with a class or a depth for every pixel: plain folders and NYUD-v2."""

from pathlib import Path

from fastbin.data.dense.digits import digit_depths, digit_masks
from fastbin.data.dense.folders import read_depth_folders, read_mask_folders
from fastbin.data.dense.nyu import LABELLED, read_nyu_depths, read_nyu_masks
from fastbin.data.dense.samples import VOID, DenseDataset
from fastbin.data.paired_splits import kept_apart
from fastbin.data.record import Earlier
from fastbin.errors import FastbinError

__all__ = ["VOID", "DenseDataset", "open_depth", "open_segmentation"]


def open_segmentation(
    source: str | Path | None,
    train_split: str | None = None,
    val_split: str | None = None,
    void_label: int | None = 255,
    earlier: Earlier | None = None,
) -> DenseDataset:
    """Read NYUD-v2 or folders of images and masks. With no source, scenes made of scikit-learn's digits.

    Args:
        train_split, val_split: Folder names. None takes the usual ones.
        void_label: The mask value that is neither trained on nor scored, unless it is plainly a class's white.
        earlier: The `metadata` of trained models, by name. No image that they trained on is scored.
    """
    if source is None:
        return kept_apart(digit_masks(), None, earlier)
    path = _locate(source, train_split or val_split)
    dataset = read_nyu_masks(path) if path.is_file() else read_mask_folders(path, train_split, val_split, void_label)
    return kept_apart(dataset, path, earlier)


def open_depth(
    source: str | Path | None,
    train_split: str | None = None,
    val_split: str | None = None,
    scale: float = 1000.0,
    max_depth: float | None = None,
    earlier: Earlier | None = None,
) -> DenseDataset:
    """Read NYUD-v2 or folders of images and depth maps. The other arguments are those of `open_segmentation`.

    Args:
        scale: Steps to the metre in integer maps.
        max_depth: Greater depths, in metres, count as missing.
    """
    if source is None:
        return kept_apart(digit_depths(), None, earlier)
    path = _locate(source, train_split or val_split)
    if path.is_file():
        return kept_apart(read_nyu_depths(path, max_depth), path, earlier)
    return kept_apart(read_depth_folders(path, train_split, val_split, scale, max_depth), path, earlier)


def _locate(source: str | Path, split: str | None) -> Path:
    """NYUD-v2's file, or else a folder of splits."""
    path = Path(source).expanduser()
    if not path.exists():
        raise FastbinError(f"There is no file or folder {path}.")
    path = path / LABELLED if (path / LABELLED).is_file() else path
    if path.is_file() and split:
        raise FastbinError("NYUD-v2 has one official split: leave out --train-split and --val-split.")
    return path
