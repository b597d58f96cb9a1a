"""A detector as a function of fixed shapes, which a graph can hold, with torchvision's steps between its layers."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import concat_box_prediction_layers
from torchvision.ops import clip_boxes_to_image, nms, roi_align

from fastbin.deploy.check import Choice, Differs, run_plainly
from fastbin.models.examples import Arguments

_DROPPED = -1.0  # the score of a box that is out of the running
_SMALLEST_BOX = 1e-2  # torchvision's, for R-CNN's results
_SCORE_TOLERANCE, _PIXEL_TOLERANCE, _LEAST_MATCHED = 1e-3, 0.5, 0.8


class Suppression(Choice):
    """Non-maximum suppression of boxes [M, 4] with scores [M]: `count` indices, best first, filled up with M."""

    def __init__(self, overlap: float, count: int) -> None:
        super().__init__()
        self.overlap, self.count = overlap, count

    def forward(self, boxes: Tensor, scores: Tensor) -> Tensor:
        running = (scores > _DROPPED).nonzero()[:, 0]
        kept = running[nms(boxes[running], scores[running], self.overlap)[: self.count]]
        return F.pad(kept, (0, self.count - len(kept)), value=len(scores))

    def is_as_good(self, other: Tensor, own: Tensor, *inputs: Tensor) -> bool:
        scores = F.pad(inputs[1], (0, 1))
        return bool((scores[other] - scores[own]).abs().mean() <= 0.05 * scores[own].mean() + 1 / self.count)

    def write_onnx(self, write: Any, boxes: str, scores: str) -> None:
        """The same in standard operators, through a `GraphWriter`."""
        count, first_axis = np.array([self.count]), np.array([0])
        lists = write("Unsqueeze", boxes, first_axis), write("Unsqueeze", scores, np.array([0, 1]))
        found = write("NonMaxSuppression", *lists, count, *np.array([[self.overlap], [_DROPPED / 2]], np.float32))
        kept, filler = write("Gather", found, np.int64(2), axis=1), write("Expand", write("Shape", scores), count)
        write("Slice", write("Concat", kept, filler, axis=0), first_axis, count)


def _rows(table: Tensor, indices: Tensor) -> Tensor:
    """Rows of the table, and zeros for the index past its end."""
    return torch.cat([table, torch.zeros_like(table[:1])])[indices]


def _apart(boxes: Tensor, groups: Tensor) -> Tensor:
    """Move each group's boxes to a place of their own, so that they suppress only each other."""
    return boxes + (groups * (boxes.max() + 1))[:, None]


def _among_best(scores: Tensor, count: int) -> Tensor:
    """Whether each score is among the `count` highest of its column."""
    best = scores.topk(min(count, len(scores)), dim=0).indices
    return torch.zeros_like(scores).scatter(0, best, torch.ones_like(best, dtype=scores.dtype)) > 0


def _is_large(boxes: Tensor, least: float) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0] >= least) & (boxes[..., 3] - boxes[..., 1] >= least)


def _pooled(pool: Any, maps: list[Tensor], boxes: Tensor) -> Tensor:
    """What a `MultiScaleRoIAlign` gives. On the levels that are not its own, a box is an empty one."""
    levels, total = pool.map_levels([boxes]), None
    for level, (features, scale) in enumerate(zip(maps, pool.scales, strict=False)):
        is_here = (levels == level).to(boxes.dtype)[:, None]
        part = roi_align(features, F.pad(boxes * is_here, (1, 0)), pool.output_size, scale, pool.sampling_ratio)
        total = part if total is None else torch.where(is_here[:, :, None, None] > 0, part, total)
    assert total is not None
    return total


class DetectorGraph(nn.Module):
    """Takes one image [1, 3, H, W] of pixels from 0 to 255, of the size of `image`.

    Gives K results, best first: `boxes` [1, K, 4] in the image's pixels, `scores` and `labels` [1, K], and for
    Mask R-CNN `masks` [1, K, M, M], the probabilities within each box. Unused places have label 0 and score 0.
    """

    anchors: Tensor

    def __init__(self, detector: Any, image: Tensor) -> None:
        super().__init__()
        self.net = net = detector.net
        self.has_regions = hasattr(net, "rpn")
        last = net.roi_heads if self.has_regions else net
        self.choose_results = Suppression(last.nms_thresh, last.detections_per_img)
        if self.has_regions:
            self.choose_regions = Suppression(net.rpn.nms_thresh, net.rpn._post_nms_top_n["testing"])
        (padded,) = run_plainly(net.transform, Arguments(([image[0] / 255],)), lambda result: result[0].tensors)
        maps = run_plainly(net.backbone, Arguments((padded,)))
        images = ImageList(padded.to(maps[0].device), [(padded.shape[2], padded.shape[3])])
        self.padded_size = images.image_sizes[0]
        anchors = (net.rpn if self.has_regions else net).anchor_generator(images, maps)[0]
        self.register_buffer("anchors", anchors, persistent=False)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        transform = self.net.transform
        image, _ = transform.resize(transform.normalize(images[0] / 255))
        size = (image.shape[1], image.shape[2])
        image = F.pad(image, (0, self.padded_size[1] - size[1], 0, self.padded_size[0] - size[0]))
        maps = list(self.net.backbone(image[None]).values())
        boxes, scores = self._region_candidates(maps, size) if self.has_regions else self._anchor_candidates(maps, size)
        labels = torch.arange(1, scores.shape[1] + 1, device=scores.device).expand_as(scores).flatten()
        boxes, scores = boxes.reshape(-1, 4), scores.flatten()
        kept = self.choose_results(_apart(boxes, labels), scores)
        boxes, labels = _rows(boxes, kept), _rows(labels, kept)
        ratios = boxes.new_tensor([images.shape[3] / size[1], images.shape[2] / size[0]] * 2)
        results = {"boxes": boxes * ratios, "scores": _rows(scores, kept), "labels": labels}
        if self.has_regions and (heads := self.net.roi_heads).has_mask():
            masks = heads.mask_predictor(heads.mask_head(_pooled(heads.mask_roi_pool, maps, boxes)))
            results["masks"] = masks[torch.arange(len(labels), device=labels.device), labels].sigmoid()
        return {name: tensor[None] for name, tensor in results.items()}

    def _anchor_candidates(self, maps: list[Tensor], size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """SSD's boxes [M, classes, 4] and scores [M, classes]."""
        net, outputs = self.net, self.net.head(maps)
        boxes = clip_boxes_to_image(net.box_coder.decode_single(outputs["bbox_regression"][0], self.anchors), size)
        scores = outputs["cls_logits"][0].softmax(1)[:, 1:]
        is_running = (scores > net.score_thresh) & _among_best(scores, net.topk_candidates)
        return boxes[:, None].expand(-1, scores.shape[1], -1), scores.where(is_running, _DROPPED)

    def _region_candidates(self, maps: list[Tensor], size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """The same for an R-CNN."""
        heads, (regions, is_region) = self.net.roi_heads, self._regions(maps, size)
        logits, offsets = heads.box_predictor(heads.box_head(_pooled(heads.box_roi_pool, maps, regions)))
        boxes = heads.box_coder.decode_single(offsets, regions).unflatten(1, (-1, 4))[:, 1:]
        boxes, scores = clip_boxes_to_image(boxes, size), logits.softmax(1)[:, 1:]
        is_running = (scores > heads.score_thresh) & _is_large(boxes, _SMALLEST_BOX) & is_region[:, None]
        return boxes, scores.where(is_running, _DROPPED)

    def _regions(self, maps: list[Tensor], size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """The proposed boxes, and which of them are no fillers."""
        rpn = self.net.rpn
        per_level = rpn.head(maps)
        counts = [logits.numel() for logits in per_level[0]]
        logits, offsets = concat_box_prediction_layers(*per_level)
        boxes = clip_boxes_to_image(rpn.box_coder.decode_single(offsets, self.anchors), size)
        parts, scores = logits[:, 0].split(counts), logits[:, 0].sigmoid()
        is_best = torch.cat([_among_best(part, rpn.pre_nms_top_n()) for part in parts])
        levels = torch.cat([torch.full_like(part, level) for level, part in enumerate(parts)])
        is_running = is_best & _is_large(boxes, rpn.min_size) & (scores >= rpn.score_thresh)
        kept = self.choose_regions(_apart(boxes, levels), scores.where(is_running, _DROPPED))
        return _rows(boxes, kept), kept < len(boxes)


def compare_with_detector(graph: DetectorGraph, detector: nn.Module, image: Tensor) -> None:
    """Raise `Differs` unless the two find the same objects. Of boxes with equal scores, each may keep another."""
    boxes, scores, labels, *_ = (tensor[0] for tensor in run_plainly(graph, Arguments((image,))))

    def found(results: list[dict[str, Tensor]]) -> list[Tensor]:
        return [results[0][key] for key in ("boxes", "scores", "labels")]

    own_boxes, own_scores, own_labels = run_plainly(detector, Arguments(([image[0]],)), found)
    same = ((own_scores[:, None] - scores).abs() <= _SCORE_TOLERANCE) & (labels > 0)
    is_tied = (own_scores[:, None] == own_scores).sum(1, keepdim=True) > 1
    same &= is_tied | ((own_labels[:, None] == labels) & (torch.cdist(own_boxes, boxes, torch.inf) <= _PIXEL_TOLERANCE))
    matched, most = int(same.any(1).sum()), max(len(own_labels), int((labels > 0).sum()))
    if matched < _LEAST_MATCHED * most:
        raise Differs(f"Only {matched} of {most} detections are the same")
