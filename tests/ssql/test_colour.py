from itertools import permutations

import pytest
import torch
from scipy.stats import chisquare, ks_2samp
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as TF

from fastbin.data.colour import Jitter, draw_jitter, gaussian_blur, grey, jitter_colours

CPU = torch.device("cpu")
ADJUSTMENTS = [TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_jitter_equals_torchvision_in_every_order(layout, device):
    orders = torch.tensor(list(permutations(range(4))))
    images = torch.rand(24, 3, 9, 7)
    images[:, :, 0] = torch.rand(24, 1, 7)  # greys have no hue
    images[:, :, 1] = images[:, :, 1].round()  # channels tie at the corners of the cube
    factors = draw_jitter(24, 0.9, 0.5, 1.0, CPU).factors
    given = images.to(device, memory_format=layout, copy=True)

    results = jitter_colours(given, Jitter(factors.to(device), orders.to(device))).cpu()

    assert torch.equal(given.cpu(), images)
    for image, result, order, factor in zip(images, results, orders, factors, strict=True):
        for kind in order:
            image = ADJUSTMENTS[kind](image, factor[kind].item())
        torch.testing.assert_close(result, image, atol=1e-5, rtol=0)


def test_jitter_is_drawn_as_torchvision_draws_it():
    jitter = draw_jitter(4000, 0.4, 0.1, 0.8, CPU)
    applied = jitter.factors[:, 0] != 1
    theirs = [v2.ColorJitter(0.4, 0.4, 0.4, 0.1).make_params([]) for _ in range(2000)]

    assert applied.float().mean() == pytest.approx(0.8, abs=0.02)
    assert (jitter.factors[~applied] == torch.tensor([1, 1, 1, 0])).all()
    for kind, name in enumerate(["brightness", "contrast", "saturation", "hue"]):
        expected = [drawn[f"{name}_factor"] for drawn in theirs]
        assert ks_2samp(jitter.factors[applied, kind], expected).pvalue > 0.001
    assert (jitter.factors[applied].T.corrcoef() - torch.eye(4)).abs().max() < 0.06
    counts = jitter.order.unique(dim=0, return_counts=True)[1]
    assert len(counts) == 24
    assert chisquare(counts).pvalue > 0.001


def test_grey_equals_torchvision():
    images = torch.rand(2, 3, 4, 5)
    torch.testing.assert_close(grey(images), TF.rgb_to_grayscale(images))


@pytest.mark.parametrize(("size", "taps"), [((20, 17), 13), ((4, 5), 7)])
def test_blur_equals_torchvision_with_a_sigma_per_image(size, taps):
    images = torch.rand(4, 3, *size).to(memory_format=torch.channels_last)
    sigmas = [0.0, 0.1, 0.8, 2.0]

    with torch.autocast("cpu", dtype=torch.bfloat16):
        results = gaussian_blur(images, torch.tensor(sigmas))

    assert torch.equal(results[0], images[0])
    for image, result, sigma in zip(images[1:], results[1:], sigmas[1:], strict=True):
        torch.testing.assert_close(result, TF.gaussian_blur(image, [taps, taps], [sigma, sigma]))
