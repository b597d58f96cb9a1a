import multiprocessing
import os
import pickle
import random
import select
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image

from fastbin.data import Augmentation, Preprocessing, open_dataset, resized, small
from fastbin.data.prefetch import Prefetcher, job_buffer
from fastbin.data.resident import ResidentBatches
from fastbin.data.sources.base import FileImages
from fastbin.errors import FastbinError
from tests.data.image_sets import (
    LARGE,
    SMALL,
    class_files,
    encoded,
    evaluation,
    joined,
    marked,
    smooth,
    training,
    write,
)

REDS = {"a": 0, "b": 1}
CROPS = Augmentation(area=(0.2, 1.0), flip=True)
both_paths = pytest.mark.parametrize("size", [SMALL, LARGE], ids=["resident", "streamed"])


def marked_set(root, size, count=5):
    return write(root, class_files("train/", REDS, count, size) | class_files("val/", REDS, 3, size))


def textured_set(root, size, format="PNG"):
    names = [f"{split}/{name}/{number}.jpg" for split in ("train", "val") for name in REDS for number in range(7)]
    return write(root, {name: encoded(smooth(*size, seed), format) for seed, name in enumerate(names)})


@pytest.fixture
def reads(monkeypatch):
    """The image files that this process opens."""
    names, original = [], FileImages.open
    monkeypatch.setattr(FileImages, "open", lambda self, row: names.append(self.name(row)) or original(self, row))
    return names


@both_paths
def test_images_labels_and_indices_belong_together(tmp_path, device, size):
    dataset = open_dataset(marked_set(tmp_path, size), limit=6)
    batches = training(dataset.train, CROPS, batch_size=4, device=device, workers=1)
    assert isinstance(batches, ResidentBatches) == (size == SMALL)
    assert (len(batches), batches.samples) == (2, 6)
    for batch in batches.epoch(0):
        assert (batch["images"].dtype, batch["images"].device.type) == (torch.uint8, device.type)
        red, green = batch["images"].reshape(4, 3, -1)[:, :2, 0].T.tolist()
        indices = batch["indices"].tolist()
        assert red == batch["labels"].tolist() == dataset.train.labels[indices].tolist()
        assert green == [int(dataset.train.name(index)[-7:-4]) for index in indices]
        assert batches.prepare(batch)["images"].shape == (4, 3, 16, 16)


@both_paths
def test_batches_depend_only_on_seed_epoch_and_position(tmp_path, size):
    split = open_dataset(textured_set(tmp_path, size)).train
    states = torch.get_rng_state(), pickle.dumps((np.random.get_state(), random.getstate()))
    whole = joined(training(split, CROPS, batch_size=4), "images", epoch=2)
    with_workers = training(split, CROPS, batch_size=4, workers=2)
    next(with_workers.epoch(0))  # an abandoned epoch leaves nothing behind
    assert torch.equal(joined(with_workers, "images", epoch=2, start=1), whole[4:])
    assert not list(with_workers.epoch(2, start=4))
    assert not torch.equal(joined(with_workers, "images", epoch=3), whole)
    assert not torch.equal(joined(training(split, CROPS, batch_size=4, seed=1), "images", epoch=2), whole)
    ranks = [training(split, CROPS, batch_size=4, rank=rank, world_size=2).epoch(2) for rank in range(2)]
    assert torch.equal(torch.cat([batch["images"] for step in zip(*ranks, strict=True) for batch in step]), whole)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert pickle.dumps((np.random.get_state(), random.getstate())) == states[1]


@both_paths
def test_views_are_independent_and_come_one_after_the_other(tmp_path, size):
    two = Augmentation(area=(0.2, 0.6), views=2)
    for make_set, alike in ((marked_set, True), (textured_set, False)):
        batches = training(open_dataset(make_set(tmp_path / str(alike), size)).train, two)
        first, second = batches.prepare(next(batches.epoch(0)))["images"].chunk(2)
        assert ((first - second).abs().flatten(1).amax(1) < 1e-4).tolist() == [alike] * 8


@both_paths
@pytest.mark.parametrize("preprocessing", [Preprocessing(16, 1.0), Preprocessing(8, 1.0), Preprocessing(24, 0.8)])
def test_evaluation_equals_reading_each_file_also_with_mixed_sizes(tmp_path, size, preprocessing):
    write(textured_set(tmp_path, size), {"val/b/odd.jpg": encoded(smooth(333, 150), "JPEG")})
    split = open_dataset(tmp_path).val
    ranks = [evaluation(split, preprocessing, batch_size=6, rank=rank, world_size=2) for rank in range(2)]
    images = torch.cat([batches.prepare(batch)["images"] for batches in ranks for batch in batches.epoch(0)])
    torch.testing.assert_close(images, torch.stack([preprocessing.read(split.name(i)) for i in range(15)]))


def test_one_odd_size_among_small_images_still_trains(tmp_path):
    split = open_dataset(write(marked_set(tmp_path, SMALL), {"train/b/odd.png": marked(1, 99, (40, 9))})).train
    for augmentation in (CROPS, Augmentation(shift=1)):
        assert 99 in joined(training(split, augmentation), "images")


def test_defaults_suit_the_images(tmp_path):
    tiny, large = (open_dataset(marked_set(tmp_path / str(size), size)) for size in ((32, 32), LARGE))
    assert (tiny.preprocessing(), tiny.augmentation(32)) == (
        Preprocessing(32, 1.0),
        Augmentation(shift=4, flip=True),
    )
    assert (large.preprocessing(), large.augmentation(224).area) == (Preprocessing(224, 0.875), (0.08, 1.0))
    assert tiny.preprocessing(16).size == 16


def test_a_set_smaller_than_a_batch_is_one_smaller_batch(tmp_path, caplog):
    batches = training(open_dataset(marked_set(tmp_path, SMALL)).train, batch_size=256)
    assert sorted(joined(batches, "indices").tolist()) == list(range(10))
    assert "a batch holds 10" in caplog.text


@both_paths
def test_unreadable_training_images_are_skipped_named_and_counted_up_to_a_hundredth(tmp_path, caplog, size):
    write(marked_set(tmp_path, size, count=50), {"train/a/007.png": b"rubbish"})
    batches = training(open_dataset(tmp_path).train, batch_size=20, workers=1)
    for epoch in range(2):
        for batch in batches.epoch(epoch):
            assert len(set(batch["indices"].tolist()) - {7}) == 20
            red, green = batch["images"][:, :2, 0, 0].long().T
            assert torch.equal(red, batch["labels"])
            assert torch.equal(50 * red + green, batch["indices"])
    assert len(batches.skipped) == caplog.text.count("a/007.png") == 1
    (tmp_path / "train/b/gone.png").symlink_to(tmp_path / "nowhere")
    with pytest.raises(FastbinError, match="More than 1% of the 101 training images"):
        list(training(open_dataset(tmp_path).train).epoch(0))


def test_a_set_with_no_readable_image_ends_at_once(tmp_path):
    dataset = open_dataset(write(tmp_path, dict.fromkeys(class_files("", REDS, 4), b"")))
    with pytest.raises(FastbinError, match="More than 1%"):
        next(training(dataset.train).epoch(0))


def _run_an_epoch(rank, root):
    dist.init_process_group("gloo", store=dist.FileStore(str(root / "store"), 2), rank=rank, world_size=2)
    batches = training(open_dataset(root).train, batch_size=20, rank=rank, world_size=2)
    with pytest.raises(FastbinError, match="More than 1%"):
        list(batches.epoch(0))
    dist.destroy_process_group()


def test_the_limit_on_unreadable_images_counts_all_ranks_together(tmp_path):
    split = open_dataset(marked_set(tmp_path, LARGE, count=50)).train
    for index in training(split, batch_size=20).order.batches(0)[0][[0, -1]]:  # one for each rank
        os.truncate(split.name(index), 0)
    torch.multiprocessing.start_processes(_run_an_epoch, (tmp_path,), nprocs=2, start_method="fork")


@both_paths
def test_an_unreadable_validation_image_is_a_short_error(tmp_path, size):
    write(marked_set(tmp_path, size), {"val/b/bad.png": marked(1, size=size)[:50]})
    with pytest.raises(FastbinError, match=r"^Cannot read .*val/b/bad\.png.*Repair or remove it"):
        list(evaluation(open_dataset(tmp_path).val, workers=1).epoch(0))


@both_paths
def test_an_oversized_training_image_is_refused_not_skipped(tmp_path, monkeypatch, size):
    monkeypatch.setattr("fastbin.data.images.MAX_PIXELS", 20_000)
    write(marked_set(tmp_path, size, count=60), {"train/a/001.png": marked(0, size=(200, 200))})
    with pytest.raises(FastbinError, match=r"^\S+001\.png has more than the limit"):
        list(training(open_dataset(tmp_path).train, workers=1).epoch(0))


def test_workers_last_across_epochs_outside_the_group_that_ctrl_c_signals():
    prefetch = Prefetcher(lambda job: {"ids": (os.getpid(), os.getpgrp())}, torch.device("cpu"), workers=1)
    (first,), (second,) = prefetch([0]), prefetch([0])
    assert first == second
    assert first["ids"][1] != os.getpgrp()


def test_workers_let_go_of_a_killed_parents_files(monkeypatch):
    def run_and_be_killed():
        prefetch = Prefetcher(lambda job: {}, torch.device("cpu"), workers=2)
        list(prefetch(range(2)))
        os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr("torch.utils.data._utils.worker.MP_STATUS_CHECK_INTERVAL", 60)
    closed_by_all, inherited = os.pipe()
    parent = multiprocessing.get_context("fork").Process(target=run_and_be_killed)
    parent.start()
    os.close(inherited)
    assert select.select([closed_by_all], [], [], 30)[0]
    parent.join()
    assert parent.exitcode == -signal.SIGKILL
    os.close(closed_by_all)


@pytest.mark.parametrize("workers", [0, 1, 2])
def test_reused_buffers_never_show_through_in_earlier_batches(device, workers):
    def load(job):
        buffer = job_buffer(4).fill_(job)
        return {"value": buffer, "place": (os.getpid(), buffer.data_ptr())}

    batches = list(Prefetcher(load, device, workers)(range(40)))
    assert [batch["value"].tolist() for batch in batches] == [[job] * 4 for job in range(40)]
    assert not workers or len({batch["place"] for batch in batches}) == 3 * workers


def test_a_limit_decodes_only_its_images(tmp_path, reads, monkeypatch):
    monkeypatch.setattr(small, "WORTH_CACHING", 1)
    split = open_dataset(marked_set(tmp_path, SMALL, count=20), limit=4).train
    training(split)
    assert set(reads) == {split.name(index) for index in range(4)}


def test_small_folders_are_decoded_once_until_they_change(tmp_path, cache, reads, monkeypatch):
    monkeypatch.setattr(small, "WORTH_CACHING", 1)
    monkeypatch.setattr("fastbin.data.splits.PROBED_IMAGES", 1)

    def greens(**options):
        reads.clear()
        return joined(evaluation(open_dataset(tmp_path, **options).train), "images")[:, 1, 0, 0].tolist()

    marked_set(tmp_path, SMALL)
    assert greens() == greens() == [0, 1, 2, 3, 4] * 2
    assert len(reads) == 1
    assert (len(greens(limit=4)), len(reads)) == (4, 1)
    write(tmp_path, {"train/b/004.png": marked(1, 77)})
    assert greens()[-1] == 77
    (file,) = cache.iterdir()
    os.truncate(file, 100)
    assert greens()[-1] == 77
    monkeypatch.setenv("FASTBIN_CACHE", str(file / "cannot be made"))
    assert greens()[-1] == 77


def test_the_resized_cache_is_used_and_notices_changes(tmp_path, cache, reads, monkeypatch):
    monkeypatch.setattr("fastbin.data.prefetch.default_workers", lambda: 0)
    original = open_dataset(textured_set(tmp_path, (300, 200), "JPEG"))
    cached = open_dataset(tmp_path, cache_size=100)
    expected = joined(evaluation(original.train), "images")
    reads.clear()
    images = joined(evaluation(pickle.loads(pickle.dumps(cached.train))), "images")
    assert not reads
    assert (images.float() - expected).abs().mean() < 2
    with cached.train.source.open(0) as image, cached.val.source.open(0) as untouched:
        assert (image.size, untouched.size) == ((150, 100), (300, 200))
    with monkeypatch.context() as patch:
        patch.delattr(resized, "_build")
        open_dataset(tmp_path, cache_size=100)
    write(tmp_path, {"train/a/0.jpg": encoded(Image.new("RGB", (300, 200), "white")), "train/a/1.jpg": b""})
    changed = open_dataset(tmp_path, cache_size=100).train
    assert (joined(evaluation(changed.take([0])), "images") == 255).all()
    with pytest.raises(FastbinError, match=r"train/a/1\.jpg"):
        list(evaluation(changed).epoch(0))
    assert len(list(cache.glob("*.pack"))) == 1
    assert torch.equal(joined(evaluation(cached.train), "images"), images)  # a running job keeps its copy
