"""Data sets by name, on miniature copies in the published layouts. Nothing is downloaded."""

import hashlib
import json
import pickle
import struct
import urllib.error

import numpy as np
import pytest
import torch
from scipy.io import savemat
from torchvision import datasets

from fastbin.data import Preprocessing, open_dataset
from fastbin.errors import FastbinError
from tests.data.image_sets import evaluation, joined, labelled_reds, marked, tarred, write

PLANES = np.random.default_rng(0).integers(0, 256, (2, 3, 32, 32), np.uint8)


def md5(content):
    return hashlib.md5(content).hexdigest()


def stored_images(split, size=32):
    return joined(evaluation(split, Preprocessing(size, crop=1.0)), "images").numpy()


@pytest.fixture
def python_cifar(monkeypatch):
    """The files of a two-image CIFAR-10, with torchvision's checksums set to theirs."""
    other, batch = (pickle.dumps({"data": planes.reshape(2, -1), "labels": [1, 0]}) for planes in (~PLANES, PLANES))
    meta = pickle.dumps({"label_names": ["plane", "car"]})
    monkeypatch.setattr(datasets.CIFAR10, "train_list", [["data_batch_1", md5(other)]])
    monkeypatch.setattr(datasets.CIFAR10, "test_list", [["test_batch", md5(batch)]])
    monkeypatch.setitem(datasets.CIFAR10.meta, "md5", md5(meta))
    files = {"data_batch_1": other, "test_batch": batch, "batches.meta": meta}
    files = {f"cifar-10-batches-py/{name}": content for name, content in files.items()}
    archive = tarred(files, "w:gz")
    monkeypatch.setattr(datasets.CIFAR10, "tgz_md5", md5(archive))
    return files | {"packed/cifar-10-python.tar.gz": archive}


@pytest.mark.parametrize(
    "source",
    [
        "{}",
        "{}/cifar-10-batches-py",
        "{}/packed",
        "{}/packed/cifar-10-python.tar.gz",
        "CIFAR-10",
        "torch/cifar10",
        "cifar10:{}",
    ],
)
def test_cifar_by_path_or_name(cache, python_cifar, source):
    dataset = open_dataset(source.format(write(cache / "datasets", python_cifar)))
    assert (dataset.classes, dataset.train.labels.tolist()) == (("plane", "car"), [1, 0])
    assert np.array_equal(stored_images(dataset.val), PLANES)


@pytest.mark.parametrize(
    "file",
    ["cifar-10-batches-py/test_batch", "cifar-10-batches-py/batches.meta", "packed/cifar-10-python.tar.gz"],
)
def test_an_altered_cifar_file_is_not_unpickled(tmp_path, python_cifar, file):
    write(tmp_path, python_cifar | {file: b"not a pickle: loading it would raise another error"})
    with pytest.raises(FastbinError, match="official checksums"):
        open_dataset((tmp_path / file).parent)


@pytest.mark.parametrize("packed", [False, True])
def test_binary_cifar_100_has_the_fine_labels(tmp_path, packed):
    records, others = (b"\7\1" + first.tobytes() + b"\7\0" + second.tobytes() for first, second in (PLANES, ~PLANES))
    files = {"train.bin": records, "test.bin": others, "fine_label_names.txt": b"apple\nbee\n\n"}
    files = {f"cifar-100-binary/{name}": content for name, content in files.items()}
    dataset = open_dataset(write(tmp_path, {"cifar-100-binary.tar.gz": tarred(files, "w:gz")} if packed else files))
    assert (dataset.classes, dataset.val.labels.tolist()) == (("apple", "bee"), [1, 0])
    assert np.array_equal(stored_images(dataset.train), PLANES)
    with pytest.raises(FastbinError, match="incomplete or damaged"):
        open_dataset(write(tmp_path, {"cifar-100-binary/test.bin": records[:-1]}))


def test_a_failed_download_says_what_to_do(monkeypatch):
    def offline(self):
        raise urllib.error.URLError("no route")

    monkeypatch.setattr(datasets.CIFAR100, "download", offline)
    with pytest.raises(FastbinError, match=r"Cannot download cifar100 .*no route.*cifar100:ROOT"):
        open_dataset("cifar100")


# In each layout image 1 (of the first class) and image 2 (of the second) train; image 3 (second) is the test.
def images(*names):
    return {name: marked(red) for red, name in enumerate(names, 1)}


LAYOUTS = {
    "food101": images(*(f"food-101/images/{name}.jpg" for name in ("A/1", "B/2", "B/3")))
    | {
        "food-101/meta/train.json": json.dumps({"A": ["A/1"], "B": ["B/2"]}).encode(),
        "food-101/meta/test.json": json.dumps({"A": [], "B": ["B/3"]}).encode(),
    },
    "pets": images(*(f"oxford-iiit-pet/images/{name}.jpg" for name in ("a_1", "b_2", "b_3")))
    | {
        "oxford-iiit-pet/annotations/trainval.txt": b"a_1 1 1 1\nb_2 2 1 1\n",
        "oxford-iiit-pet/annotations/test.txt": b"b_3 2 1 1\n",
    },
    "aircraft": images(*(f"fgvc-aircraft-2013b/data/images/{number}.jpg" for number in (1, 2, 3)))
    | {
        "fgvc-aircraft-2013b/data/variants.txt": b"A\nB\n",
        "fgvc-aircraft-2013b/data/images_variant_trainval.txt": b"1 A\n2 B\n",
        "fgvc-aircraft-2013b/data/images_variant_test.txt": b"3 B\n",
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_transfer_sets(tmp_path, monkeypatch, name):
    write(tmp_path / "root", LAYOUTS[name])
    monkeypatch.chdir(tmp_path)
    dataset = open_dataset(f"{name}:root")
    assert labelled_reds(dataset, dataset.train) == [("A", 1), ("B", 2)]
    assert labelled_reds(dataset, dataset.val) == [("B", 3)]


def test_dtd_trains_on_train_and_val(tmp_path):
    for red, split in enumerate(("train", "val", "test")):
        write(tmp_path / "dtd/dtd", {f"images/{name}/{split}.jpg": marked(red) for name in "AB"})
        write(tmp_path / "dtd/dtd", {f"labels/{split}1.txt": f"A/{split}.jpg\nB/{split}.jpg\n".encode()})
    dataset = open_dataset(f"dtd:{tmp_path}")
    assert labelled_reds(dataset, dataset.train) == [("A", 0), ("A", 1), ("B", 0), ("B", 1)]
    assert labelled_reds(dataset, dataset.val) == [("A", 2), ("B", 2)]


def test_flowers(tmp_path, monkeypatch):
    folder = write(tmp_path / "flowers-102", images(*(f"jpg/image_{number:05}.jpg" for number in range(1, 7))))
    savemat(folder / "setid.mat", {"trnid": [1, 2], "valid": [3, 4], "tstid": [5, 6]})
    savemat(folder / "imagelabels.mat", {"labels": [1, 2, 1, 2, 102, 1]})
    monkeypatch.setattr(datasets.Flowers102, "_check_integrity", lambda self: True)
    dataset = open_dataset(f"flowers102:{tmp_path}")
    assert (len(dataset.classes), dataset.train.labels.tolist()) == (102, [0, 1, 0, 1])
    assert labelled_reds(dataset, dataset.val) == sorted([(dataset.classes[101], 5), (dataset.classes[0], 6)])


def test_caltech_trains_on_thirty_a_class_and_has_no_background(tmp_path):
    counts = {"ant": 31, "BACKGROUND_Google": 40, "cup": 33}
    files = {f"{name}/image_{n:04}.jpg": marked(count, n) for name, count in counts.items() for n in range(count)}
    write(tmp_path / "caltech101/101_ObjectCategories", files)
    dataset = open_dataset(f"caltech101:{tmp_path}")
    assert labelled_reds(dataset, dataset.train) == [("ant", 31)] * 30 + [("cup", 33)] * 30
    assert labelled_reds(dataset, dataset.val) == [("ant", 31)] + [("cup", 33)] * 3


def test_sets_of_digits_are_never_mirrored(tmp_path, monkeypatch):
    for split, planes in (("train", ~PLANES), ("t10k", PLANES)):
        pixels = struct.pack(">4i", 2051, 2, 32, 32) + planes[:, 0].tobytes()
        labels = struct.pack(">2i", 2049, 2) + bytes([3, 4])
        write(
            tmp_path / "MNIST/raw",
            {f"{split}-images-idx3-ubyte": pixels, f"{split}-labels-idx1-ubyte": labels},
        )
    for split, planes in (("train", ~PLANES), ("test", PLANES)):
        savemat(tmp_path / f"{split}_32x32.mat", {"X": planes.transpose(2, 3, 1, 0), "y": [[3], [4]]})
    monkeypatch.setattr(datasets.SVHN, "_check_integrity", lambda self: True)
    mnist, svhn = open_dataset(f"mnist:{tmp_path}"), open_dataset(f"svhn:{tmp_path}")
    assert np.array_equal(stored_images(mnist.val), PLANES[:, :1].repeat(3, axis=1))
    assert np.array_equal(stored_images(svhn.val), PLANES)
    assert mnist.val.labels.tolist() == svhn.val.labels.tolist() == [3, 4]
    assert not any(dataset.augmentation(32).flip for dataset in (mnist, svhn, open_dataset()))


def test_bundled_digits_have_a_fixed_held_out_part():
    digits = open_dataset()
    assert (len(digits.train), len(digits.val), digits.preprocessing().size) == (1438, 359, 8)
    assert not set(digits.train.rows) & set(digits.val.rows)
    train, val = (torch.from_numpy(stored_images(split, 8)).flatten(1).float() for split in (digits.train, digits.val))
    assert train.max() == 255
    assert (digits.train.labels[torch.cdist(val, train).argmin(1)] == digits.val.labels).float().mean() > 0.97


@pytest.mark.parametrize("held", ["validation", "withheld"])
def test_hugging_face_sets_keep_their_own_class_numbers(tmp_path, monkeypatch, held):
    import datasets as hf

    monkeypatch.setattr(hf.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setattr(hf.config, "HF_HUB_OFFLINE", True)
    features = hf.Features({"img": hf.Image(), "fine_label": hf.ClassLabel(names=["zebra", "crane", "ant"])})
    (tmp_path / "set").mkdir()
    for split, labels in {"train": [0, 1, 2] * 2, "test": [2, 0] if held == "validation" else [-1]}.items():
        columns = {
            "img": [{"bytes": marked(abs(label), n, blue=len(split))} for n, label in enumerate(labels)],
            "fine_label": labels,
        }
        hf.Dataset.from_dict(columns, features).to_parquet(tmp_path / "set" / f"{split}.parquet")
    dataset = open_dataset(f"hfds/{tmp_path / 'set'}")
    assert dataset.classes == ("zebra", "crane", "ant")
    assert sorted(dataset.val.labels.tolist()) == ([0, 2] if held == "validation" else [0, 1, 2])
    assert stored_images(dataset.val)[:, 0, 0, 0].tolist() == dataset.val.labels.tolist()
