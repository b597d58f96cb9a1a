import numpy as np
import pytest
import torch
from PIL import Image

from fastbin.data.dense import VOID, open_depth, open_segmentation
from fastbin.data.dense.loading import TrainingCrop
from fastbin.errors import FastbinError
from tests.downstream.layouts import write_dense, write_nyu

MASK = np.array([[0, 7, 7], [255, 2, 0]], dtype=np.uint8)
CLASSES = [[0, 2, 2], [VOID, 1, 0]]


@pytest.fixture
def masks(tmp_path):
    return write_dense(tmp_path, "masks", {"train": [MASK], "val": [MASK]})


def test_mask_values_become_classes(masks):
    dataset = open_segmentation(masks)
    assert dataset.classes == ("0", "2", "7")
    assert dataset.val[0]()[1].tolist() == CLASSES
    assert open_segmentation(masks, void_label=7).val[0]()[1].tolist() == [[0, VOID, VOID], [2, 1, 0]]


@pytest.mark.parametrize("mode", ["P", "RGB", "RGBA", "LA", "I;16"])
def test_masks_in_any_lossless_form_read_alike(masks, mode):
    image = Image.fromarray(MASK).convert(mode)
    if mode == "P":
        image.putpalette(list(np.random.default_rng(0).integers(0, 256, 768)))
    image.save(masks / "val/masks/0.png")
    assert open_segmentation(masks).val[0]()[1].tolist() == CLASSES


def test_class_names_come_from_a_listing(masks):
    (masks / "classes.txt").write_bytes(b"\xef\xbb\xbfsky\r\nroad\r\ntraffic light\r\n\r\n")
    dataset = open_segmentation(masks)
    assert dataset.classes == ("sky", "road", "traffic light")
    with pytest.raises(FastbinError, match=r"0\.png holds the value 7"):
        dataset.val[0]()


def test_palettes_of_their_own_do_not_shuffle_the_classes(masks):
    optimised = Image.fromarray(np.array([[1, 0, 0], [3, 2, 1]], dtype=np.uint8)).convert("P")
    optimised.putpalette(np.repeat([7, 0, 2, 255], 3).tolist())
    optimised.save(masks / "val/masks/0.png")
    assert open_segmentation(masks).val[0]()[1].tolist() == CLASSES
    for split, colours in (("train", [9, 0, 0, 0, 9, 0]), ("val", [0, 9, 0, 9, 0, 0])):
        optimised.putpalette(colours * 2)
        optimised.save(masks / split / "masks/0.png")
    with pytest.raises(FastbinError, match="different palettes"):
        open_segmentation(masks)


@pytest.mark.parametrize(
    ("name", "image", "message"),
    [
        ("0.png", Image.new("RGB", (3, 2), "red"), r"0\.png must hold one number"),
        ("0.jpg", Image.new("L", (3, 2)), r"0\.jpg is a JPEG"),
        ("0.png", Image.new("L", (4, 2)), r"0\.png has 4x2 pixels"),
        ("1.png", Image.new("L", (3, 2)), r"0\.jpg has no file of the same name"),
    ],
)
def test_a_wrong_mask_is_named(masks, name, image, message):
    (masks / "val/masks/0.png").unlink()
    image.save(masks / "val/masks" / name)
    with pytest.raises(FastbinError, match=message):
        open_segmentation(masks).val[0]()


def test_depth_is_in_metres_with_zero_for_missing(tmp_path):
    millimetres = np.array([[1500, 0, 40000, 250]], dtype=np.uint16)
    metres = np.array([[1.5, np.nan, np.inf, -1]])
    dataset = open_depth(write_dense(tmp_path, "depth", {"train": [millimetres], "test": [metres]}))
    assert dataset.train[0]()[1].tolist() == [[1.5, 0, 40, 0.25]]
    assert dataset.val[0]()[1].tolist() == [[1.5, 0, 0, 0]]
    assert open_depth(tmp_path, scale=500, max_depth=10).train[0]()[1].tolist() == [[3, 0, 0, 0.5]]


def test_eight_bit_depths_are_not_taken_for_millimetres(tmp_path):
    write_dense(tmp_path, "depth", {"train": [MASK], "val": [MASK]})
    with pytest.raises(FastbinError, match="--depth-scale"):
        open_depth(tmp_path).val[0]()
    assert open_depth(tmp_path, scale=2).val[0]()[1][0].tolist() == [0, 3.5, 3.5]


def test_nyu_frames_splits_and_forty_classes(tmp_path):
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (3, 480, 640, 3), dtype=np.uint8)
    depths = random.uniform(1, 9, (3, 480, 640)).astype(np.float32)
    labels = np.zeros((3, 480, 640))
    labels[1, 0, :5] = [0, 1, 40, 41, 894]
    write_nyu(tmp_path, images, labels, depths, train=[1, 3], test=[2])

    dataset = open_segmentation(tmp_path)
    assert (len(dataset.train), len(dataset.classes), dataset.classes[39]) == (2, 40, "class 40")
    image, mask = dataset.val[0]()
    assert np.array_equal(image.permute(1, 2, 0), images[1])
    assert mask[0, :5].tolist() == [VOID, 0, 39, 0, 13]

    dataset = open_depth(tmp_path / "nyu_depth_v2_labeled.mat")
    assert np.array_equal(dataset.train[1]()[1], depths[2])
    scored = dataset.val[0]()[1]
    assert np.array_equal(scored[45:471, 41:601], depths[1, 45:471, 41:601])
    assert scored.count_nonzero() == 426 * 560

    (tmp_path / "classMapping40.mat").write_text("<html>Not found</html>")
    with pytest.raises(FastbinError, match=r"classMapping40\.mat"):
        open_segmentation(tmp_path)
    (tmp_path / "splits.mat").unlink()
    with pytest.raises(FastbinError, match=r"needs splits\.mat"):
        open_depth(tmp_path)


def test_crops_keep_image_and_mask_aligned():
    mask = torch.zeros(40, 60, dtype=torch.int16)
    mask[8:30, 10:28] = 5
    image = (mask * 50).to(torch.uint8).expand(3, -1, -1)
    for _ in range(20):
        crop = TrainingCrop(None, 48, zoom=2, mirror=True)(lambda: (image, mask))
        counted = crop["targets"] != VOID
        assert crop["images"].shape == (3, 48, 48)
        assert set(crop["targets"].unique().tolist()) <= {VOID, 0, 5}
        assert ((crop["images"][0] > 125) == (crop["targets"] == 5))[counted].float().mean() > 0.97


def test_zooming_in_brings_things_nearer_and_leaves_gaps_missing():
    depth = torch.zeros(64, 64)
    depth[16:48, 16:48] = 4
    for _ in range(10):
        crop = TrainingCrop(None, 128, zoom=2, mirror=False)(lambda: (torch.zeros(3, 64, 64).byte(), depth))
        gap, distance = crop["targets"].unique().tolist()
        side = (crop["targets"] > 0).sum().sqrt()
        assert (gap, side * distance) == (0, pytest.approx(32 * 4, rel=0.07))
