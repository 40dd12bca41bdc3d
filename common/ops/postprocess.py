"""From scored boxes to detections: the last step of every model. R RoIs, K classes."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from common.config import Config
from common.ops.boxes import box_iou, clip_boxes, decode_boxes, get_box_sizes
from common.ops.kernels.exportable import refine_boxes_by_class
from common.ops.nms import nms
from common.ops.shapes import check_shapes
from common.structures import Detections, Size
from common.utils.timing import measure_stage_time

MIN_BOX_SIZE = 0.01  # A box that is thinner than this many pixels lay outside the image.
# Scores are raised to this power in box voting. Poor boxes are many, and the sigmoid of an SVM's
# margin leaves their scores well above zero.
VOTE_POWER = 3


@measure_stage_time("postprocess")
@check_shapes(rois="R, 4", scores="R, K", box_deltas="R, K, 4")
def select_detections(
    rois: Tensor, scores: Tensor, box_deltas: Tensor, image_size: Size, config: Config
) -> Detections:
    """For each class that an RoI scores well for, move the RoI by that class's deltas. Then NMS."""
    indices, labels = (scores > config.score_threshold).nonzero(as_tuple=True)
    boxes = decode_boxes(box_deltas[indices, labels], rois[indices], config.box_weights)
    candidates = Detections(boxes, scores[indices, labels], labels, rois)
    return apply_class_nms(candidates, image_size, config)


def apply_class_nms(candidates: Detections, image_size: Size, config: Config) -> Detections:
    """Clip the boxes, run NMS within each class, and keep the best `config.max_detections`."""
    candidates = replace(candidates, boxes=clip_boxes(candidates.boxes, image_size))
    has_area = (get_box_sizes(candidates.boxes) >= MIN_BOX_SIZE).all(dim=1)
    candidates = candidates[has_area.nonzero()[:, 0]]
    boxes, scores, labels = candidates.boxes, candidates.scores, candidates.labels
    kept = candidates[nms(boxes, scores, config.nms_iou, labels, config.max_detections)]
    if not config.vote_iou:
        return kept
    # A box that NMS takes for another object must not vote. At an IoU of 1, no box would.
    vote_iou = min(max(config.vote_iou, config.nms_iou), 0.99)
    vote = partial(apply_box_voting, iou_threshold=vote_iou)
    return replace(kept, boxes=refine_boxes_by_class(vote, kept, candidates))


def apply_box_voting(kept: Detections, voters: Detections, iou_threshold: float) -> Tensor:
    """Box voting (Gidaris and Komodakis, 2015): the errors of many boxes on one object cancel.

    Each kept box becomes the weighted mean of the voters of its class that overlap it enough.
    """
    is_same_class = kept.labels[:, None] == voters.labels  # (kept, voters)
    is_voter = is_same_class & (box_iou(kept.boxes, voters.boxes) > iou_threshold)
    weights = is_voter * (voters.scores / kept.scores[:, None]).clamp(max=1) ** VOTE_POWER
    with torch.autocast(weights.device.type, enabled=False):  # bfloat16 would round coordinates.
        return weights @ voters.boxes / weights.sum(dim=1, keepdim=True)
