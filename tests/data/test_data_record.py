"""No image is on both sides, and none that a model trained on is validated on."""

import base64
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from fastbin.data import open_dataset, record, survey
from fastbin.data.record import Resumed, for_export
from fastbin.data.sources.base import FileImages
from fastbin.errors import FastbinError
from fastbin.models.files.model_file import IMAGE_RECORD
from tests.data.image_sets import class_files, marked, tarred, write

PETS = {"cat": 10, "dog": 20}
FILES = class_files("train/", PETS, 10) | class_files("val/", PETS, 3)


def contents(split):
    return sorted(map(split.source.checksum, split.rows.tolist()))


def metadata_of(dataset):
    return json.loads(json.dumps({"classes": dataset.classes} | dataset.split_metadata))


def scored(root, metadata):
    return open_dataset(root, earlier={"run": metadata}, scoring=True).val


def in_format_one(train, held):
    """Contents and names with their suffixes, in one list for each side."""
    trained_on, held_out = (np.unique(record.marks_of(split)[:, :2]) for split in (train, held))
    lists = {"trained_on": trained_on, "held_out": held_out, "in_both": np.intersect1d(trained_on, held_out)}
    saved = {key: base64.b64encode(sums.tobytes()).decode() for key, sums in lists.items()}
    return {"held_out": {"share": 0.1, "digest": held.digest()}, IMAGE_RECORD: saved}


@pytest.mark.parametrize("packed", [False, True])
def test_copies_leave_training_and_validation_stays_whole(tmp_path, packed):
    files = FILES | {"val/dog/copy.png": FILES["train/cat/004.png"]}
    dataset = open_dataset(write(tmp_path, {"set.tar": tarred(files)} if packed else files))
    assert (len(dataset.train), len(dataset.val)) == (19, 7)
    assert not set(contents(dataset.train)) & set(contents(dataset.val))
    assert len(scored(tmp_path, metadata_of(dataset))) == 7


def test_a_validation_folder_that_is_the_training_folder_is_refused(tmp_path):
    write(tmp_path, class_files("train/", PETS, 3))
    (tmp_path / "val").symlink_to(tmp_path / "train")
    with pytest.raises(FastbinError, match="also a validation image"):
        open_dataset(tmp_path)


def test_a_held_out_part_has_no_copies_in_training_and_is_found_again(tmp_path):
    files = class_files("", PETS, 20)
    write(tmp_path, files | {name.replace(".", " (2)."): content for name, content in files.items()})
    first = open_dataset(tmp_path)
    assert not set(contents(first.train)) & set(contents(first.val))
    metadata = metadata_of(first)
    resumed = open_dataset(tmp_path, earlier=Resumed(run=metadata))
    assert (resumed.train.rows.tolist(), metadata_of(resumed)) == (first.train.rows.tolist(), metadata)
    for saved in (metadata, for_export(metadata)):
        assert scored(tmp_path, saved).rows.tolist() == first.val.rows.tolist()


@pytest.mark.parametrize("kind", ["run", "export", "long export", "no record"])
def test_a_run_with_a_validation_folder_is_never_scored_on_its_training_images(tmp_path, kind, monkeypatch):
    first = open_dataset(write(tmp_path, FILES))
    metadata = metadata_of(first)
    monkeypatch.setattr(record, "MOST_EXPORTED", 2 if kind == "long export" else 100)
    metadata = {"run": metadata, "no record": {"classes": list(PETS)}}.get(kind, for_export(metadata))
    assert contents(scored(tmp_path, metadata)) == contents(first.val)
    with pytest.raises(FastbinError, match="--split all"):
        scored(tmp_path / "train", metadata)
    shutil.copy(tmp_path / "train/cat/000.png", tmp_path / "val/cat/copy.png")
    if kind == "long export":
        assert len(json.dumps(metadata)) < 200
        with pytest.raises(FastbinError, match="only the images that it was validated on"):
            scored(tmp_path, metadata)
    else:
        assert contents(scored(tmp_path, metadata)) == contents(first.val)


def test_names_in_a_validation_folder_are_not_those_of_training_images(tmp_path):
    metadata = metadata_of(open_dataset(write(tmp_path, FILES)))
    assert len(scored(write(tmp_path, class_files("val/", PETS, 10, blue=2)), metadata)) == 20


def test_images_converted_to_another_format_are_still_known(tmp_path):
    first = open_dataset(write(tmp_path, class_files("", PETS, 20)))
    metadata, held = metadata_of(first), first.val.rows.tolist()
    for file in list(tmp_path.glob("*/*")):
        Image.open(file).save(file.with_suffix(".jpg"), comment=file.name)
        file.unlink()
    assert open_dataset(tmp_path, held_out=0.5, earlier={"run": metadata}).val.rows.tolist() == held


def test_training_without_labels_counts_as_training(tmp_path):
    write(tmp_path / "flat", {name.replace("/", "-"): content for name, content in class_files("", PETS, 5).items()})
    backbone = open_dataset(tmp_path / "flat", need_labels=False).split_metadata
    dataset = open_dataset(write(tmp_path / "sorted", class_files("", PETS, 6)), held_out=0.5, earlier={"b": backbone})
    assert [dataset.val.name(index)[-7:] for index in range(len(dataset.val))] == ["005.png"] * 2


def test_format_one_resumes_on_its_training_images_and_validates_without_their_copies(tmp_path):
    files = class_files("", PETS, 30)
    write(tmp_path, files | {name.replace(".", "b."): files[name] for name in list(files)[:30]})
    train, held = open_dataset(tmp_path, default_held_out=0).train.hold_out(0.1)
    unseen = sorted(set(contents(held)) - set(contents(train)))
    assert 0 < len(unseen) < len(held)
    old = metadata = in_format_one(train, held)
    for _ in range(2):
        resumed = open_dataset(tmp_path, earlier=Resumed(run=metadata))
        metadata = metadata_of(resumed)
        assert (resumed.train.rows.tolist(), metadata["held_out"]) == (train.rows.tolist(), old["held_out"])
        assert sorted(set(contents(resumed.val))) == unseen
    old_export = old | {IMAGE_RECORD: old[IMAGE_RECORD] | {"trained_on": ""}}
    for saved in (old, old_export, for_export(old)):
        assert sorted(set(contents(scored(tmp_path, saved)))) == unseen


def test_checksums_stay_those_that_saved_records_hold(tmp_path):
    stored = {"cat/é.jpg": b"small", "cat/packed.jpg": bytes(range(256)) * 99, "dog/blank.bmp": bytes(30_000)}
    marks = record.marks_of(open_dataset(write(tmp_path, stored), default_held_out=0).train)
    assert (marks[:, :2] % 10**6).tolist() == [[290818, 167566], [460256, 357719], [181884, 858271]]


def test_a_checkpoint_without_a_record_keeps_training_on_its_copies(tmp_path):
    write(tmp_path, FILES | {"val/cat/copy.png": FILES["train/cat/004.png"]})
    resumed = open_dataset(tmp_path, earlier=Resumed(run={}))
    assert (len(resumed.train), len(resumed.val)) == (20, 6)


def test_a_large_folder_is_read_once_and_a_limited_one_only_in_part(tmp_path, monkeypatch):
    reads, checksum = [], FileImages.checksum
    monkeypatch.setattr(FileImages, "checksum", lambda *given: reads.append(1) or checksum(*given))
    monkeypatch.setattr(survey, "WORTH_CACHING", 1)

    def count_reads(**options):
        reads.clear()
        open_dataset(tmp_path, **options)
        return len(reads)

    write(tmp_path, FILES)
    assert (count_reads(limit=4), count_reads(), count_reads()) == (4 + 6, 20, 0)
    write(tmp_path, {"train/cat/000.png": marked(99)})
    assert count_reads() == 20


def test_a_folder_named_test_is_scored_whole_but_for_trained_images(tmp_path):
    metadata = metadata_of(open_dataset(write(tmp_path, FILES)))
    copies = {"test/cat/trained.png": FILES["train/cat/000.png"], "test/cat/validated.png": FILES["val/cat/000.png"]}
    write(tmp_path, class_files("test/", PETS, 5, blue=2) | copies)
    assert len(scored(tmp_path / "test", metadata)) == 11
    assert len(open_dataset(tmp_path / "test", scoring=True).val) == 12
    assert len(open_dataset(tmp_path / "test", scoring=True, held_out=0.2).val) == 2


@pytest.mark.parametrize("history", ["held out", "began with copies", "fitted elsewhere", "resumed"])
def test_a_long_export_is_scored_on_the_validation_folder_after_any_run(tmp_path, history, monkeypatch):
    monkeypatch.setattr(record, "MOST_EXPORTED", 2)
    data = write(tmp_path / "data", FILES | {"val/cat/copy.png": FILES["train/cat/004.png"]})
    other = write(tmp_path / "other", class_files("", {"a": 1, "b": 2}, 4))
    if history == "held out":
        last = open_dataset(data, held_out=0.2)
    elif history == "began with copies":
        last = open_dataset(data, earlier={"without a record": {"classes": list(PETS)}})
    else:
        last = open_dataset(other, earlier={"run": metadata_of(open_dataset(data))})
    if history == "resumed":
        last = open_dataset(other, earlier=Resumed(run=metadata_of(last)))
    for metadata in (metadata_of(last), for_export(metadata_of(last))):
        assert len(scored(data, metadata)) == (6 if history == "began with copies" else 7)


def test_a_long_export_forgets_a_validation_folder_that_a_later_run_trained_on(tmp_path, monkeypatch):
    monkeypatch.setattr(record, "MOST_EXPORTED", 2)
    first = metadata_of(open_dataset(write(tmp_path, FILES)))
    later = open_dataset(tmp_path / "val", earlier={"run": first})
    assert contents(scored(tmp_path, for_export(metadata_of(later)))) == contents(later.val)


def test_a_checkpoint_whose_val_is_its_train_resumes_once_val_is_replaced(tmp_path):
    write(tmp_path, class_files("train/", PETS, 10) | class_files("val/", PETS, 10, blue=0))
    with pytest.raises(FastbinError, match=r"Cannot resume run: it trained on every validation image.*Put new images"):
        open_dataset(tmp_path, earlier=Resumed(run={}))
    resumed = open_dataset(write(tmp_path, FILES), earlier=Resumed(run={}))
    assert (len(resumed.train), len(resumed.val)) == (20, 6)
