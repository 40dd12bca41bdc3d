"""The settings that the recipes of several packages share."""

from typing import Any

PAPER_VGG: dict[str, Any] = {
    "backbone": "vgg16.tv_in1k",
    "fc_sizes": (4096, 4096),
    "dropout": 0.5,
    "positive_fraction": 0.25,
    "jitters": 0,
    "scale_range": (1.0, 1.0),
    "optimizer": "sgd",
    "pretrained_rate": 1.0,
    "weight_decay": 5e-4,
    "warmup": 0.0,
    "decay": "step",
    "nms_iou": 0.3,
    "flip_check": False,
}
PAPER_PROPOSALS: dict[str, Any] = {
    "proposals": 2000,
    "proposal_nms_iou": 1.0,
    "proposal_sizes": (0.04, 1.0),  # The authors' minimum is 20 px, in images of 500 px.
    "proposal_aspect": 25.0,
}

# Every `default` recipe has these.
DEFAULT_TRAINING: dict[str, Any] = {"optimizer": "muon", "batch_size": 4, "layer_norm": True}
# The `default` recipes of the models with an RoI head. docs/recipes.md gives the reasons.
DEFAULT_VIT: dict[str, Any] = DEFAULT_TRAINING | {
    "backbone": "vit_small_patch14_dinov2.lvd142m",
    "frozen_blocks": 4,
    "layer_decay": 0.85,
    "pretrained_rate": 0.03,
    "decay_start": 0.2,
    "full_rate_inputs": 512,
    "megapixels": 230.0,
    "max_megapixel_growth": 2.2,
    "object_size": 36.0,
    "crop_size": 288,
    "scale_range": (0.6, 1.5),
    "colour_jitter": 0.2,
    "rare_share": 0.5,
}
# The `default` recipes of R-CNN and the YOLOs, whose settings were chosen on VOC2007.
DEFAULT_CONVNEXT: dict[str, Any] = DEFAULT_TRAINING | {"backbone": "convnext_tiny.fb_in22k_ft_in1k"}
