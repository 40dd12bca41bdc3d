"""The recipes of R-CNN and SPP-net.

A setting that is not named has the value that its config class declares.
"""

from common.recipes import (
    DEFAULT_CONVNEXT,
    DEFAULT_TRAINING,
    DEFAULT_VIT,
    PAPER_PROPOSALS,
    PAPER_VGG,
)
from rcnn.config import RCNNConfig, SPPNetConfig

FAST = RCNNConfig(
    regions_per_image=32,
    images_per_class=275,
    max_proposals=500,
    proposal_nms_iou=0.7,
    nms_iou=0.3,
    vote_iou=0.5,
    scale_range=(1.0, 1.0),
)
SPP_FAST = SPPNetConfig(
    frozen_stride=32,
    fc_sizes=(256, 256),
    full_rate_inputs=2048,
    images_per_class=400,
    mining_proposals=256,
    nms_iou=0.3,
    vote_iou=0.5,
)

RECIPES = {
    "default": FAST.with_settings(
        **DEFAULT_CONVNEXT,
        feature_stride=32,
        frozen_stride=8,
        warp_size=64,
        context=0.2,
        learning_rate=3e-3,
        pretrained_rate=0.08,
        images_per_class=550,
        mining_proposals=64,
        mining_images=2500,
        proposal_size_margin=2.0,
    ),
    "fast": FAST,
    "paper": RCNNConfig(  # Sec. 2.3 and Appendix C, with the VGG16 of Sec. 3.3
        **PAPER_VGG,
        **PAPER_PROPOSALS,
        frozen_stride=0,
        image_size=500,
        warp_size=224,
        feature_stride=32,
        regions_per_image=64,
        steps=70_000,
        decay_start=20 / 70,
        mining_proposals=2000,
        ridge_iou=0.6,
        ridge_lambda=1000.0,
    ),
}
SPP_RECIPES = {
    "default": SPP_FAST.with_settings(
        **DEFAULT_TRAINING,
        backbone=DEFAULT_VIT["backbone"],
        learning_rate=2e-3,
        fc_sizes=(512, 512),
        mining_images=1000,
        proposal_size_margin=2.0,
    ),
    "fast": SPP_FAST,
    "paper": SPPNetConfig(  # Sec. 4.1, at one scale
        **PAPER_VGG,
        learning_rate=1e-4,
        **PAPER_PROPOSALS,
        frozen_stride=32,
        short_side=688,
        image_size=2000,
        regions_per_image=64,
        background_ious=(0.1, 0.5),
        steps=300_000,
        decay_start=250 / 300,
        mining_proposals=2000,
        ridge_lambda=4000.0,
    ),
}
