import contextlib
import json
import struct
import zlib

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageOps
from torchvision import transforms

from fastbin.data import Preprocessing, read_image
from fastbin.data.images import UnreadableImageError, opened, to_pixels, upright_size
from fastbin.errors import FastbinError
from tests.data.image_sets import encoded, smooth

COLOUR = smooth()
GREY = COLOUR.convert("L")


def distance(pixels, image):
    return (pixels.float() - to_pixels(image.convert("RGB")).float()).abs().mean()


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def png_claiming(width, height):
    content = bytearray(encoded(COLOUR))
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


SIXTEEN_BIT = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
FILES = {
    "grey": (encoded(GREY), GREY, 0),
    "grey JPEG": (encoded(GREY, "JPEG", quality=98), GREY, 1),
    "CMYK JPEG": (encoded(COLOUR.convert("CMYK"), "JPEG", quality=98), COLOUR, 1),
    "progressive": (encoded(COLOUR, "JPEG", quality=98, subsampling=0, progressive=True), COLOUR, 1.5),
    "palette": (encoded(COLOUR.quantize()), COLOUR.quantize(), 0),
    "opaque alpha": (encoded(COLOUR.convert("RGBA")), COLOUR, 0),
    "grey alpha": (encoded(GREY.convert("LA")), GREY, 0),
    "1-bit": (encoded(GREY.convert("1")), GREY.convert("1"), 0),
    "16-bit PNG": (encoded(SIXTEEN_BIT), GREY, 0),
    "16-bit TIFF": (encoded(SIXTEEN_BIT, "TIFF"), GREY, 0),
    "16-bit PGM": (encoded(SIXTEEN_BIT, "PPM"), GREY, 0),
    "WebP": (encoded(COLOUR, "WEBP", lossless=True), COLOUR, 0),
    "BMP": (encoded(COLOUR, "BMP"), COLOUR, 0),
    "GIF": (encoded(GREY, "GIF"), GREY, 0),
    "damaged EXIF": (encoded(GREY, "JPEG", quality=98, exif=b"Exif\0\0rubbish"), GREY, 1),
}


@pytest.mark.parametrize("kind", FILES)
def test_any_ordinary_image_is_read_by_content_not_by_name(tmp_path, kind):
    content, expected, loss = FILES[kind]
    (tmp_path / "a.JPEG").write_bytes(content)
    pixels = read_image(tmp_path / "a.JPEG")
    assert (pixels.dtype, pixels.shape) == (torch.uint8, (3, 32, 48))
    assert distance(pixels, expected) <= loss


def test_transparent_pixels_are_white_whatever_colour_they_hide():
    palette = Image.new("P", (4, 4), 0)
    for content in (encoded(Image.new("RGBA", (4, 4), (9, 0, 0, 0))), encoded(palette, transparency=0)):
        assert (read_image(content) == 255).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(format, orientation):
    tagged = COLOUR.copy()
    tagged.info["exif"] = exif(orientation).tobytes()
    upright = ImageOps.exif_transpose(tagged)
    content = encoded(COLOUR, format, exif=exif(orientation))
    assert distance(read_image(content), upright) < 6
    with opened(content) as image:
        assert upright_size(image) == (upright.height, upright.width)


@pytest.mark.parametrize("side", [9_000, 13_000, 60_000])
def test_too_many_pixels_are_refused_by_name_before_decoding(tmp_path, side, recwarn):
    (tmp_path / "huge.png").write_bytes(png_claiming(side, side))
    with pytest.raises(FastbinError, match=r"huge\.png has more than the limit of 80,000,000") as raised:
        read_image(tmp_path / "huge.png")
    assert not isinstance(raised.value, UnreadableImageError)
    assert not recwarn


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"<html>",
        encoded(COLOUR, "JPEG")[:-60],
        encoded(COLOUR, "EPS"),
        encoded(GREY.convert("F"), "TIFF"),
    ],
    ids=["empty", "text", "cut short", "PostScript", "float"],
)
def test_unreadable_files_are_named(tmp_path, content):
    (tmp_path / "bad.jpg").write_bytes(content)
    with pytest.raises(UnreadableImageError, match=r"bad\.jpg"):
        read_image(tmp_path / "bad.jpg")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "GIF", "BMP", "AVIF"])
def test_damage_gives_pixels_or_a_clear_error(format):
    clean, random = encoded(COLOUR, format, exif=exif(6)), np.random.default_rng(0)
    for _ in range(60):
        damaged = np.frombuffer(clean, np.uint8).copy()
        damaged[random.integers(min(len(clean), 400), size=2)] = random.integers(256, size=2)
        with contextlib.suppress(FastbinError):
            assert read_image(damaged.tobytes()).shape[0] == 3


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(83, 61), (40, 97), (20, 20), (900, 700)])
def test_preprocessing_is_torchvisions_resize_and_centre_crop(interpolation, size):
    content = encoded(smooth(*size), "JPEG", quality=95)
    preprocessing = Preprocessing(32, 0.875, interpolation, (0.1, 0.2, 0.3), (1.0, 0.5, 2.0))
    steps = [transforms.Resize(36, transforms.InterpolationMode(interpolation)), transforms.CenterCrop(32)]
    with opened(content) as image:
        expected = transforms.Compose([*steps, transforms.ToTensor()])(image)
    mean, std = torch.tensor([preprocessing.mean, preprocessing.std])[..., None, None]
    assert (preprocessing.read(content) * std + mean - expected).abs().max() < 4 / 255


def test_a_very_thin_image_is_not_enlarged_whole(monkeypatch):
    resize, sizes = Preprocessing.resize, []
    monkeypatch.setattr(Preprocessing, "resize", lambda *given: sizes.append(given[2:]) or resize(*given))
    assert Preprocessing(32).read(encoded(Image.new("RGB", (1, 5000)))).shape == (3, 32, 32)
    assert sizes == [(8 * 36, 36)]


def test_preprocessing_comes_from_the_model_and_survives_json():
    model = timm.create_model("test_vit")
    listed = Preprocessing.for_model(model)
    assert (listed.size, listed.mean) == (160, (0.5, 0.5, 0.5))
    saved = Preprocessing(24, 1.0, "bilinear")
    model.metadata = {"preprocessing": json.loads(json.dumps(saved.to_json()))}
    assert Preprocessing.for_model(model) == saved
    with pytest.raises(FastbinError, match="Not a description"):
        Preprocessing.from_json({"size": 3})
