"""The recipes of Faster, Cascade and Mask R-CNN.

A setting that is not named has the value that its config class declares.
"""

from typing import Any

from fast_rcnn.recipes import DEFAULT_HEAD, PAPER_HEAD
from faster_rcnn.config import CascadeRCNNConfig, FasterRCNNConfig, MaskRCNNConfig

DEFAULT: dict[str, Any] = DEFAULT_HEAD | {
    "rpn_loss": "dense",
    "anchor_offset": 0.5,
    "train_proposals": (600, 150),
    "regions_per_image": 64,
    "positive_fraction": 0.5,
    "jitters": 4,
}
# The same heads and augmentation, on a smaller backbone and a shorter schedule.
FAST: dict[str, Any] = DEFAULT | {
    "backbone": "resnet18.tv_in1k",
    "standardise": True,
    "pretrained_rate": 0.1,
    "decay_start": 0.5,
    "megapixels": 125.0,
    "max_megapixel_growth": None,
    "object_size": None,
}
RECIPES = {
    "default": FasterRCNNConfig(**DEFAULT),
    "fast": FasterRCNNConfig(**FAST),
    "paper": FasterRCNNConfig(  # Sec. 3.3, and the authors' code for joint training
        **PAPER_HEAD,
        batch_size=1,  # Sec. 3.1.3
        anchor_sizes=(128.0, 256.0, 512.0),
        anchor_offset=0.5,
        border_anchors=False,
        min_proposal_side=16.0,
        train_proposals=(12_000, 2000),
        test_proposals=(6000, 300),
        steps=70_000,
        decay_start=50 / 70,
        step_shares=(8 / 7, 4 / 7, 8 / 7, 4 / 7),
    ),
}
# The ResNet-50-FPN baseline on COCO, which Mask R-CNN and Cascade R-CNN both start from.
PAPER_FPN: dict[str, Any] = {
    "backbone": "resnet50.tv_in1k",
    "image_size": 1333,
    "short_side": 800,
    "scale_range": (1.0, 1.0),
    "fpn_strides": (4, 8, 16, 32),
    "fpn_channels": 256,
    "anchor_sizes": (32.0, 64.0, 128.0, 256.0, 512.0),
    "fc_sizes": (1024, 1024),
    "jitters": 0,
    "smooth_l1_beta": 1.0,
    "train_proposals": (2000, 2000),
    "test_proposals": (1000, 1000),
    "score_threshold": 0.05,
    "nms_iou": 0.5,
    "optimizer": "sgd",
    "pretrained_rate": 1.0,
    "weight_decay": 1e-4,
    "decay": "step",
}
CASCADE_RECIPES = {
    "default": CascadeRCNNConfig(**DEFAULT),
    "fast": CascadeRCNNConfig(**FAST),
    "paper": CascadeRCNNConfig(  # Sec. 5.1.1, with the baseline FPN+
        **PAPER_FPN,
        shared_boxes=True,
        regions_per_image=256,
        flip_check=False,
        batch_size=1,
        accumulate=8,
        learning_rate=0.005,
        steps=180_000,
        decay_start=120 / 180,
    ),
}
MASK_RECIPES = {
    "default": MaskRCNNConfig(**DEFAULT, mask_convs=4),
    "fast": MaskRCNNConfig(**FAST),
    "paper": MaskRCNNConfig(  # Sec. 3.1
        **PAPER_FPN,
        regions_per_image=512,
        mask_convs=4,
        mask_channels=256,
        masks_per_image=128,
        accumulate=8,
        learning_rate=0.02,
        steps=160_000,
        decay_start=120 / 160,
    ),
}
