import os
import tracemalloc
import unicodedata

import numpy as np
import pytest

from fastbin.data import open_dataset
from fastbin.errors import FastbinError
from tests.data.image_sets import class_files, labelled_reds, marked, tarred, write

PETS = {"cat": 10, "dog": 20, "fox": 30}


@pytest.mark.parametrize(
    ("train", "val"), [("train", "val"), ("Train", "VALIDATION"), ("TRAIN", "Valid"), ("train", "test")]
)
def test_split_folders_in_any_case(tmp_path, train, val):
    dataset = open_dataset(write(tmp_path, class_files(f"{train}/", PETS, 2) | class_files(f"{val}/", PETS, 1)))
    assert len(dataset.train) == 6
    assert labelled_reds(dataset, dataset.val) == sorted(PETS.items())


def test_val_is_preferred_to_test(tmp_path):
    write(
        tmp_path,
        class_files("train/", PETS, 1) | class_files("val/", PETS, 1) | class_files("test/", PETS, 2),
    )
    assert len(open_dataset(tmp_path).val) == 3


@pytest.mark.parametrize("prefix", ["", "train/"])
def test_without_validation_a_seeded_part_is_held_out_and_announced(tmp_path, caplog, prefix):
    dataset = open_dataset(write(tmp_path, class_files(prefix, PETS, 20)))
    assert "no validation split. Validating on 6 images held out" in caplog.text
    assert dataset.val.labels.bincount().tolist() == [2, 2, 2]
    assert sorted([*dataset.train.rows, *dataset.val.rows]) == list(range(60))
    assert np.array_equal(open_dataset(tmp_path, limit=5).val.rows, dataset.val.rows)
    assert not np.array_equal(open_dataset(tmp_path, split_seed=1).val.rows, dataset.val.rows)


def test_one_image_a_class_still_opens_and_says_what_the_score_is_worth(tmp_path, caplog):
    dataset = open_dataset(write(tmp_path, class_files("train/", PETS, 1)))
    assert (len(dataset.train), len(dataset.val), len(dataset.classes)) == (2, 1, 3)
    assert "never trained" in caplog.text


def test_validation_without_a_class_keeps_the_training_labels(tmp_path):
    dataset = open_dataset(write(tmp_path, class_files("train/", PETS, 1) | class_files("val/", {"fox": 30}, 1)))
    assert dataset.val.labels.tolist() == [2]


def test_clutter_is_neither_image_nor_class(tmp_path, caplog):
    clutter = [
        ".DS_Store",
        "train/.DS_Store",
        "train/cat/._000.png",
        "train/cat/Thumbs.db",
        "train/Thumbs.db",
    ]
    clutter += ["__MACOSX/train/cat/0.png", "train/__MACOSX/0.png", "train/.ipynb_checkpoints/0.png"]
    clutter += ["val/dog/.ipynb_checkpoints/000-checkpoint.png", "train/README.txt"]
    write(tmp_path, class_files("train/", PETS, 1) | class_files("val/", PETS, 1) | dict.fromkeys(clutter, b"x"))
    dataset = open_dataset(tmp_path)
    assert labelled_reds(dataset, dataset.train) == labelled_reds(dataset, dataset.val) == sorted(PETS.items())
    assert not caplog.text


def test_a_run_folder_among_the_classes_is_no_class(tmp_path):
    run = {f"runs/resnet18-1/{name}": marked(0) for name in ("config.json", "metrics.jsonl", "curves.png")}
    assert open_dataset(write(tmp_path, class_files("", PETS, 2) | run)).classes == tuple(PETS)


def test_files_that_are_not_named_as_images_are_counted_aloud(tmp_path, caplog):
    open_dataset(write(tmp_path, class_files("train/", PETS, 1) | class_files("val/", PETS, 1) | {"val/cat/raw": b""}))
    assert "Left out 1 files" in caplog.text
    assert "cat/raw" in caplog.text


def test_spaces_and_any_script_in_names(tmp_path):
    reds = {"café au lait": 1, "猫": 2, "собака [1]": 3, "10²": 4}
    from_a_mac = {unicodedata.normalize("NFD", name): red for name, red in reds.items()}
    files = class_files("train/", reds, 1) | class_files("val/", from_a_mac, 1)
    files[os.fsdecode("train/猫/".encode() + b"latin \xe9.PNG")] = marked(2)
    dataset = open_dataset(write(tmp_path / "my données", files))
    assert labelled_reds(dataset, dataset.val) == sorted(reds.items())
    assert labelled_reds(dataset, dataset.train).count(("猫", 2)) == 2


def test_classes_are_in_natural_order_and_may_nest(tmp_path):
    files = {
        f"{split}/{name}/images/a.png": marked(len(split))
        for split in ("train", "val")
        for name in ("10", "2", "B", "a")
    }
    assert open_dataset(write(tmp_path, files)).classes == ("2", "10", "a", "B")


def test_a_class_may_be_called_train(tmp_path):
    reds = {"bus": 1, "car": 2, "train": 3}
    assert open_dataset(write(tmp_path, class_files("", reds, 2))).classes == tuple(reds)


def test_a_class_called_train_beside_one_other(tmp_path):
    assert open_dataset(write(tmp_path, class_files("", {"bus": 1, "train": 3}, 2))).classes == ("bus", "train")


@pytest.mark.parametrize("packed", [False, True])
def test_a_class_called_train_with_subfolders_does_not_replace_the_data(tmp_path, packed):
    files = class_files("", {"bus": 1, "car": 2, "train/steam": 3, "train/electric": 4}, 2)
    if packed:
        files = {f"{name.rpartition('/')[0]}.tar": tarred({"0.png": content}) for name, content in files.items()}
        files = {name if "/" in name else f"{name[:-4]}/{name}": content for name, content in files.items()}
    with pytest.raises(FastbinError, match="'train' could be a class or the training split"):
        open_dataset(write(tmp_path, files))


def test_unlabelled_images_may_lie_beside_the_training_split(tmp_path):
    write(tmp_path, class_files("train/", PETS, 2) | {"unlabeled/a.png": marked(0), "notes/a.txt": b""})
    assert open_dataset(tmp_path).classes == tuple(PETS)


def test_links_are_followed_but_not_in_circles(tmp_path):
    store, root = write(tmp_path / "store", class_files("", PETS, 1)), tmp_path / "set"
    (root / "train/dog").mkdir(parents=True)
    (root / "train/cat").symlink_to(store / "cat")
    (root / "train/fox").symlink_to(store / "fox")
    (root / "train/dog/a.png").symlink_to(store / "dog/000.png")
    (root / "train/dog/up").symlink_to(root)
    (root / "val").symlink_to(write(tmp_path / "other", class_files("", PETS, 1, blue=1)))
    dataset = open_dataset(root)
    assert labelled_reds(dataset, dataset.train) == labelled_reds(dataset, dataset.val) == sorted(PETS.items())


@pytest.mark.parametrize("link", ["val/fox", "val"])
def test_a_broken_link_to_validation_images_is_not_overlooked(tmp_path, link):
    write(tmp_path, class_files("train/", PETS, 2) | (class_files("val/", {"cat": 1}, 1) if "/" in link else {}))
    (tmp_path / link).symlink_to(tmp_path / "unmounted")
    with pytest.raises(FastbinError, match=f"{link} is a broken link"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/cat/a.png", "train/dog/a.png", "val/dogs/a.png"], "Unknown class 'dogs'. Nearest: dog"),
        (["train/n01/a.JPEG", "train/n02/a.JPEG", "val/ILSVRC2012_val_1.JPEG"], "in no class folder.*ImageNet"),
        (["train/cat/a.png", "train/dog/a.png", "val/notes.txt"], "val holds no images"),
        (["train/cat/a.png", "train/dog/a.png", "train/b.png"], r"b\.png has no class"),
        (["set/train/cat/a.png", "set/train/dog/a.png"], "has one class, 'set'"),
        (["a/train/cat/a.png", "a/test/cat/a.png", "b/a.png"], "a has splits of its own"),
        (["training_set/cat/a.png", "test_set/cat/a.png"], "look like splits"),
        (["seg_train/x/cat/a.png", "seg_test/x/cat/a.png", "seg_pred/a.png"], "look like splits"),
        (["train/images/a.png", "train/masks/a.png"], "data for segmentation"),
        (["trian/cat/a.png", "val/cat/a.png"], "no train folder"),
        (["train/cat/a.png", "Train/cat/a.png"], "both 'Train' and 'train'"),
        (["notes.txt"], "holds no images"),
    ],
)
def test_a_wrong_layout_is_explained(tmp_path, names, message):
    with pytest.raises(FastbinError, match=message):
        open_dataset(write(tmp_path, dict.fromkeys(names, marked(0))))


def test_a_missing_folder_or_name_gives_the_nearest(tmp_path):
    (tmp_path / "imagenet").mkdir()
    with pytest.raises(FastbinError, match="Nearest: imagenet"):
        open_dataset(tmp_path / "imagnet" / "full")
    with pytest.raises(FastbinError, match="Nearest: cifar10"):
        open_dataset("cfar10")


@pytest.mark.parametrize("folder", ["", "train/", "2023/", "2024/may/"])
def test_images_without_classes_where_no_labels_are_needed(tmp_path, folder):
    write(tmp_path, {f"{folder}{number}.png": marked(number) for number in range(5)})
    dataset = open_dataset(tmp_path, need_labels=False, limit=4)
    assert (dataset.classes, dataset.val, dataset.train.labels.tolist()) == ((), None, [-1] * 4)


def test_listing_keeps_a_few_bytes_for_each_file(tmp_path):
    write(tmp_path, {f"c{n % 20}/image_{n:08}.jpg": b"" for n in range(4000)})
    open_dataset(tmp_path)  # imports and other one-off allocations
    tracemalloc.start()
    dataset = open_dataset(tmp_path)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(dataset.train) + len(dataset.val) == 4000
    assert kept < 70 * 4000
    assert peak < 200 * 4000


@pytest.mark.parametrize("name", ["cat/download", "cat/1.jpg_large", "cat/a.jpg?w=300", "bird/scan.1"])
def test_an_image_that_is_not_named_as_one_is_refused(tmp_path, name):
    write(tmp_path, class_files("", {"cat": 1, "dog": 2}, 2) | {"cat/000.png.bak": marked(1), "cat/README": b"Cats"})
    assert len(open_dataset(tmp_path, default_held_out=0).train) == 4
    with pytest.raises(FastbinError, match="is a PNG image, but is not named as one"):
        open_dataset(write(tmp_path, {name: marked(2)}))
