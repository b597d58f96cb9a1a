"""No run is validated on an image that its starting point or its teacher trained on."""

import io
from dataclasses import replace

import pytest
import torch
from PIL import Image

import fastbin
from fastbin.data import open_dataset
from fastbin.errors import FastbinError
from fastbin.models.files.model_file import IMAGE_RECORD
from fastbin.recipes import ssql_cifar
from fastbin.tasks.pretraining import Pretraining, PretrainingConfig
from fastbin.training.classification import Classification, ClassificationConfig
from tests.data.image_sets import class_files, encoded, marked, write

TINY = {"model": "resnet20_cifar", "width": 0.25, "batch_size": 8, "workers": 0, "max_steps": 1}


def colours(split):
    """Tells the images apart, whatever has happened to their files."""
    return {Image.open(split.name(index)).getpixel((0, 0)) for index in range(len(split))}


def added(data):
    write(data, {f"a/!{number}.png": marked(1, number) for number in range(15)})


def removed(data):
    for number in range(0, 30, 4):
        (data / f"a/{number:03}.png").unlink()


def renumbered(data):
    write(data, {f"{file.parent.name}/{29 - int(file.stem):03}.png": file.read_bytes() for file in data.glob("*/*")})


def saved_again(data):
    images = {file: Image.open(io.BytesIO(file.read_bytes())) for file in data.glob("*/*")}
    write(data, {file: encoded(image, compress_level=0) for file, image in images.items()})
    added(data)


def moved_to_val(data):
    for file in sorted(data.glob("*/*")):
        write(data, {f"{'val' if int(file.stem) < 20 else 'train'}/{file.parent.name}/{file.name}": file.read_bytes()})
        file.unlink()


@pytest.fixture
def data(tmp_path):
    return write(tmp_path / "data", class_files("", {"a": 0, "b": 200}, 30))


@pytest.fixture
def old(data, tmp_path):
    task = Classification(ClassificationConfig(**TINY, data=str(data), output=tmp_path / "old"))
    task.train()
    task.trained_on, task.held = colours(task.dataset.train), colours(task.dataset.val)
    return task


def after(old, name="new", source="model", **settings):
    return replace(old.config, output=old.config.output.with_name(name), **{source: str(old.config.output)}, **settings)


def forget_the_record(run):
    """Makes the run one that has only a digest of its held-out names."""
    model, checkpoint = fastbin.load(run), torch.load(run / "checkpoint.pt")
    del model.metadata[IMAGE_RECORD], checkpoint["position"]["metadata"][IMAGE_RECORD]
    fastbin.save(model, run / "model.safetensors")
    torch.save(checkpoint, run / "checkpoint.pt")


@pytest.mark.parametrize("change", [added, removed, renumbered, saved_again, moved_to_val])
def test_a_changed_folder_validates_only_on_unseen_images(old, data, change):
    change(data)
    for source in ("model", "teacher"):
        held = colours(Classification(after(old, source=source)).dataset.val)
        assert held & old.held
        assert not held & old.trained_on


def test_new_images_and_new_classes_fill_up_the_held_out_share(old, data):
    write(data, {f"a/!{number}.png": marked(1, number) for number in range(10)} | class_files("", {"c": 90}, 20))
    val = Classification(after(old)).dataset.val
    assert val.labels.bincount().tolist() == [4, 3, 2]
    assert colours(val) >= old.held


def test_a_later_run_resumes_on_its_split_and_passes_on_what_the_first_trained_on(old, data):
    away = {file: file.read_bytes() for file in sorted(data.glob("a/*"))[::2]}
    for file in away:
        file.unlink()
    added(data)
    second = Classification(after(old))
    second.train()
    resumed = Classification(replace(second.config, resume=True, max_steps=2))
    assert resumed.train().metrics["step"] == 2
    assert resumed.dataset.split_metadata == second.dataset.split_metadata
    trained_on = old.trained_on | colours(second.dataset.train)
    write(data, away)
    assert not colours(Classification(after(second, "third", held_out=0.5)).dataset.val) & trained_on


def test_a_run_resumes_after_a_file_is_mended(old, data):
    write(data, {old.dataset.val.name(0): marked(7), old.dataset.train.name(0): marked(8)})
    assert Classification(replace(old.config, resume=True, max_steps=2)).train().metrics["step"] == 2


def test_a_folder_with_nothing_unseen_is_refused(old, data):
    for index in range(len(old.dataset.val)):
        (data / old.dataset.val.name(index)).unlink()
    with pytest.raises(FastbinError, match="old trained on every image"):
        Classification(after(old))


def test_pretraining_records_its_images_too(data, tmp_path):
    config = PretrainingConfig(**TINY, data=str(data), output=tmp_path / "run", scheme="float", head_width=8)
    trained_on = colours(Pretraining(config).dataset.train)
    ssql_cifar.main(config)
    added(data)
    tuned = Classification(ClassificationConfig(model=str(config.output), data=str(data)))
    assert not colours(tuned.dataset.val) & trained_on


def test_a_run_without_a_record_keeps_its_split_and_refuses_a_changed_folder(old, data):
    forget_the_record(old.config.output)
    assert colours(Classification(after(old, held_out=0.3)).dataset.val) == old.held
    write(data, {"a/!.png": marked(1)})
    with pytest.raises(FastbinError, match="does not list its training images"):
        Classification(after(old))
    (data / "a/!.png").unlink()
    resumed = Classification(replace(old.config, resume=True))
    resumed.train()
    assert colours(resumed.dataset.val) == old.held
    added(data)
    assert not colours(Classification(after(old)).dataset.val) & old.trained_on


def test_small_png_files_have_distinct_checksums(tmp_path):
    files = {f"{red % 2}/{red}-{green}.png": marked(red, green, (1, 1)) for red in range(40) for green in range(40)}
    source = open_dataset(write(tmp_path, files)).train.source
    assert len(set(map(source.checksum, range(len(files))))) == len(files)


def test_images_without_files_are_recognised_too():
    digits = open_dataset("digits", held_out=0.2)
    earlier = {"run": digits.split_metadata}
    assert open_dataset("digits", held_out=0.5, earlier=earlier).val.digest() == digits.val.digest()


def test_an_export_tells_uncompressed_images_apart_whose_middles_are_blank(tmp_path):
    for number in range(40):
        image = Image.new("RGB", (200, 200), "white")
        image.putpixel((0, 0), (number // 2 * 2 if number < 20 else number, 0, 0))  # class a holds each image twice
        (tmp_path / "data" / "ab"[number // 20]).mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / "data" / "ab"[number // 20] / f"{number}.bmp")
    first = open_dataset(str(tmp_path / "data"))
    model = fastbin.create_model("resnet20_cifar", scheme="irnet", width=0.25)
    fastbin.export(model, tmp_path / "packed.safetensors", first.split_metadata)
    earlier = {"export": fastbin.load(tmp_path / "packed.safetensors").metadata}
    again = open_dataset(str(tmp_path / "data"), earlier=earlier, scoring=True)
    assert again.val.rows.tolist() == first.val.rows.tolist()


def test_more_images_than_a_record_holds_are_refused_before_training(data, monkeypatch):
    monkeypatch.setattr("fastbin.data.held_out.MOST_IMAGES", 59)
    with pytest.raises(FastbinError, match="val folder"):
        open_dataset(str(data))
