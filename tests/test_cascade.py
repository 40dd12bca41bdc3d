"""What Cascade R-CNN adds to Faster R-CNN."""

import pytest
import torch
from helpers import build_model

from common.structures import Targets

FEATURES = {stride: torch.ones(1, 16, 256 // stride, 256 // stride) for stride in (8, 16, 32)}
PROPOSALS = [torch.tensor([[20.0, 20, 120, 120]])]


@pytest.fixture
def model():
    """Each head moves a box right by 1 in its own unit: by 10%, 5% and 3.3% of the width."""
    model = build_model("cascade-rcnn", num_classes=1, jitters=0, predict_iou=False)
    for head, logit in zip(model.get_roi_heads(), (-1.0, 0.0, 2.0), strict=True):
        head.regressor.weight.data.zero_()
        head.regressor.bias.data = torch.tensor([1.0, 0, 0, 0])
        head.classifier.weight.data.zero_()
        head.classifier.bias.data = torch.tensor([logit, 0])
    return model


def test_each_head_refines_the_boxes_of_the_one_before(model):
    (detections,) = model.detect_in_rois(FEATURES, PROPOSALS, [(256, 256)])
    expected = PROPOSALS[0] + (10 + 5 + 10 / 3) * torch.tensor([1, 0, 1, 0])
    torch.testing.assert_close(detections.boxes, expected)


def test_score_is_the_mean_of_the_classifiers(model):
    (detections,) = model.detect_in_rois(FEATURES, PROPOSALS, [(256, 256)])
    expected = torch.tensor([-1.0, 0, 2]).sigmoid().mean(dim=0, keepdim=True)
    torch.testing.assert_close(detections.scores, expected)


@pytest.mark.parametrize(
    ("gt_shift", "expected"), [(30, [1, 1, 1]), (34, [0, 1, 0]), (37, [0, 0, 0])]
)
def test_each_head_labels_refined_boxes_by_its_own_iou(model, gt_shift, expected):
    """The RoI lags the object by `gt_shift` less 0, 10 and 15 px. The limits are 33, 25 and 18."""
    gt_boxes = PROPOSALS[0] + gt_shift * torch.tensor([1, 0, 1, 0])
    targets, foreground_counts = Targets(gt_boxes, torch.tensor([0]), torch.tensor([False])), []

    def record_labels(class_logits, labels):
        foreground_counts.append(int((labels == 0).sum()) - 1)  # The ground truth is one RoI.
        return class_logits.sum()

    for head in model.get_roi_heads():
        head.compute_class_loss = record_labels
    model.compute_roi_losses(FEATURES, PROPOSALS, [targets])
    assert foreground_counts == expected
