"""How each row is trained. The settings were chosen on train and val, never on test."""

from typing import Any

import fast_rcnn
import faster_rcnn
import rcnn
import yolo
from common.training.request import TrainingRequest
from common.training.spec import ModelSpec
from yolo.recipes import V3_RECIPES

SHARED: dict[str, Any] = {
    "train_split": "trainval",
    "backbone": "convnext_tiny.fb_in22k_ft_in1k",
    "batch_size": 4,
    "optimizer": "muon",
    "frozen_stride": 16,
    "pretrained_rate": 0.15,
    "layer_norm": True,
}
STAGEWISE: dict[str, Any] = SHARED | {
    "feature_stride": 32,
    "background_ious": (0.1, 0.5),
    "vote_iou": 0.45,
}
YOLO: dict[str, Any] = SHARED | {
    "image_size": 416,
    "learning_rate": 4e-3,
    "pretrained_rate": 0.04,
    "neighbours": True,
}
ANCHORS: dict[str, Any] = YOLO | {"extra_anchor_iou": 0.4}
# These rows change their model's `fast` recipe.
TUNED_ROWS: dict[str, tuple[ModelSpec, dict[str, Any]]] = {
    "fast-rcnn": (
        fast_rcnn.SPEC,
        SHARED
        | {"image_size": 480, "scale_range": (0.67, 1.03)}
        | {"steps": 2400, "regions_per_image": 128, "shared_boxes": True, "vote_iou": None},
    ),
    "rcnn": (
        rcnn.SPEC,
        STAGEWISE  # The image is small, as a warp has no antialiasing filter.
        | {"image_size": 288, "warp_size": 64, "context": 0.2, "frozen_stride": 8}
        | {"steps": 3200, "batch_size": 8, "regions_per_image": 16, "positive_fraction": 0.32}
        | {"learning_rate": 3e-3, "pretrained_rate": 0.08}
        | {"proposals": 250, "proposal_nms_iou": 0.6, "proposal_sizes": (0.06, 1.0)}
        | {"mining_proposals": 32, "mining_images": 2500},
    ),
    "sppnet": (
        rcnn.SPPNET_SPEC,
        STAGEWISE
        | {"image_size": 416, "scale_range": (0.8, 1.1), "steps": 1400, "learning_rate": 2e-3}
        | {"frozen_stride": 32, "pyramid": (2, 1), "finer_pyramid": (4, 2, 1)}
        | {"fc_sizes": (512, 512), "proposal_nms_iou": 0.7, "mining_images": 1000},
    ),
    "yolov1": (
        yolo.V1_SPEC,
        YOLO
        | {"steps": 2000, "scale_range": (0.7, 1.1), "head_layers": 3, "full_rate_inputs": 32}
        | {"nms_iou": 0.4},
    ),
    "yolov2": (
        yolo.V2_SPEC,
        ANCHORS | {"steps": 2400, "scale_range": (0.7, 1.15), "vote_iou": None},
    ),
    "yolov3": (
        yolo.V3_SPEC,
        ANCHORS
        | {"steps": 4000, "image_size": 448, "scale_range": (0.6, 1.05)}
        | {"head_channels": 384, "head_pairs": 2, "anchors": V3_RECIPES["paper"].anchors}
        | {"nms_iou": 0.4},
    ),
}
ROWS = {
    "faster-rcnn": TrainingRequest(
        faster_rcnn.SPEC, "default", {"train_split": "trainval", "steps": 4400}
    ),
    **{
        name: TrainingRequest(spec, "fast", changes) for name, (spec, changes) in TUNED_ROWS.items()
    },
}
