"""Images with a class or a depth for every pixel: plain folders and NYUD-v2."""

from pathlib import Path

from fastbin.data.dense.digits import digit_depths, digit_masks
from fastbin.data.dense.folders import read_depth_folders, read_mask_folders
from fastbin.data.dense.nyu import LABELLED, read_nyu_depths, read_nyu_masks
from fastbin.data.dense.samples import VOID, DenseDataset
from fastbin.errors import FastbinError

__all__ = ["VOID", "DenseDataset", "open_depth", "open_segmentation"]


def open_segmentation(
    source: str | Path | None,
    train_split: str | None = None,
    val_split: str | None = None,
    void_label: int | None = 255,
) -> DenseDataset:
    """Read NYUD-v2 or folders of images and masks. With no source, scenes made of scikit-learn's digits."""
    if source is None:
        return digit_masks()
    path = _locate(source, train_split or val_split)
    return read_nyu_masks(path) if path.is_file() else read_mask_folders(path, train_split, val_split, void_label)


def open_depth(
    source: str | Path | None,
    train_split: str | None = None,
    val_split: str | None = None,
    scale: float = 1000.0,
    max_depth: float | None = None,
) -> DenseDataset:
    """Read NYUD-v2 or folders of images and depth maps. With no source, scenes made of digits."""
    if source is None:
        return digit_depths()
    path = _locate(source, train_split or val_split)
    if path.is_file():
        return read_nyu_depths(path, max_depth)
    return read_depth_folders(path, train_split, val_split, scale, max_depth)


def _locate(source: str | Path, split: str | None) -> Path:
    """NYUD-v2's file, or else a folder of splits."""
    path = Path(source).expanduser()
    if not path.exists():
        raise FastbinError(f"There is no file or folder {path}.")
    path = path / LABELLED if (path / LABELLED).is_file() else path
    if path.is_file() and split:
        raise FastbinError("NYUD-v2 has one official split: leave out --train-split and --val-split.")
    return path
