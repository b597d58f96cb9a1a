"""A downstream run saves its images and its scale, and later runs go by them."""

from dataclasses import replace

import numpy as np
from PIL import Image

import fastbin
from fastbin.recipes import segment
from tests.downstream.layouts import write_dense

MASK = np.tri(32, dtype=np.uint8)


def test_a_later_run_keeps_the_scale_and_scores_only_unseen_images(tmp_path):
    data, random = (
        write_dense(tmp_path / "data", "masks", {"train": [MASK] * 3, "val": [MASK]}),
        np.random.default_rng(0),
    )
    for file in list(data.glob("*/images/*")):
        Image.fromarray(random.integers(4096, size=(32, 32), dtype=np.uint16)).save(file.with_suffix(".png"))
        file.unlink()
    tiny = {"model": "test_resnet", "head_width": 8, "batch_size": 2, "workers": 0, "max_steps": 1}
    config = segment.SegmentConfig(**tiny, data=str(data), output=tmp_path / "first")
    segment.main(config)
    model = fastbin.load(config.output)
    assert (model.spec.bit_depth, model.read(data / "val/images/0.png").max()) == (12, 255)
    assert segment.main(replace(config, resume=True, max_steps=2)).metrics["step"] == 2

    for kind in ("images", "masks"):
        (data / "train" / kind / "2.png").rename(data / "val" / kind / "moved.png")
    later = segment.main(replace(config, model=str(config.output), epochs=0, output=tmp_path / "later"))
    assert later.metrics["samples"] == 1
