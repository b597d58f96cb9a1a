"""A downstream run saves its images and its scale, and later runs go by them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import fastbin
from fastbin.data.dense import open_segmentation
from fastbin.errors import FastbinError
from fastbin.recipes import segment
from tests.downstream.layouts import write_dense

MASK = np.tri(32, dtype=np.uint8)
TINY = {"model": "test_resnet", "head_width": 8, "batch_size": 2, "workers": 0, "max_steps": 1}


def test_a_later_run_keeps_the_scale_and_scores_only_unseen_images(tmp_path):
    data, random = (
        write_dense(tmp_path / "data", "masks", {"train": [MASK] * 3, "val": [MASK]}),
        np.random.default_rng(0),
    )
    for file in list(data.glob("*/images/*")):
        Image.fromarray(random.integers(4096, size=(32, 32), dtype=np.uint16)).save(file.with_suffix(".png"))
        file.unlink()
    config = segment.SegmentConfig(**TINY, data=str(data), output=tmp_path / "first")
    segment.main(config)
    model = fastbin.load(config.output)
    assert (model.spec.bit_depth, model.read(data / "val/images/0.png").max()) == (12, 255)
    assert segment.main(replace(config, resume=True, max_steps=2)).metrics["step"] == 2

    for kind in ("images", "masks"):
        (data / "train" / kind / "2.png").rename(data / "val" / kind / "moved.png")
    later = segment.main(replace(config, model=str(config.output), epochs=0, output=tmp_path / "later"))
    assert later.metrics["samples"] == 1


@pytest.mark.parametrize(("misread", "cause"), [(("# names", "sky", "road"), "# names"), (("road", "sky"), "order")])
def test_a_run_with_misread_classes_opens_and_says_how_to_go_on(tmp_path, monkeypatch, misread, cause):
    data = write_dense(tmp_path / "data", "masks", {"train": [MASK] * 2, "val": [MASK]})
    (data / "classes.txt").write_text("# names\nsky\nroad\n")
    config = segment.SegmentConfig(**TINY, data=str(data), output=tmp_path / "old")
    with monkeypatch.context() as patch:
        patch.setattr(segment, "open_segmentation", lambda *_: replace(open_segmentation(data), classes=misread))
        segment.main(config)
    with pytest.raises(FastbinError, match=f"Cannot resume.*{cause}.*--model {config.output}"):
        segment.main(replace(config, resume=True, max_steps=2))
    old = fastbin.load(config.output)
    assert old.spec.classes == misread
    segment.main(replace(config, model=str(config.output), output=tmp_path / "new", freeze_backbone=True))
    new = fastbin.load(tmp_path / "new")
    assert new.spec.classes == ("sky", "road")
    assert all(map(torch.equal, old.backbone.parameters(), new.backbone.parameters()))
