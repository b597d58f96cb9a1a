"""16-bit files are read on one scale for the whole data set."""

import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from fastbin.data import Augmentation, Preprocessing, open_dataset, read_image
from fastbin.data.bit_depth import bit_depth_to_train
from fastbin.errors import FastbinError
from tests.data.image_sets import encoded, evaluation, joined, tarred, training, write


def grey(value, side=16, format="PNG"):
    return encoded(Image.fromarray(np.full((side, side), value, np.uint16)), format)


def colour_png(pixel, side=16):
    """Pillow cannot write 16 bits with several channels."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", side, side, 16, {2: 4, 3: 2, 4: 6}[len(pixel)], 0, 0, 0)
    rows = (b"\0" + np.array(pixel * side, ">u2").tobytes()) * side
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
@pytest.mark.parametrize(("side", "packed"), [(16, False), (100, True)])
def test_every_path_to_the_pixels_uses_the_scale_of_the_brightest_image(tmp_path, bits, side, packed):
    levels = {"train/a/0.png": 20, "train/b/0.png": 40, "val/a/0.png": 30, "val/b/0.png": 250}
    files = {name: grey(level << (bits - 8), side) for name, level in levels.items()}
    dataset = open_dataset(write(tmp_path, {"set.tar": tarred(files)} if packed else files), cache_size=50)
    preprocessing = dataset.preprocessing(16)
    assert Preprocessing.from_json(preprocessing.to_json()).bit_depth == bits
    assert joined(evaluation(dataset.val, preprocessing), "images")[:, 0, 8, 8].tolist() == [30, 250]
    for augmentation in (Augmentation(), Augmentation(area=(0.5, 1))):
        assert joined(training(dataset.train, augmentation, preprocessing), "images").unique().tolist() == [20, 40]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (grey(1600, format="TIFF"), [100] * 3),
        (colour_png([1600, 3200, 48]), [100, 200, 3]),
        (colour_png([1600, 3200, 48, 65535]), [100, 200, 3]),
        (colour_png([1600, 65535]), [100] * 3),
        (colour_png([1600, 0]), [255] * 3),
    ],
)
def test_colour_and_alpha_keep_their_lower_bits(content, expected):
    assert read_image(content, bit_depth=12)[:, 0, 0].tolist() == expected


def test_a_hot_pixel_does_not_darken_the_rest(tmp_path):
    pixels = np.full((16, 16), 4000, np.uint16)
    pixels[0, 0] = 65535
    write(tmp_path, {"a/0.png": encoded(Image.fromarray(pixels)), "b/0.png": grey(100)})
    assert open_dataset(tmp_path, default_held_out=0).bit_depth == 12


@pytest.mark.parametrize(
    ("content", "bit_depth", "message"),
    [
        (grey(4000), None, "only 12 of its 16 bits"),
        (grey(4000), 10, "12-bit pixels"),
        (encoded(Image.fromarray(np.full((2, 2), -5, np.int32)), "TIFF"), 12, "negative"),
    ],
)
def test_a_file_that_would_go_black_or_white_is_refused(content, bit_depth, message):
    with pytest.raises(FastbinError, match=message):
        read_image(content, bit_depth=bit_depth)


def test_a_description_without_a_bit_depth_means_sixteen():
    saved = {"size": 8, "crop": 1.0, "interpolation": "bicubic", "mean": [0, 0, 0], "std": [1, 1, 1]}
    preprocessing = Preprocessing.from_json(saved)
    assert (preprocessing.bit_depth, preprocessing.to_json()) == (16, saved)
    assert Preprocessing.from_json(replace(preprocessing, bit_depth=None).to_json()).bit_depth is None


def test_fine_tuning_keeps_a_scale_that_suits_the_data():
    pairs = [(12, 11), (12, None), (None, 10), (16, 12), (10, 12)]
    assert [bit_depth_to_train(*pair) for pair in pairs] == [12, 12, 10, 12, 12]
