"""The Faster R-CNN that the time-to-accuracy benchmark starts from."""

from typing import Any

# These settings give the `fast` recipe the papers' losses and scores, and milder augmentation.
SAMPLED_LOSS_SETTINGS: dict[str, Any] = {
    "rpn_loss": "sampled",
    "anchor_offset": 0.0,
    "train_proposals": (1000, 500),
    "jitters": 8,
    "box_loss": "smooth_l1",
    "predict_iou": False,
    "nms_iou": 0.45,
    "vote_iou": None,
    "scale_range": (0.85, 1.15),
    "colour_jitter": 0.0,
}
