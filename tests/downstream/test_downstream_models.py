import inspect

import pytest
import torch

import fastbin
from fastbin.data.dense import VOID
from fastbin.errors import FastbinError
from fastbin.layers import quantized_layers
from fastbin.models import open_model
from fastbin.tasks.dense.deeplab import DepthEstimator, Segmenter
from fastbin.tasks.detection.detector import Detector
from fastbin.tasks.downstream.files import load_downstream, open_downstream

SMALL = {"classes": ("a", "b"), "image_size": 64, "head_width": 8}
TINY_RESNET = "test_resnet"
OBJECT = {
    "boxes": torch.tensor([[8.0, 8, 40, 32]]),
    "labels": torch.tensor([2]),
    "masks": torch.ones(1, 48, 64).byte(),
}
NOTHING = {key: value[:0] for key, value in OBJECT.items()}


def noise(height=48, width=64):
    return torch.randint(256, (3, height, width), dtype=torch.uint8)


def detector(kind, backbone=TINY_RESNET, scheme=None, **choices):
    return open_downstream(Detector, backbone, scheme, SMALL | {"detector": kind, "regions": 8} | choices)[0]


@pytest.mark.parametrize(
    ("kind", "backbone", "scheme"),
    [
        ("ssd", "vgg16_bn", "bbg"),
        ("ssd", "resnet34", "bbg"),
        ("faster-rcnn-c4", "resnet18", "lsq-w4a4"),
        ("mask-rcnn", "resnet50", "w4a4"),
    ],
)
def test_the_papers_detectors_train_every_weight_and_quantize_only_the_backbone(kind, backbone, scheme):
    model = detector(kind, backbone, scheme, region_size=2).train()
    loss = sum(model([noise(), noise()], [OBJECT, NOTHING]).values())
    loss.backward()
    assert loss.isfinite()
    # DDP would wait forever for a gradient that never comes.
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []
    assert set(quantized_layers(model).values()) == set(quantized_layers(model.backbone).values()) != set()


@pytest.mark.parametrize("kind", ["ssd", "faster-rcnn-c4", "faster-rcnn-fpn", "mask-rcnn"])
def test_a_batch_with_no_objects_trains(kind):
    loss = sum(detector(kind).train()([noise(), noise()], [NOTHING, NOTHING]).values())
    assert loss.isfinite()
    assert loss.requires_grad


@pytest.mark.parametrize("other", [NOTHING, OBJECT])
def test_ssd_learns_background_from_an_image_with_no_objects(other):
    model, outputs = detector("ssd").train(), {}
    model.net.head.register_forward_hook(lambda module, inputs, output: outputs.update(output))
    loss = model([noise(), noise()], [NOTHING, other])["classification"]
    gradient = torch.autograd.grad(loss, outputs["cls_logits"])[0][0]
    mined = gradient[gradient.any(1)]
    assert 3 <= len(mined) < len(gradient) / 4
    assert (mined[:, 0] < 0).all()
    assert (mined[:, 1:] > 0).all()


@pytest.mark.parametrize("kind", ["ssd", "faster-rcnn-c4", "mask-rcnn"])
def test_a_saved_detector_finds_the_same_boxes_whatever_its_batch(kind, tmp_path):
    model = detector(kind, scheme="w8a8")
    image, taller = noise(), noise(90, 40)
    model.train()([image, noise()], [OBJECT, OBJECT])
    model.save(tmp_path / "model.safetensors")
    (expected,) = model.eval().predict([image])
    _, found = load_downstream(tmp_path).predict([taller, image])
    assert len(expected.boxes)
    assert found.boxes == pytest.approx(expected.boxes, abs=1e-3)
    assert found.masks == expected.masks


def test_boxes_are_decoded_in_fp32_under_autocast():
    model = detector("ssd").eval()
    for weight in model.net.head.parameters():
        torch.nn.init.zeros_(weight)  # so that the boxes are the anchors, whatever the precision
    image = noise(1001, 1001)
    with torch.autocast("cpu", torch.bfloat16):
        (mixed,) = model.predict([image])
    assert mixed.boxes == pytest.approx(model.predict([image])[0].boxes, abs=1e-3)


def test_images_of_any_size_reach_the_backbone_in_few_shapes():
    transform = detector("faster-rcnn-c4", image_size=800).net.transform.train()
    shapes = set()
    for _ in range(40):
        heights = torch.randint(33, 50, (2,)).tolist()
        shapes.add(transform([torch.zeros(3, height, 50) for height in heights])[0].tensors.shape[2:])
    assert len(shapes) <= 12
    # Triton compiles again when a size stops being a multiple of 16; here that holds down to stride 8.
    assert all(side % 128 == 0 for shape in shapes for side in shape)


def test_changing_image_sizes_soon_need_no_new_kernel(monkeypatch, device):
    from triton.runtime.jit import KernelInterface

    variants = set()

    def note_variant(kernel, grid):
        """In place of the launch: what Triton keys its compiled code on."""
        parameters = inspect.signature(kernel.fn).parameters

        def key(name, value):
            if name not in parameters or "constexpr" in str(parameters[name].annotation):
                return value
            if isinstance(value, tuple):
                return tuple(key(name, item) for item in value)
            return (value == 1, value % 16 == 0) if isinstance(value, int) else type(value)

        def launch(*args, **options):
            given = dict(zip(parameters, args, strict=False)) | options
            variants.add((kernel.fn, *(key(name, value) for name, value in given.items())))

        return launch

    monkeypatch.setattr(KernelInterface, "__getitem__", note_variant)
    net = detector("faster-rcnn-c4", scheme="w4a4", image_size=208).net.to(device).train()
    counts = []
    for _ in range(30):
        image = torch.zeros(3, *torch.randint(150, 300, (2,)).tolist(), device=device)
        with fastbin.use_backend("triton"):
            net.backbone(net.transform([image])[0].tensors)["0"].sum().backward()
        counts.append(len(variants))
    assert counts[0] > 0
    assert len(set(counts)) <= 8, counts


def test_regions_are_pooled_at_the_true_stride_of_a_much_padded_image():
    pool = detector("faster-rcnn-c4", region_size=2).net.roi_heads.box_roi_pool
    features = torch.arange(4.0).expand(1, 1, 4, 4)  # of a 40 px image padded to 64
    pooled = pool({"0": features}, [torch.tensor([[0.0, 0, 32, 32]])], [(40, 40)])
    assert pooled[0, 0, 0].tolist() == [0.5, 1.5]


@pytest.mark.parametrize(
    "backbone",
    [
        "vit_tiny_patch16_224",
        "swin_tiny_patch4_window7_224",
        "test_convnext",
        "test_efficientnet",
        "resnet20_cifar",
    ],
)
def test_any_backbone_feeds_the_heads_at_any_size(backbone):
    model, _ = open_downstream(Segmenter, backbone, None, SMALL | {"image_size": None})
    masks = model.eval().predict([noise(50, 75), noise(33, 40)])
    assert [mask.shape for mask in masks] == [(50, 75), (33, 40)]


def test_c4_says_which_backbones_it_cannot_cut():
    with pytest.raises(FastbinError, match="faster-rcnn-fpn"):
        detector("faster-rcnn-c4", "test_vit")


@pytest.mark.parametrize(("kind", "gap", "value"), [(Segmenter, VOID, 1), (DepthEstimator, 0.0, 2.0)])
def test_void_and_missing_pixels_add_no_loss(kind, gap, value):
    model = open_downstream(kind, TINY_RESNET, None, SMALL if kind is Segmenter else {})[0].eval()
    images = torch.stack([noise(), noise()])
    targets = torch.stack([torch.full((48, 64), value), torch.full((48, 64), gap)])
    assert model.loss(images, targets).item() == pytest.approx(model.loss(images[:1], targets[:1]).item(), rel=1e-5)
    empty = model.loss(images[1:], targets[1:])
    empty.backward()
    assert (empty.item(), model.output.weight.grad.abs().sum().item()) == (0, 0)


def test_a_saved_run_lends_its_heads_only_for_the_same_classes(tmp_path, capsys):
    saved = detector("faster-rcnn-fpn")
    saved.save(tmp_path / "model.safetensors")
    same = {"detector": "faster-rcnn-fpn", "classes": ("a", "b"), "image_size": None}
    model, has_heads = open_downstream(Detector, str(tmp_path), "lsq-w4a4", same)
    assert (has_heads, model.spec) == (True, saved.spec)
    torch.testing.assert_close(model.head_state(), saved.head_state())

    model, has_heads = open_downstream(Detector, str(tmp_path), None, same | {"classes": ("b", "c")})
    assert not has_heads
    assert "only its backbone is used" in capsys.readouterr().out
    torch.testing.assert_close(model.backbone.state_dict(), saved.backbone.state_dict())


def test_a_classifier_lends_its_weights_and_its_normalisation(tmp_path):
    classifier = open_model(TINY_RESNET, "irnet", num_classes=3)
    preprocessing = {"size": 32, "mean": [0.1, 0.2, 0.3], "std": [1, 1, 2]}
    fastbin.save(classifier, tmp_path / "model.safetensors", {"preprocessing": preprocessing})
    model, _ = open_downstream(Segmenter, str(tmp_path), None, SMALL)
    assert (model.spec.mean, model.spec.std) == ((0.1, 0.2, 0.3), (1, 1, 2))
    assert all(torch.equal(value, classifier.state_dict()[key]) for key, value in model.backbone.state_dict().items())
    with pytest.raises(FastbinError, match="not a run of the detect"):
        load_downstream(tmp_path)
