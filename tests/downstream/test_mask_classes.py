"""Masks and classes.txt as people make them."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from fastbin.data.dense import VOID, open_segmentation
from fastbin.errors import FastbinError
from tests.downstream.layouts import write_dense


def opened(root, train, val=None, listing=None):
    write_dense(root, "masks", {"train": [np.array(train)], "val": [np.array(train if val is None else val)]})
    if listing is not None:
        (root / "classes.txt").write_bytes(listing.encode())
    return open_segmentation(root)


def row(*values):
    return np.array([values], np.uint8 if max(values) < 256 else np.uint16)


def discs(*values):
    mask = Image.new("L", (200, 200))
    for ring, value in enumerate(values):
        ImageDraw.Draw(mask).ellipse((30 + 35 * ring,) * 2 + (170 - 35 * ring,) * 2, fill=value)
    return mask


@pytest.mark.parametrize(
    ("values", "classes"),
    [
        ((0, 255), [0, 1]),
        ((0, 128, 255), [0, 1, 2]),
        ((0, 1, 255), [0, 1, VOID]),
        ((0, 7, 26, 255), [0, 1, 2, VOID]),
        ((254, 255, 256), [0, 1, 2]),
    ],
)
@pytest.mark.parametrize("listed", [False, True])
def test_white_is_void_only_beside_counted_classes(tmp_path, values, classes, listed):
    listing = "".join(f"{value} v{value}\n" for value, label in zip(values, classes, strict=True) if label != VOID)
    assert opened(tmp_path, row(*values), listing=listing if listed else None).val[0]()[1].tolist() == [classes]


def test_one_bit_masks_agree_with_black_and_white_ones(tmp_path):
    assert opened(tmp_path, row(0, 255), np.array([[True, False]])).val[0]()[1].tolist() == [[1, 0]]


def test_masks_that_disagree_on_the_objects_value_are_refused(tmp_path):
    with pytest.raises(FastbinError, match="may be the object or void"):
        opened(tmp_path, row(0, 255), row(0, 1))


@pytest.mark.parametrize("side", [16, 100, 400])
@pytest.mark.parametrize("method", ["BILINEAR", "BICUBIC", "LANCZOS"])
def test_resized_edges_make_no_classes(tmp_path, side, method):
    def resized(mask):
        return np.array(mask.resize((side, side), Image.Resampling[method]))

    dataset = opened(tmp_path, resized(discs(255)), listing="road\ncar\n" if side == 100 else None)
    assert len(dataset.classes) == 2
    assert np.array_equal(dataset.val[0]()[1], resized(discs(255)) > 127)
    with pytest.raises(FastbinError, match="nearest-neighbour"):
        opened(tmp_path, resized(discs(7, 26) if side > 16 else discs(100)))


def test_blends_that_pass_for_other_classes_are_refused(tmp_path):
    patches = Image.fromarray(np.random.default_rng(0).integers(0, 8, (6, 6), np.uint8)).resize((96, 96), 0)
    assert len(opened(tmp_path, patches.resize((70, 70), Image.Resampling.NEAREST)).classes) == 8
    with pytest.raises(FastbinError, match="nearest-neighbour"):
        opened(tmp_path, patches.resize((70, 70), Image.Resampling.BILINEAR))


def test_thin_outlines_and_noise_are_classes(tmp_path):
    outlined = discs(2)
    ImageDraw.Draw(outlined).ellipse((30, 30, 170, 170), outline=1)
    assert opened(tmp_path, outlined).classes == ("0", "1", "2")
    assert len(opened(tmp_path, np.random.default_rng(0).integers(0, 21, (32, 32), np.uint8)).classes) == 21


@pytest.mark.parametrize(
    "listing",
    [
        "# CamVid\nsky\nroad\ncar # any vehicle\n",
        "# one\n// two\n\nsky\nroad\n#gone\ncar",
        "Classes:\r\nsky\r\n\r\nroad\r\n\r\ncar\r\n",
        "__ignore__\nsky\nroad\ncar\n",
        "id,name\n2,car\n0,sky\n1,road\n",
        "0: sky\n1: road\n2: car\n",
    ],
)
def test_only_names_count_as_lines(tmp_path, listing):
    assert opened(tmp_path, row(0, 1, 2), listing=listing).classes == ("sky", "road", "car")


def test_an_empty_line_holds_a_place_and_names_follow_grey_levels(tmp_path):
    assert opened(tmp_path, row(0, 2), listing="sky\n\ncar\n").classes == ("sky", "1", "car")
    dataset = opened(tmp_path, row(255, 0, 128), listing="sky\nroad\ncar\n")
    assert (dataset.classes, dataset.val[0]()[1].tolist()) == (("sky", "road", "car"), [[2, 0, 1]])
    with pytest.raises(FastbinError, match="2 names for the grey levels"):
        opened(tmp_path, row(255, 0, 128), listing="sky\nroad\n")


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("% made in MATLAB\nsky\nroad\ncar", "sky road car"),
        ("List of my classes\nsky\nroad\ncar", "sky road car"),
        ("road,1\ncar,2\nsky,0", "sky road car"),
        ("road: 1\ncar: 2\nsky: 0", "sky road car"),
        ("other classes\nroad\ncar", "other classes road car"),
        ("zone 2\nzone 1\nzone 0", "zone 2 zone 1 zone 0"),
    ],
)
def test_titles_and_values_after_the_names_shift_no_name(tmp_path, text, names):
    mask = np.arange(3, dtype=np.uint8).repeat(12).reshape(6, 6)
    write_dense(tmp_path, "masks", {"train": [mask], "val": [mask]})
    (tmp_path / "classes.txt").write_text(text)
    assert " ".join(open_segmentation(tmp_path).classes) == names
