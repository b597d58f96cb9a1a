import pytest
import torch
from PIL import Image

import fastbin
from fastbin.data import Preprocessing

CLASSES = ["blue", "green", "red"]


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A saved float model of 0.2 MB with classes of other names, and `photos` that differ by colour."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("calibration")
    for channel, name in enumerate(reversed(CLASSES)):
        (folder / "photos" / name).mkdir(parents=True)
        for index in range(14):
            pixels = torch.randint(128, (4, 5, 3), dtype=torch.uint8)
            pixels[:, :, channel] += 127
            Image.fromarray(pixels.numpy()).resize((100, 100)).save(folder / "photos" / name / f"{index}.png")
    model = fastbin.create_model(
        "resnet18", layers=(1, 1, 1, 1), channels=(64, 16, 24, 32), num_classes=4, zero_init_last=False
    )
    with torch.no_grad():
        for _ in range(20):
            model(torch.randn(8, 3, 4, 4).repeat_interleave(8, 2).repeat_interleave(8, 3))
    preprocessing = Preprocessing(size=32).to_json()
    fastbin.save(model, folder / "float.safetensors", {"classes": [*CLASSES, "grey"], "preprocessing": preprocessing})
    fastbin.save(model, folder / "other.safetensors", {"classes": list("abcd"), "preprocessing": preprocessing})
    return folder
