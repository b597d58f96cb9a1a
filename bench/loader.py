"""fastbin's loader beside timm's on the same cores, and start-up time and memory against the file count.

    python -m bench.loader --data FOLDER_OF_JPEGS

Both loaders do the same work: random resized crop (bicubic), flip, normalisation on the device, no colour
jitter. Rows are printed and appended to bench/results/loader.jsonl as they are measured.
"""

import json
import os
import shutil
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import psutil
import timm.data
import torch
import tyro
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import Tensor

from bench.rows import RESULTS, Row, append_row
from fastbin.data import Augmentation, Preprocessing, open_dataset, train_batches
from fastbin.data.images import IMAGE_SUFFIXES
from fastbin.data.prefetch import default_workers
from fastbin.data.sources.folders import walk

Epoch = Callable[[int], Iterable[Tensor]]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CLASSES = 10


@dataclass(frozen=True)
class Config:
    data: Path | None = None
    """A folder with JPEGs at any depth. Without it: crops of scikit-learn's two photographs."""
    workers: int = default_workers() + 1
    batches_per_worker: int = 12
    """The files are repeated to make an epoch of this length."""
    batch_size: int = 64
    repeats: int = 3
    file_counts: tuple[int, ...] = (5_000, 20_000, 80_000)
    """Sizes of the folders whose listing is timed. ImageNet has 1281167."""
    tables: tuple[Literal["throughput", "start_up"], ...] = ("throughput", "start_up")
    output: Path = RESULTS / "loader.jsonl"


def stand_in_photos(folder: Path) -> Path:
    """JPEGs of ImageNet's usual size."""
    random, photos = np.random.default_rng(0), load_sample_images().images
    folder.mkdir()
    for number in range(64):
        top, left = random.integers(50), random.integers(140)
        crop = photos[number % 2][top : top + 375, left : left + 500]
        Image.fromarray(crop).save(folder / f"{number}.jpg", quality=96, subsampling=0)
    return folder


def link_class_folders(root: Path, files: list[Path], count: int, classes: int = CLASSES) -> Path:
    """`count` training images, and one for validation so that nothing is held out."""
    for number in range(count):
        folder = root / "train" / f"n{number % classes:08}"
        if number < classes:
            folder.mkdir(parents=True)
        os.link(files[number % len(files)], f"{folder}/{folder.name}_{number}.JPEG")
    (root / "val" / folder.name).mkdir(parents=True)
    Image.new("RGB", (8, 8)).save(root / "val" / folder.name / "blank.png")
    return root


def timm_epochs(root: Path, config: Config) -> Epoch:
    loader = timm.data.create_loader(
        timm.data.create_dataset("", str(root / "train")),
        input_size=(3, 224, 224),
        batch_size=config.batch_size,
        is_training=True,
        color_jitter=None,  # type: ignore[arg-type]  # 0 would still run the transform
        interpolation="bicubic",
        num_workers=config.workers,
        pin_memory=DEVICE.type == "cuda",
        device=DEVICE,
    )
    return lambda epoch: (images for images, _ in loader)


def fastbin_epochs(root: Path, config: Config, cache_size: int | None = None) -> Epoch:
    batches = train_batches(
        open_dataset(root, cache_size=cache_size).train,
        Preprocessing(224, interpolation="bicubic"),
        Augmentation(area=(0.08, 1.0), flip=True),
        batch_size=config.batch_size,
        device=DEVICE,
        workers=config.workers,
    )
    return lambda epoch: (batches.prepare(batch)["images"] for batch in batches.epoch(epoch))


def worker_cpu_seconds() -> float:
    return sum(sum(worker.cpu_times()[:2]) for worker in psutil.Process().children(recursive=True))


def images_per_second(epoch: Iterable[Tensor]) -> float:
    start = time.perf_counter()
    count = sum(len(images) for images in epoch)
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return count / (time.perf_counter() - start)


def throughput(scratch: Path, config: Config) -> Iterator[Row]:
    photos = config.data or stand_in_photos(scratch / "photos")
    count = config.batches_per_worker * max(config.workers, 1) * config.batch_size
    names = [name for name in walk(photos) if name.lower().endswith(IMAGE_SUFFIXES)]
    names = names[:: max(len(names) // count, 1)][:count]
    files = [Path(shutil.copy(photos / name, scratch / f"{number}.jpg")) for number, name in enumerate(names)]
    root = link_class_folders(scratch / "epoch", files, count)
    loaders = {
        "timm": timm_epochs(root, config),
        "fastbin": fastbin_epochs(root, config),
        "fastbin, cache_size=256": fastbin_epochs(root, config, cache_size=256),
    }
    # The untimed first epoch starts the workers, and shows that all loaders give the same kind of pixels.
    moments = torch.stack(
        [
            torch.stack([torch.stack(torch.std_mean(images)) for images in epochs(0)]).mean(0)
            for epochs in loaders.values()
        ]
    )
    torch.testing.assert_close(moments, moments[:1].expand_as(moments), atol=0.1, rtol=0)
    rates: dict[str, list[float]] = {name: [] for name in loaders}
    cpu_seconds = dict.fromkeys(loaders, 0.0)
    for repeat in range(config.repeats):
        for name, epochs in loaders.items():
            before = worker_cpu_seconds()
            rates[name].append(images_per_second(epochs(repeat + 1)))
            cpu_seconds[name] += worker_cpu_seconds() - before
    for name, measured in rates.items():
        yield {
            "table": "throughput",
            "loader": name,
            "images_per_s": round(statistics.median(measured)),
            "range": [round(min(measured)), round(max(measured))],
            "against_timm": round(statistics.median(measured) / statistics.median(rates["timm"]), 2),
            "worker_cpu_ms_per_image": round(1000 * cpu_seconds[name] / (config.repeats * count), 2),
            "data": config.data.resolve().name if config.data else "scikit-learn photographs",
            "mean_file_kib": round(statistics.mean(file.stat().st_size for file in files) / 1024),
            "images": count,
            "workers": config.workers,
            "batch_size": config.batch_size,
        }


def cpu_seconds_with_children() -> float:
    return sum(os.times()[:4]) + worker_cpu_seconds()


def start_up(scratch: Path, config: Config) -> Iterator[Row]:
    """Opening a folder, with a warm file cache: CPU time, and the memory that Python and NumPy allocate.

    The first time, fastbin also reads the checksums that keep training and validation apart.
    """
    for count in config.file_counts:
        files = [scratch / f"noise{number}" for number in range(count // 10_000 + 1)]
        for file in files:  # file systems limit the links to one file
            file.write_bytes(os.urandom(100_000))
        root = link_class_folders(scratch / "listing", files, count, classes=min(1000, count))
        listers = {
            "timm": partial(timm.data.create_dataset, "", str(root / "train")),
            "fastbin, first time": partial(open_dataset, root),
            "fastbin": partial(open_dataset, root),
        }
        for name, lister in listers.items():
            start = cpu_seconds_with_children()
            lister()
            seconds = cpu_seconds_with_children() - start
            if name.endswith("first time"):
                shutil.rmtree(scratch / "cache", ignore_errors=True)
            tracemalloc.start()
            dataset = lister()
            kept, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            del dataset
            sizes = {"kept_mib": round(kept / 2**20, 1), "peak_mib": round(peak / 2**20, 1)}
            yield {"table": "start_up", "loader": name, "files": count, "seconds": round(seconds, 2), **sizes}
        shutil.rmtree(root)


def main(config: Config) -> None:
    tables = {"throughput": throughput, "start_up": start_up}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FASTBIN_CACHE"] = os.path.join(scratch, "cache")
        for table in config.tables:
            for row in tables[table](Path(scratch), config):
                print(json.dumps(row), flush=True)
                append_row(config.output, row)


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
