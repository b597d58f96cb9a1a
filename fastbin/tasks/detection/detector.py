"""torchvision's detectors on a fastbin backbone. Only the backbone is ever quantized."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.ssd import SSD
from torchvision.ops import MultiScaleRoIAlign
from torchvision.ops.poolers import LevelMapper

from fastbin.data.detection.annotations import Detections, encode_mask
from fastbin.models.files.model_file import is_saved, read_model_file
from fastbin.tasks.detection.necks import C4Neck, FpnNeck, SsdNeck
from fastbin.tasks.downstream.model import DownstreamModel, HeadSpec, in_groups

DetectorName = Literal["ssd", "faster-rcnn-c4", "faster-rcnn-fpn", "mask-rcnn"]

SSD_SIZE, RCNN_SIZE = 300, 800
SSD_ASPECT_RATIOS = [[2], [2, 3], [2, 3], [2, 3], [2], [2]]
SSD_SCALES = [0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05]
RCNN_ANCHORS = (32, 64, 128, 256, 512)  # at RCNN_SIZE
RCNN_ASPECT_RATIOS = (0.5, 1.0, 2.0)


@dataclass(frozen=True, kw_only=True)
class DetectorSpec(HeadSpec):
    detector: DetectorName = "ssd"
    regions: int = 512
    """R-CNN: regions trained on in each image. Twice as many are scored in evaluation."""
    region_size: int | None = None
    """R-CNN: the side that regions are pooled to. By default 14 for C4 and 7 for FPN."""

    @property
    def size(self) -> int:
        return self.image_size or (SSD_SIZE if self.detector == "ssd" else RCNN_SIZE)


class Detector(DownstreamModel):
    """Takes uint8 images of any sizes. Gives losses in training, else boxes in each image's own pixels."""

    task, spec_type = "detection", DetectorSpec
    spec: DetectorSpec

    def build(self, backbone: nn.Module) -> None:
        self.net = (_ssd if self.spec.detector == "ssd" else _rcnn)(backbone, self.spec)

    @property
    def backbone(self) -> nn.Module:
        neck = self.net.backbone
        return neck.body if isinstance(neck, C4Neck) else neck.pyramid.body

    def forward(self, images: Sequence[Tensor], targets: list[dict[str, Tensor]] | None = None) -> Any:
        return self.net([image / 255 for image in images], targets)

    @torch.no_grad()
    def predict(self, images: Sequence[Tensor]) -> list[Detections]:
        # R-CNN pads a batch to its largest image, which would make a result depend on the batch.
        outputs = self(images) if self.spec.detector == "ssd" else in_groups(self, images)
        return [_on_host(output) for output in outputs]


def saved_detector(source: str) -> DetectorName | None:
    """The kind of detector that `--model` holds, if it is a saved one."""
    return read_model_file(source).metadata.get("head", {}).get("detector") if is_saved(source) else None


def _on_host(output: dict[str, Tensor]) -> Detections:
    boxes, labels, scores = (output[key].cpu().numpy() for key in ("boxes", "labels", "scores"))
    if "masks" not in output:
        return Detections(boxes, labels, scores)
    masks = (output["masks"][:, 0] > 0.5).cpu().numpy()
    return Detections(boxes, labels, scores, [encode_mask(mask) for mask in masks])


class _SsdWithBackground(SSD):
    """SSD mines negatives in proportion to an image's positives, so an image with no objects would teach nothing."""

    def compute_loss(
        self, targets: list[dict[str, Tensor]], outputs: dict[str, Tensor], anchors: list[Tensor], matches: list[Tensor]
    ) -> dict[str, Tensor]:
        losses = super().compute_loss(targets, outputs, anchors, matches)
        if empty := [index for index, target in enumerate(targets) if not len(target["labels"])]:
            # Each gives as many negatives as the batch's other images do on average, and weighs as one of them.
            positives = max(int((torch.stack(matches) >= 0).sum()) // max(len(targets) - len(empty), 1), 1)
            surprise = -outputs["cls_logits"][empty].log_softmax(2)[..., 0]
            hardest = surprise.topk(min(int(self.neg_to_pos_ratio * positives), surprise.shape[1])).values
            losses["classification"] = losses["classification"] + hardest.sum() / (positives * len(targets))
        return losses


def _ssd(backbone: nn.Module, spec: DetectorSpec) -> SSD:
    anchors = DefaultBoxGenerator(SSD_ASPECT_RATIOS, scales=SSD_SCALES)
    neck = SsdNeck(backbone, spec.head_width)
    net = _SsdWithBackground(
        neck, anchors, (spec.size, spec.size), len(spec.classes) + 1, list(spec.mean), list(spec.std)
    )
    net.head.register_forward_hook(_to_fp32)
    return net


def _rcnn(backbone: nn.Module, spec: DetectorSpec) -> FasterRCNN:
    is_c4 = spec.detector == "faster-rcnn-c4"
    neck = C4Neck(backbone) if is_c4 else FpnNeck(backbone, spec.head_width)
    parts = _c4_parts(neck, spec) if isinstance(neck, C4Neck) else _fpn_parts(neck, spec)
    candidates = 6 if is_c4 else 1  # before suppression, for each level: C4 has only one
    net = (MaskRCNN if spec.detector == "mask-rcnn" else FasterRCNN)(
        neck,
        # Short sides of 480 (C4) or 640 to 800 in the papers; evaluation takes the last.
        min_size=tuple(round(spec.size * step / 25) for step in range(15 if is_c4 else 20, 26)),
        max_size=spec.size * 5 // 3,
        # Padding to a coarse grid leaves few shapes for Triton to compile and cuDNN to tune.
        size_divisible=32 * math.ceil(spec.size / 200),
        image_mean=list(spec.mean),
        image_std=list(spec.std),
        rpn_pre_nms_top_n_train=4 * spec.regions * candidates,
        rpn_post_nms_top_n_train=4 * spec.regions,
        rpn_pre_nms_top_n_test=2 * spec.regions * candidates,
        rpn_post_nms_top_n_test=2 * spec.regions,
        box_batch_size_per_image=spec.regions,
        **parts,
    )
    for head in (net.rpn.head, net.roi_heads.box_predictor, net.roi_heads.mask_predictor):
        if head is not None:
            head.register_forward_hook(_to_fp32)
    return net


def _c4_parts(neck: C4Neck, spec: DetectorSpec) -> dict[str, Any]:
    return {
        "rpn_anchor_generator": AnchorGenerator((_anchor_sizes(spec),), (RCNN_ASPECT_RATIOS,)),
        "box_roi_pool": _region_pool([neck.stride], spec.region_size or 14),
        "box_head": neck.describe_regions,  # a method, so that the last stage's weights have one name
        "box_predictor": FastRCNNPredictor(neck.region_channels, len(spec.classes) + 1),
    }


def _fpn_parts(neck: FpnNeck, spec: DetectorSpec) -> dict[str, Any]:
    width, side, labels = spec.head_width, spec.region_size or 7, len(spec.classes) + 1
    sizes = [(size,) for size in _anchor_sizes(spec)]
    parts = {
        "rpn_anchor_generator": AnchorGenerator(sizes, [RCNN_ASPECT_RATIOS] * len(sizes)),
        "box_roi_pool": _region_pool(neck.pyramid.strides, side),
        "box_head": TwoMLPHead(width * side**2, 4 * width),
        "box_predictor": FastRCNNPredictor(4 * width, labels),
    }
    if spec.detector == "mask-rcnn":
        parts["mask_roi_pool"] = _region_pool(neck.pyramid.strides, 2 * side)
        parts["mask_head"] = MaskRCNNHeads(width, [width] * 4, dilation=1)
        parts["mask_predictor"] = MaskRCNNPredictor(width, width, labels)
    return parts


def _anchor_sizes(spec: DetectorSpec) -> tuple[float, ...]:
    """They shrink with the image, until those of a pyramid level would be too far apart for their size."""
    return tuple(anchor * max(spec.size / RCNN_SIZE, 3 / 8) for anchor in RCNN_ANCHORS)


def _region_pool(strides: Sequence[int], side: int) -> MultiScaleRoIAlign:
    pool = MultiScaleRoIAlign([str(level) for level in range(len(strides))], side, sampling_ratio=2)
    # Left alone, torchvision guesses these from the first batch, and guesses wrong if it is much padded.
    pool.scales = [1 / stride for stride in strides]
    pool.map_levels = LevelMapper(int(math.log2(strides[0])), int(math.log2(strides[-1])))
    return pool


def _to_fp32(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    """torchvision decodes boxes in the dtype of the head's output, and bf16 is pixels off."""
    return tree_map(Tensor.float, outputs)
