import pytest
import torch
from scipy.stats import ks_2samp
from torch._subclasses import FakeTensorMode
from torchvision.transforms import v2

from fastbin.data import Preprocessing
from fastbin.data.augmentation import DeviceStage
from fastbin.data.two_views import two_views

SIZE = 16
UNSCALED = Preprocessing(size=SIZE, crop=1.0, interpolation="bilinear", mean=(0, 0, 0), std=(1, 1, 1))


def picture():
    """Red grows to the right and green downwards, so colours tell where a crop lay; blue has fine detail."""
    ramp = torch.linspace(30, 220, 24)
    return torch.stack([ramp.expand(24, 24), ramp[:, None].expand(24, 24), torch.rand(24, 24) * 120]).byte()


def our_views(image, count, blur):
    stage = DeviceStage(UNSCALED, two_views(blur=blur), image.device)
    return stage({"images": image.expand(count, -1, -1, -1)})["images"]


def statistics(views):
    chroma = views.amax(1) - views.amin(1)
    return {
        **dict(zip(["red", "green", "blue"], views.mean((2, 3)).T, strict=True)),
        "contrast": views.mean(1).std((1, 2)),
        "chroma": chroma.mean((1, 2)).round(decimals=4),
        "sharpness": views.diff(n=2, dim=3).abs().mean((1, 2, 3)),
        "slope across": (views[:, 0, :, -1] - views[:, 0, :, 0]).mean(1),
        "slope down": (views[:, 1, -1] - views[:, 1, 0]).mean(1),
    }


@pytest.mark.parametrize("blur", [False, True])
def test_views_are_distributed_as_torchvisions(blur):
    image = picture()
    pipeline = v2.Compose(
        [
            v2.RandomResizedCrop(SIZE, scale=(0.2, 1.0)),
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([v2.GaussianBlur(23, (0.1, 2.0))], p=0.5 * blur),
            v2.RandomHorizontalFlip(),
        ]
    )
    theirs = statistics(torch.stack([pipeline(image / 255) for _ in range(1500)]))
    ours = statistics(our_views(image, 1500, blur))
    for name in theirs:
        assert ks_2samp(ours[name], theirs[name]).pvalue > 0.001, name


def test_the_two_views_of_an_image_are_independent():
    first, second = (statistics(view) for view in our_views(picture(), 1500, blur=True).chunk(2))
    for name in first:
        assert torch.stack([first[name], second[name]]).corrcoef()[0, 1].abs() < 0.09, name


def test_row_i_of_each_view_comes_from_image_i():
    images = torch.tensor([0, 200, 0, 0, 200], dtype=torch.uint8).view(5, 1, 1, 1).expand(5, 3, 20, 20)
    views = DeviceStage(UNSCALED, two_views(blur=True), images.device)({"images": images})["images"]
    assert (views.mean((1, 2, 3)) > 0.1).tolist() == [False, True, False, False, True] * 2


def test_views_need_no_value_on_the_host():
    with FakeTensorMode():  # reading a fake tensor raises
        views = our_views(picture(), 4, blur=True)
    assert views.shape == (8, 3, SIZE, SIZE)
    assert views.is_contiguous(memory_format=torch.channels_last)
