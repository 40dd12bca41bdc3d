"""NMS against its reference version and torchvision, and what follows it in post-processing."""

import pytest
import torch
from helpers import create_random_boxes
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

from common.config import Config
from common.ops.kernels.exportable import MAX_PAIR_COUNT
from common.ops.kernels.nms import _run_torchvision_nms
from common.ops.nms import nms, nms_reference
from common.ops.postprocess import (
    apply_box_voting,
    apply_class_nms,
    select_detections,
)
from common.structures import Detections

seeds = st.integers(0, 2**31)
thresholds = st.sampled_from([0, 0.1, 0.3, 0.5, 0.7, 1])


def create_scored_boxes(count, seed, has_ties=False):
    boxes = create_random_boxes(count, seed)
    scores = torch.rand(count, generator=torch.Generator().manual_seed(seed))
    # Rounding gives tied scores, boxes with no area, and IoUs exactly at the threshold.
    return ((boxes / 20).round(), (scores * 10).round()) if has_ties else (boxes, scores)


def build_detections(boxes, scores, labels):
    boxes = torch.as_tensor(boxes, dtype=torch.float32)
    return Detections(boxes, torch.as_tensor(scores), torch.as_tensor(labels), boxes)


@given(seeds, st.sampled_from([0, 1, 7, 100]), thresholds, st.booleans())
def test_nms_reference_agrees_with_torchvision(seed, count, threshold, has_ties):
    boxes, scores = create_scored_boxes(count, seed, has_ties)
    expected = ops.nms(boxes, scores, float(threshold))
    assert torch.equal(nms_reference(boxes, scores, threshold), expected)


@given(seeds, st.sampled_from([0, 1, 7, 100]), thresholds, st.booleans())
def test_nms_kernel_agrees_with_reference(seed, count, threshold, has_ties):
    boxes, scores = create_scored_boxes(count, seed, has_ties)
    assert torch.equal(nms(boxes, scores, threshold), nms_reference(boxes, scores, threshold))


@given(seeds, thresholds, st.booleans())
def test_bucketed_nms_of_many_boxes_agrees_with_torchvision(seed, threshold, has_ties):
    boxes, scores = create_scored_boxes(2000, seed, has_ties)
    assert torch.equal(nms(boxes, scores, threshold), ops.nms(boxes, scores, float(threshold)))


@pytest.mark.parametrize("run_nms", [nms, _run_torchvision_nms])
@given(seeds, st.integers(0, 400), st.none() | st.integers(0, 50))
def test_grouped_nms_agrees_with_torchvision(run_nms, seed, count, top_k):
    boxes, scores = create_scored_boxes(count, seed)
    groups = torch.randint(4, (count,), generator=torch.Generator().manual_seed(seed))
    expected = ops.batched_nms(boxes, scores, groups, 0.4)[:top_k]
    assert torch.equal(run_nms(boxes, scores, 0.4, groups, top_k), expected)


def test_select_detections_drops_scores_up_to_the_threshold():
    rois, scores = torch.tensor([[0.0, 0, 9, 9]]), torch.tensor([[0.25, 0.5]])
    config = Config(score_threshold=0.25)
    detections = select_detections(rois, scores, torch.zeros(1, 2, 4), (20, 20), config)
    assert detections.labels.tolist() == [1]


def test_class_nms_clips_boxes_and_drops_those_outside_the_image():
    candidates = build_detections([[-5, -5, 50, 50], [45, 0, 60, 10]], [0.5, 0.9], [0, 0])
    assert apply_class_nms(candidates, (30, 40), Config()).boxes.tolist() == [[0, 0, 40, 30]]


def test_box_voting_averages_overlapping_boxes_of_one_class():
    boxes = [[0, 0, 90, 90], [9, 0, 99, 90], [0, 9, 90, 99], [60, 0, 150, 90]]
    candidates = build_detections(boxes, [0.8, 0.4, 0.7, 0.6], [0, 0, 1, 0])
    with torch.autocast("cpu"):
        voted = apply_class_nms(candidates, (200, 200), Config(vote_iou=0.5))
    # Half the score has an eighth of the weight, so the first box moves by a ninth of 9 pixels.
    torch.testing.assert_close(voted.boxes, torch.tensor([[1.0, 0, 91, 90], *boxes[2:]]))
    torch.testing.assert_close(voted.scores, torch.tensor([0.8, 0.7, 0.6]))


def test_box_voting_accepts_zero_boxes():
    candidates = build_detections(create_random_boxes(0), torch.empty(0), torch.empty(0).long())
    assert apply_class_nms(candidates, (200, 200), Config(vote_iou=0.5)).boxes.shape == (0, 4)


@pytest.mark.parametrize("nms_iou", [0.7, 1.0])
def test_boxes_that_nms_keeps_apart_do_not_vote_on_each_other(nms_iou):
    candidates = build_detections([[0, 0, 100, 100], [25, 0, 125, 100]], [0.9, 0.8], [0, 0])
    voted = apply_class_nms(candidates, (200, 200), Config(vote_iou=0.5, nms_iou=nms_iou))
    torch.testing.assert_close(voted.boxes, candidates.boxes)


@pytest.mark.parametrize("class_count", [1, 2, 20])
def test_chunked_box_voting_matches_unchunked(class_count):
    boxes, scores = create_scored_boxes(3000, 0)
    candidates = build_detections(boxes, 0.1 + scores, torch.arange(3000) % class_count)
    kept = apply_class_nms(candidates, (9999, 9999), Config())
    assert len(kept) * len(candidates) > 2 * MAX_PAIR_COUNT
    voted = apply_class_nms(candidates, (9999, 9999), Config(vote_iou=0.5))
    torch.testing.assert_close(voted.boxes, apply_box_voting(kept, candidates, 0.5))
