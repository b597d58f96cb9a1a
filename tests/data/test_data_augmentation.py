from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import ks_2samp
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.transforms import RandomResizedCrop

from fastbin.data import Augmentation, Preprocessing
from fastbin.data.augmentation import DeviceStage
from fastbin.data.crops import (
    DRAWS_PER_BOX,
    random_box,
    random_boxes,
    random_flips,
    random_shifts,
    resized_crops,
)
from fastbin.data.decoding import decode_random_crops
from fastbin.data.images import opened, read_image
from tests.data.image_sets import PLAIN, encoded, smooth

EVERYTHING = Augmentation(area=(0.2, 1.0), shift=2, flip=True, effects=lambda images: 1 - images, views=2)


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


@pytest.mark.parametrize(("height", "width", "area"), [(32, 32, (0.8, 1.0)), (90, 200, (0.08, 1.0))])
def test_boxes_are_distributed_as_torchvisions(height, width, area):
    image = Image.new("L", (width, height))
    theirs = torch.tensor([RandomResizedCrop.get_params(image, area, (3 / 4, 4 / 3)) for _ in range(1500)])
    ours = random_boxes(torch.rand(5000, DRAWS_PER_BOX), height, width, area)
    assert all(ks_2samp(ours[:, side], theirs[:, side]).pvalue > 0.001 for side in range(4))


@given(st.integers(1, 300), st.integers(1, 300), st.floats(0.01, 1))
def test_host_and_device_choose_the_same_boxes_within_the_image(height, width, least):
    draws = torch.rand(20, DRAWS_PER_BOX, dtype=torch.float64)
    boxes = random_boxes(draws, height, width, (least, 1.0))
    assert boxes.tolist() == [list(random_box(row, height, width, (least, 1.0))) for row in draws.tolist()]
    assert (boxes[:, :2] >= 0).all()
    assert (boxes[:, :2] + boxes[:, 2:] <= torch.tensor([height, width])).all()


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [7, 16, 40])
def test_device_crops_equal_an_antialiased_resize_even_under_autocast(interpolation, size):
    images, boxes = noise(6, 3, 24, 32), random_boxes(torch.rand(6, DRAWS_PER_BOX), 24, 32, (0.05, 1.0))
    with torch.autocast("cpu", torch.bfloat16):
        crops = resized_crops(images, boxes, size, interpolation)
    for image, crop, (top, left, tall, wide) in zip(images, crops, boxes.int().tolist(), strict=True):
        box = image[None, :, top : top + tall, left : left + wide].float()
        expected = F.interpolate(box, (size, size), mode=interpolation, antialias=True).clamp(0, 255)
        torch.testing.assert_close(crop, expected[0], atol=2e-3, rtol=0)


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_large_jpeg_is_decoded_small_and_gives_the_same_crops(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    content = encoded(smooth(1203, 801), "JPEG", quality=95, exif=tags)
    full, draws = read_image(content)[None], torch.rand(3, DRAWS_PER_BOX).tolist()
    with opened(content) as image:
        crops = decode_random_crops(image, PLAIN, (0.3, 1.0), draws)
        assert image.size == (151, 101)
    for crop, view in zip(crops, draws, strict=True):
        top, left, tall, wide = random_box(view, *full.shape[-2:], (0.3, 1.0))
        expected = PLAIN.resize(full[..., top : top + tall, left : left + wide], 16, 16)[0]
        assert (crop.float() - expected).abs().mean() < 2


def test_shifts_are_every_window_of_the_padded_image():
    image = noise(1, 3, 5, 6)
    padded = F.pad(image[0], (1, 1, 1, 1))
    windows = {padded[:, y : y + 5, x : x + 6].numpy().tobytes() for y in range(3) for x in range(3)}
    assert {shifted.numpy().tobytes() for shifted in random_shifts(image.expand(200, -1, -1, -1), 1)} == windows


def test_each_image_is_mirrored_or_not_on_its_own():
    images = noise(400, 3, 2, 4)
    flipped = random_flips(images)
    mirrored = (flipped == images.flip(-1)).flatten(1).all(1)
    assert 150 < mirrored.sum() < 250
    assert torch.equal(flipped[~mirrored], images[~mirrored])


def test_effects_see_values_from_zero_to_one_before_normalisation():
    stage = DeviceStage(PLAIN, Augmentation(effects=lambda images: 1 - images), torch.device("cpu"))
    images = noise(2, 3, 16, 16)
    mean, std = torch.tensor([PLAIN.mean, PLAIN.std])[..., None, None]
    prepared = stage({"images": images})["images"]
    torch.testing.assert_close(prepared, (1 - images / 255 - mean) / std)
    assert prepared.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("shape", [(4, 3, 32, 32), (4, 2, 3, 16, 16)], ids=["resident", "streamed"])
def test_the_device_stage_neither_reads_back_nor_uploads(monkeypatch, shape):
    """Meta tensors have no values to read, and any tensor from the host would be on another device."""
    monkeypatch.setattr(torch, "autocast", lambda *args, **options: nullcontext())  # none for meta
    devices = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            devices.update(arg.device.type for arg in args if isinstance(arg, torch.Tensor))
            return function(*args, **(kwargs or {}))

    stage = DeviceStage(PLAIN, EVERYTHING, torch.device("meta"))
    batch = {"images": noise(*shape).to("meta")}
    with Watch():
        assert stage(batch)["images"].shape == (8, 3, 16, 16)
    assert devices == {"meta"}


@pytest.mark.gpu
def test_a_cuda_graph_replays_the_stage_with_new_randomness():
    stage = DeviceStage(Preprocessing(16), EVERYTHING, torch.device("cuda"))
    batch = {"images": noise(8, 3, 32, 32).cuda()}
    torch.manual_seed(1)
    eager = [stage(batch)["images"] for _ in range(2)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = stage(batch)["images"]
    torch.manual_seed(1)
    for expected in eager:
        graph.replay()
        torch.testing.assert_close(replayed, expected)
