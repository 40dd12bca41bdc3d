"""Each ablation: the variants that a paper compares, its figures, and our settings for them."""

from typing import Any, NamedTuple

import fast_rcnn
import faster_rcnn
import rcnn
import yolo
from benchmarks.claims.verdicts import Claim
from common.training.spec import ModelSpec


class Variant(NamedTuple):
    name: str
    paper: float | None  # its figure, if the paper has one
    settings: dict[str, Any]


class Ablation(NamedTuple):
    title: str
    spec: ModelSpec
    source: str  # what the paper's figures are
    variants: list[Variant]
    claim: Claim | None = None  # None if the paper compares no two of the variants.


NO_VOTING: dict[str, Any] = {"vote_iou": None}
NO_REGRESSION = NO_VOTING | {"box_weights": (1e9,) * 4}  # Decoding divides the box deltas by these.
L2 = {"smooth_l1_beta": 1e3, "box_loss_weight": 1e3}  # This is x^2 / 2, as no error reaches beta.


def _use_rpn_proposals(count: int) -> dict[str, Any]:
    return {"test_proposals": (2000, count)}


def _use_search_proposals(count: int) -> dict[str, Any]:
    return {"proposals": count}


# These change a run that has been trained, as it is loaded.
DETECTION_ABLATIONS = [
    Ablation(
        "Box regression",
        rcnn.SPEC,
        "R-CNN, Table 3: VGG16",
        [
            Variant("off", 62.2, NO_REGRESSION),
            Variant("on", 66.0, NO_VOTING),
            Variant("on, with box voting", None, {}),
        ],
        Claim("on", "off"),
    ),
    Ablation(
        "Scoring",
        rcnn.SPEC,
        "R-CNN, Appendix B: AlexNet, no box regression",
        [
            Variant("softmax", 50.9, NO_REGRESSION | {"scoring": "softmax"}),
            Variant("SVMs", 54.2, NO_REGRESSION),
        ],
        Claim("SVMs", "softmax"),
    ),
    Ablation(
        "Truncated SVD",
        fast_rcnn.SPEC,
        "Fast R-CNN, Table 4: VGG16",
        [Variant("whole", 66.9, {}), Variant("a quarter of fc6", 66.6, {"svd_ranks": (128,)})],
        Claim("a quarter of fc6", "whole", tolerance=0.01),
    ),
    Ablation(
        "Proposals from Selective Search",
        fast_rcnn.SPEC,
        "Faster R-CNN, Table 2: ZF",
        [
            Variant(str(n), 58.7 if n == 2000 else None, _use_search_proposals(n))
            for n in (100, 300, 1000, 2000)
        ],
    ),
    Ablation(
        "Proposals from the RPN",
        faster_rcnn.SPEC,
        "Faster R-CNN, Table 2: ZF, its detector trained on Selective Search",
        [
            Variant(str(count), figure, _use_rpn_proposals(count))
            for count, figure in ((10, None), (100, 55.1), (300, 56.8), (1000, 56.3))
        ],
        Claim("300", "1000", tolerance=0.01),
    ),
    Ablation(
        "Input size",
        yolo.V2_SPEC,
        "YOLO v2, Table 3: trained on 07+12",
        [
            Variant(f"{size} px", figure, {"image_size": size})
            for size, figure in ((288, 69.0), (416, 76.8), (544, 78.6))
        ],
        Claim("544 px", "288 px"),
    ),
]

# These change the `fast` recipe, so each variant is trained.
TRAINING_ABLATIONS = [
    Ablation(
        "Fine-tuning the convolutions",
        rcnn.SPEC,
        "R-CNN, Table 2: AlexNet's pool5, VOC2007",
        [Variant("without", 44.2, {"frozen_stride": 32}), Variant("with", 47.3, {})],
        Claim("with", "without"),
    ),
    Ablation(
        "The multi-task loss",
        fast_rcnn.SPEC,
        "Fast R-CNN, Table 6: VGG16, VOC2007",
        [Variant("stage-wise", 64.0, {"stage_wise": True}), Variant("joint", 66.9, {})],
        Claim("joint", "stage-wise"),
    ),
    Ablation(
        "The box loss",
        fast_rcnn.SPEC,
        "Fast R-CNN, Sec. 2.3, prefers smooth L1, and gives no figure",
        [Variant("L2", None, L2), Variant("smooth L1", None, {"smooth_l1_beta": 1.0})],
        Claim("smooth L1", "L2"),
    ),
    Ablation(
        "Pooling",
        fast_rcnn.SPEC,
        "Mask R-CNN, Table 2: ResNet-50, COCO mask AP",
        [Variant("RoIPool", 26.9, {"pooling": "max"}), Variant("RoIAlign", 30.3, {})],
        Claim("RoIAlign", "RoIPool", "coco_ap"),
    ),
    Ablation(
        "Feature maps",
        faster_rcnn.SPEC,
        "FPN, Table 3: ResNet-50, COCO AP",
        [Variant("one", 31.6, {"fpn": False}), Variant("FPN", 33.9, {})],
        Claim("FPN", "one", "coco_ap"),
    ),
]
