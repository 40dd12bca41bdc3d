import json
import tarfile
from dataclasses import replace
from unittest.mock import Mock

import hotcoco
import numpy as np
import pytest
import torch
from evaluation_helpers import make_detections, make_disjoint_boxes
from helpers import create_random_boxes, create_sample
from test_metrics import TEXTBOOK_RANKING

import rcnn_family
from benchmarks.peers.evaluation import create_pycocotools_evaluator
from common.evaluation import coco
from common.evaluation.overlaps import find_overlaps
from common.evaluation.recall import compute_proposal_metrics, compute_recall_curve
from common.evaluation.scoring import score_detections
from common.evaluation.tables import DetectionTable, GroundTruthTable
from common.evaluation.voc import find_best_f1_threshold
from common.ops.boxes import box_iou

COCO_KEYS = [f"coco_ap{end}" for end in ("", "50", "75", "_small", "_medium", "_large")]


@pytest.fixture
def textbook_scores():
    gt_boxes = iter(make_disjoint_boxes(11))
    detections = make_detections(
        [next(gt_boxes) if x else [0, 50, 9, 60] for x in TEXTBOOK_RANKING]
    )
    samples = [create_sample(make_disjoint_boxes(11))]
    return score_detections(detections, samples, ["a"], threshold=detections.scores[4])


def test_map_of_textbook_detections(textbook_scores):
    assert textbook_scores["voc_map"] == pytest.approx(0.671786, abs=1e-6)


def test_counts_include_a_score_equal_to_the_threshold(textbook_scores):
    actual = [textbook_scores[key] for key in ("precision", "recall", "f1")]
    assert actual == [4 / 5, 4 / 11, 1 / 2]


def test_break_even_point_does_not_depend_on_the_threshold(textbook_scores):
    assert (
        textbook_scores["break_even"] == textbook_scores["per_class"]["a"]["break_even"] == 7 / 11
    )


def test_precision_curve_samples_the_envelope(textbook_scores):
    curve = textbook_scores["per_class"]["a"]["precision_curve"]
    assert (curve[27], curve[28], curve[91]) == (1, 0.8, 0)


def test_image_level_counts():
    """The class is in images 0 to 2, is detected in 1 to 6 and 10, and is ignored in 10 and 11."""
    samples = [create_sample(make_disjoint_boxes(int(index < 3))) for index in range(10)]
    samples += [create_sample(make_disjoint_boxes(1), ignored=[True])] * 2
    detections = make_detections(make_disjoint_boxes(1) * 7)
    detections = replace(detections, image_indices=np.array([1, 2, 3, 4, 5, 6, 10]))
    counts = score_detections(detections, samples, ["a"], 0)["per_class"]["a"]["in_image"]
    keys = "true_positives", "false_positives", "true_negatives", "false_negatives"
    assert [counts[key] for key in keys] == [2, 4, 3, 1]


def test_image_level_counts_include_a_score_equal_to_the_threshold():
    scores = score_detections(
        make_detections([0, 0, 9, 9]), [create_sample([0, 0, 9, 9])], "a", 0.9
    )
    assert scores["per_class"]["a"]["in_image"]["true_positives"] == 1


def test_confusion_matrix_has_true_classes_as_rows():
    matched, confused, missed, ignored, background = make_disjoint_boxes(5)
    sample = create_sample([matched, confused, missed, ignored], [0, 0, 1, 1], [False] * 3 + [True])
    boxes = [matched, matched, confused, ignored, background, missed]
    scores = score_detections(make_detections(boxes, [0, 0, 1, 1, 1, 1], "ab"), [sample], "ab", 0.2)
    assert scores["confusion"] == {
        "classes": ["a", "b", "background"],
        "counts": [[1, 1, 0], [0, 0, 1], [1, 1, 0]],
        "cells": [[0, 0, 1], [0, 1, 1], [1, 2, 1], [2, 0, 1], [2, 1, 1]],
    }


def test_confusion_matrix_of_many_classes_is_only_sparse():
    boxes, labels, names = make_disjoint_boxes(201), range(201), list(map(str, range(201)))
    detections, samples = make_detections(boxes, labels, names), [create_sample(boxes, labels)]
    confusion = score_detections(detections, samples, names, 0)["confusion"]
    assert (confusion["counts"], confusion["cells"]) == (None, [[k, k, 1] for k in labels])


def test_duplicate_falls_back_to_another_object_in_coco_but_not_in_voc():
    samples = [create_sample([[0, 0, 100, 100], [0, 0, 100, 98]])]
    scores = score_detections(make_detections([[0, 0, 100, 100]] * 2), samples, ["a"])
    assert (scores["voc_map"], scores["coco_ap"]) == pytest.approx((0.5, 1))


@pytest.mark.parametrize(
    ("height", "iou_threshold", "expected"), [(5, 0.5, 1), (5, 0.51, 0), (1, 0.1, 1), (10, 1, 1)]
)
def test_iou_must_reach_the_iou_threshold(height, iou_threshold, expected):
    detections, samples = make_detections([0, 0, 10, height]), [create_sample([0, 0, 10, 10])]
    scores = score_detections(detections, samples, ["a"], 0, iou_threshold)
    assert scores["voc_map"] == scores["true_positives"] == expected


def test_ignored_objects_cause_no_false_positive_or_false_negative():
    ignored, scored, undetected = make_disjoint_boxes(3)
    samples = [create_sample([ignored, scored, undetected], ignored=[True, False, True])]
    scores = score_detections(make_detections([ignored, ignored, scored]), samples, ["a"])
    assert (scores["voc07_map"], scores["coco_ap"]) == pytest.approx((1, 1))


def test_evaluation_matches_classes_by_name_and_reports_unknown_classes():
    detections = make_detections(make_disjoint_boxes(2), [0, 1], ["zebra", "cat"])
    scores = score_detections(
        detections, [create_sample(make_disjoint_boxes(2)[1])], ["cat", "dog"]
    )
    assert {name: row["voc_ap"] for name, row in scores["per_class"].items()} == {"cat": 1}
    assert scores["classes_without_ground_truth"] == ["zebra"]


def test_no_detections_score_zero():
    scores = score_detections(
        make_detections([]), [create_sample(make_disjoint_boxes(2))], ["a"], 0.5
    )
    assert (scores["voc07_map"], scores["coco_ap"], scores["coco_ap_large"]) == (0, 0, None)


def test_perfect_detections_in_a_crowded_image_score_one():
    boxes = make_disjoint_boxes(150)
    scores = score_detections(make_detections(boxes), [create_sample(boxes)], ["a"])
    assert (scores["coco_ap"], scores["coco_max_detections"]) == pytest.approx((1, 300))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scores": np.ones(3)}, r"must have shape \(3,\); got \(2,\)"),
        ({"labels": np.array([0, -1])}, "labels must be integers from 0 to 0"),
        ({"image_indices": np.array([0, 1])}, "image_indices must be integers from 0 to 0"),
        ({"boxes": np.array([[5, 5, 1, 1]] * 2)}, "x2 >= x1"),
        ({"scores": np.array([1, np.nan])}, "finite"),
    ],
)
def test_invalid_detection_table_is_refused(changes, message):
    detections = replace(make_detections(make_disjoint_boxes(2)), **changes)
    with pytest.raises(rcnn_family.UserError, match=message):
        score_detections(detections, [create_sample([0, 0, 9, 9])], ["a"])


@pytest.mark.parametrize(
    ("scores", "expected"), [([0.9, 0.7, 0.5, 0.3, 0.1], 0.6), ([0.9, 0.5, 0.5, 0.5, 0.5], 0.7)]
)
def test_best_f1_threshold_lies_between_two_distinct_scores(scores, expected):
    detections = make_detections(make_disjoint_boxes(5), scores=scores)
    ground_truth = GroundTruthTable.from_samples([create_sample(make_disjoint_boxes(2))])
    assert find_best_f1_threshold(detections, ground_truth) == pytest.approx(expected)


def make_random_case(seed, object_counts, detection_count):
    """Noisy copies of the objects, with tied scores. Every seventh object is a crowd."""
    rng = np.random.default_rng(seed)
    samples = [
        create_sample(
            create_random_boxes(n, seed + n, side=200),
            rng.integers(3, size=n),
            np.arange(n) % 7 == 4,
        )
        for n in object_counts
    ]
    ground_truth = GroundTruthTable.from_samples(samples)
    indices = rng.integers(sum(object_counts), size=detection_count)
    boxes = ground_truth.boxes[indices] + rng.uniform(0, 8, (len(indices), 4)).cumsum(axis=1) - 6
    labels, scores = rng.integers(3, size=len(indices)), rng.random(len(indices)).round(2)
    detections = DetectionTable(ground_truth.image_indices[indices], labels, boxes, scores, "abc")
    return detections, samples, ground_truth


@pytest.mark.parametrize("object_counts", [(0, 3, 12), (20, 140)], ids=["sparse", "partitioned"])
@pytest.mark.parametrize("seed", range(8))
def test_coco_metrics_match_pycocotools(object_counts, seed):
    detections, samples, ground_truth = make_random_case(seed, object_counts, 400)
    scores = score_detections(detections, samples, "abc")
    actual = [-1 if scores[key] is None else scores[key] for key in COCO_KEYS]
    assert actual == pytest.approx(
        create_pycocotools_evaluator(detections, ground_truth)(), abs=1e-12
    )


@pytest.mark.parametrize("batch_size, expected_batch_count", [(150, 2), (1, 4)])
def test_coco_metrics_in_class_batches_match_pycocotools(
    batch_size, expected_batch_count, monkeypatch
):
    detections, samples, ground_truth = make_random_case(0, (3, 12), 200)
    expected = create_pycocotools_evaluator(detections, ground_truth)()
    compute_precision = Mock(wraps=coco._compute_precision)
    monkeypatch.setattr(coco, "_compute_precision", compute_precision)
    monkeypatch.setattr(coco, "DETECTIONS_PER_BATCH", batch_size)
    scores = score_detections(detections, samples, "abcd")  # Class d has no detections.
    actual = [-1 if scores[key] is None else scores[key] for key in COCO_KEYS]
    assert actual == pytest.approx(expected, abs=1e-12)
    assert compute_precision.call_count == expected_batch_count


def test_partitioned_mask_metrics_match_unpartitioned(monkeypatch):
    detections, _, ground_truth = make_random_case(0, (5, 30), 90)
    masks, gt_masks = (
        [dict(hotcoco.mask.fr_bbox(box, 500, 500)) for box in coco.convert_to_xywh(table.boxes)]
        for table in (detections, ground_truth)
    )
    detections = replace(detections, masks=masks)
    expected, _ = coco.compute_coco_metrics(detections, ground_truth, 20, gt_masks)
    monkeypatch.setattr(coco, "OBJECTS_PER_PARTITION", 2)
    assert coco.compute_coco_metrics(detections, ground_truth, 20, gt_masks)[0] == expected


def test_object_without_a_mask_is_ignored_in_mask_ap():
    boxes = make_disjoint_boxes(2)
    sample = replace(create_sample(boxes), segmentations=(b"[[0, 0, 10, 0, 10, 10, 0, 10]]", b""))
    detections = replace(make_detections(boxes[0]), masks=sample.encode_masks()[:1])
    assert score_detections(detections, [sample], ["a"])["mask_ap"] == pytest.approx(1)


def test_crowded_image_reaches_the_coco_api_in_small_partitions(monkeypatch):
    image_ids, from_arrays = [], hotcoco.COCO.from_arrays

    class RecordingCoco:
        @staticmethod
        def from_arrays(images, categories, gt_image_ids, *args, **options):
            image_ids.extend(gt_image_ids)
            return from_arrays(images, categories, gt_image_ids, *args, **options)

    monkeypatch.setattr(hotcoco, "COCO", RecordingCoco)
    boxes = make_disjoint_boxes(1000)
    score_detections(make_detections(boxes), [create_sample(boxes)], ["a"])
    assert np.bincount(image_ids).max() <= coco.OBJECTS_PER_PARTITION


def test_sparse_overlaps_match_dense_iou_matrix():
    detections, _, ground_truth = make_random_case(0, (9, 0, 30), 100)
    expected = box_iou(torch.tensor(detections.boxes), torch.tensor(ground_truth.boxes)).numpy()
    expected *= (expected >= 0.1) & (
        detections.image_indices[:, None] == ground_truth.image_indices
    )
    overlaps, actual = find_overlaps(detections, ground_truth, 0.1), np.zeros_like(expected)
    actual[overlaps.detection_indices, overlaps.gt_indices] = overlaps.ious
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.fixture
def proposals_and_samples():
    samples = [create_sample(make_disjoint_boxes(4), [0, 0, 1, 1], [False, False, False, True])]
    return [torch.tensor([[40.0, 0, 50, 10], [200, 0, 210, 10], [0, 0, 10, 5]])], samples


def test_recall_curve_weights_classes_equally(proposals_and_samples):
    assert compute_recall_curve(*proposals_and_samples).tolist() == [0, 0.5, 0.5, 0.75]


def test_proposal_metrics_weight_classes_equally(proposals_and_samples):
    metrics = compute_proposal_metrics(*proposals_and_samples)
    assert (metrics["proposal_recall"], metrics["proposal_mabo"]) == pytest.approx((0.75, 0.625))


def test_proposals_of_wrong_shape_are_refused():
    with pytest.raises(rcnn_family.UserError, match=r"proposals\[0\] .* got \(2, 5\)"):
        compute_proposal_metrics([torch.zeros(2, 5)], [create_sample([0, 0, 9, 9])])


def test_voc07_aps_match_published_values(real_data, tmp_path):
    oracle = real_data / "oracles" / "voc07"
    for name in ("detections", "test-annotations"):
        with tarfile.open(oracle / f"{name}.tar.gz") as archive:
            archive.extractall(tmp_path / name, filter="data")
    scores = rcnn_family.evaluate_detections(tmp_path / "detections", tmp_path / "test-annotations")
    actual = {name: row["voc07_ap"] for name, row in scores["per_class"].items()}
    expected = json.loads((oracle / "expected_ap.json").read_text())
    assert actual == pytest.approx(expected, abs=1e-3)
    assert scores["voc07_map"] == pytest.approx(0.539744, abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "key", "expected"),
    [("bbox", "coco_ap", 0.5045806987), ("segm", "mask_ap", 0.3195452759)],
)
def test_coco_ap_matches_published_value(real_data, kind, key, expected):
    oracle = real_data / "oracles" / "coco100"
    results_path = oracle / f"instances_val2014_fake{kind}100_results.json"
    scores = rcnn_family.evaluate_detections(results_path, oracle / "instances_val2014_100.json")
    assert scores[key] == pytest.approx(expected, abs=1e-10)
