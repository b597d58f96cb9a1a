import json
import tarfile

import pytest

from fastbin.data import open_dataset
from fastbin.data.sources import tars
from fastbin.errors import FastbinError
from tests.data.image_sets import class_files, evaluation, joined, labelled_reds, marked, tarred, write

REDS = {"bus": 10, "car": 20, "train": 30}
TRAIN, VAL = class_files("", REDS, 2), class_files("", {"car": 20}, 1, blue=1)


def under(prefix, files):
    return {prefix + name: content for name, content in files.items()}


def tar_a_class(reds, count):
    return {
        f"{name}.tar": tarred({f"{n}.png": marked(red, n, blue=count) for n in range(count)})
        for name, red in reds.items()
    }


def shard(labels, sidecar="cls"):
    files = {}
    for number, label in enumerate(labels):
        files[f"{number:05}.jpg"] = marked(label, number, blue=sum(labels))
        files[f"{number:05}.{sidecar}"] = json.dumps(label if sidecar == "cls" else {"label": label}).encode()
    return tarred(files)


CLUTTER = {"set/train/bus/._000.png": b"x", "__MACOSX/set/a.png": b"x", "set/README": b"x"}
LAYOUTS = {
    "one tar": {"set.tar": tarred(under("./set/Train/", TRAIN) | under("./set/val/", VAL) | CLUTTER)},
    "a tar a split": {"train.tar": tarred(TRAIN), "val.tar": tarred(VAL)},
    "with top folders": {"train.tar": tarred(under("train/", TRAIN)), "val.tar": tarred(under("x/", VAL))},
    "a tar a class": under("train/", tar_a_class(REDS, 2)) | under("val/", tar_a_class({"car": 20}, 1)),
    "tars in a tar": {"img_train.tar": tarred(tar_a_class(REDS, 2)), "img_val.tar": tarred(VAL)},
    "numbered shards": {
        "set-train-000.tar": tarred(dict(list(TRAIN.items())[:3])),
        "set-train-001.tar": tarred(dict(list(TRAIN.items())[3:])),
        "set-validation-000.tar": tarred(VAL),
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tar_layouts_give_what_the_folders_would(tmp_path, layout):
    write(tmp_path, LAYOUTS[layout])
    dataset = open_dataset(tmp_path / "set.tar" if layout == "one tar" else tmp_path)
    assert labelled_reds(dataset, dataset.train) == sorted([*REDS.items()] * 2)
    assert labelled_reds(dataset, dataset.val) == [("car", 20)]


@pytest.mark.parametrize("files", [{"all.tar": tarred(TRAIN)}, tar_a_class(REDS, 2)], ids=["one", "a class"])
def test_tars_without_splits_have_a_part_held_out(tmp_path, files):
    dataset = open_dataset(write(tmp_path, files))
    assert labelled_reds(dataset, dataset.val) == sorted(REDS.items())


def test_a_tar_of_a_folder_holds_out_the_same_images(tmp_path):
    write(tmp_path, under("set/", TRAIN) | {"set.tar": tarred(under("set/", TRAIN))})
    packed, loose = (open_dataset(tmp_path / name).split_metadata for name in ("set.tar", "set"))
    assert packed["held_out"] == loose["held_out"]
    tarred_images, files = (open_dataset(tmp_path / name).train.source for name in ("set.tar", "set"))
    assert tarred_images.checksum(3) == files.checksum(3) != files.checksum(4)


@pytest.mark.parametrize("sidecar", ["cls", "json"])
def test_webdataset_labels_keep_their_numbers(tmp_path, sidecar):
    shards = {"x-train-0.tar": [11, 0], "x-train-1.tar": [2, 11], "x-validation-0.tar": [11, 2]}
    write(tmp_path, {name: shard(labels, sidecar) for name, labels in shards.items()} | {"_info.json": b"{}"})
    dataset = open_dataset(f"wds/{tmp_path}")
    assert len(dataset.classes) == 12
    for split, expected in ((dataset.train, [11, 0, 2, 11]), (dataset.val, [11, 2])):
        batches = evaluation(split, workers=2, batch_size=1)
        assert joined(batches, "labels").tolist() == joined(batches, "images")[:, 0, 0, 0].tolist() == expected


def test_an_unpacked_folder_wins_over_the_tar_beside_it(tmp_path):
    write(tmp_path, under("train/", TRAIN) | under("val/", VAL) | {"train/old.tar": tarred(VAL)})
    assert len(open_dataset(tmp_path).train) == 6


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.tar": tarred(TRAIN), "val.tar": tarred({"a.JPEG": marked(0)})}, "ImageNet"),
        ({"train.tar": tarred(TRAIN), "val.tar": tarred(TRAIN)[:1024]}, r"val\.tar.*no end marker"),
        ({"train.tar": tarred(TRAIN), "val.tar": tarred(TRAIN)[:1560]}, r"val\.tar.*cut short"),
        ({"train.tar": tarred(TRAIN, "w:gz")}, "compressed"),
        ({"train.tar": tarred(TRAIN), "eval.tar": tarred(VAL)}, "belongs to no split"),
        ({"a-0.tar": tarred({"a.png": marked(0)}), "a-1.tar": tarred({"b.png": marked(0)})}, "has no class"),
        ({"train-0.tar": shard([0, 1]), "val-0.tar": shard([2])}, "Unknown class '2'"),
        ({"train/a.tar": tarred(TRAIN)} | under("val/", VAL), "Store both the same way"),
        ({"train.tar": tarred(TRAIN)} | under("val/", VAL), "no train folder"),
    ],
)
def test_bad_archives_are_explained(tmp_path, files, message):
    with pytest.raises(FastbinError, match=message):
        open_dataset(write(tmp_path, files))


def test_a_tar_is_scanned_again_only_after_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(tars, "WORTH_CACHING", 1)
    open_dataset(write(tmp_path, {"train.tar": tarred(TRAIN), "val.tar": tarred(VAL)}))
    with monkeypatch.context() as patch:
        patch.delattr(tarfile, "open")
        dataset = open_dataset(tmp_path)
    assert labelled_reds(dataset, dataset.val) == [("car", 20)]
    dataset = open_dataset(write(tmp_path, {"val.tar": tarred(class_files("", {"bus": 10}, 1))}))
    assert labelled_reds(dataset, dataset.val) == [("bus", 10)]
