"""All metrics of a set of detections, as one dictionary."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import hotcoco
import numpy as np

from common.data.dataset import Sample
from common.data.images import read_upright_size
from common.evaluation.coco import compute_coco_metrics, convert_to_xywh
from common.evaluation.counts import compute_image_level_rates, compute_threshold_metrics
from common.evaluation.error_ranking import analyze_errors
from common.evaluation.tables import DetectionTable, GroundTruthTable
from common.evaluation.validation import (
    check_iou_threshold,
    convert_to_array,
    convert_to_boxes,
    convert_to_indices,
)
from common.evaluation.voc import compute_ap_by_label, match_detections
from common.utils.errors import UserError, check_threshold

COCO_MAX_DETECTIONS = 100
# With fewer objects or a lower AP50 than these, equal scores do not show that nothing was lost.
MIN_OBJECT_COUNT, MIN_AP50 = 40, 0.25
# Such a comparison, as of int8 with float32, is on these metrics, by name and title.
COMPARED_METRICS = {"coco_ap50": "AP50", "coco_ap": "COCO AP", "mask_ap": "mask AP"}


def score_detections(
    detections: DetectionTable,
    samples: Sequence[Sample],
    class_names: Sequence[str],
    threshold: float | None = None,
    iou_threshold: float = 0.5,
) -> dict[str, Any]:
    """The VOC and COCO AP of `detections` on `samples`, whose labels index `class_names`.

    A score `threshold` never affects AP. It adds the curves, the counts and the error analysis.
    `iou_threshold` applies to everything but COCO's metrics, which have their own thresholds.
    """
    iou_threshold = check_iou_threshold(iou_threshold)
    check_threshold(threshold)
    if all(sample.ignored.all() for sample in samples):
        raise UserError("These images have no objects to score against, other than ignored ones.")
    detections = _align_labels(_check_detections(detections, len(samples)), class_names)
    ground_truth = GroundTruthTable.from_samples(samples)
    ranking = match_detections(detections, ground_truth, iou_threshold)
    gt_counts, names = ranking.gt_counts, detections.class_names
    max_detections = _choose_max_detections(ground_truth)
    coco_summary, coco_aps = compute_coco_metrics(detections, ground_truth, max_detections)
    voc_aps = compute_ap_by_label(ranking.detections.labels, ranking.is_true_positive, gt_counts)

    per_class: dict[str, dict[str, Any]] = {
        names[label]: {
            "objects": int(gt_counts[label]),
            "voc07_ap": ap.eleven_point,
            "voc_ap": ap.all_point,
            "coco_ap": coco_aps[label],
        }
        for label, ap in voc_aps.items()
    }
    scores = {
        "images": len(samples),
        "iou_threshold": iou_threshold,
        "voc07_map": float(np.mean([ap.eleven_point for ap in voc_aps.values()])),
        "voc_map": float(np.mean([ap.all_point for ap in voc_aps.values()])),
        **coco_summary,
        "coco_max_detections": max_detections,
        "per_class": per_class,
        "classes_without_ground_truth": [
            names[label] for label in np.unique(detections.labels) if not gt_counts[label]
        ],
    }
    if detections.masks is not None and any(sample.segmentations for sample in samples):
        scores |= _compute_mask_metrics(detections, samples, ground_truth, max_detections)
    if threshold is not None:
        threshold = float(threshold)
        overall, metrics_by_label = compute_threshold_metrics(ranking, threshold)
        image_rates = compute_image_level_rates(detections, ground_truth, threshold)
        for label, metrics in metrics_by_label.items():
            per_class[names[label]] |= metrics | {"in_image": image_rates[label]}
        scores |= overall | analyze_errors(ranking, samples, threshold)
    return scores


def _check_detections(detections: DetectionTable, num_images: int) -> DetectionTable:
    scores = convert_to_array(detections.scores, "scores", (None,))
    count, names = len(scores), detections.class_names
    if detections.masks is not None and len(detections.masks) != count:
        raise UserError(f"Got {len(detections.masks)} masks for {count} scores.")
    return DetectionTable(
        convert_to_indices(detections.image_indices, "image_indices", count, num_images),
        convert_to_indices(detections.labels, "labels", count, len(names)),
        convert_to_boxes(detections.boxes, "boxes", count),
        scores,
        names,
        detections.masks,
    )


def can_reveal_loss(scores: Mapping[str, Any]) -> bool:
    """Whether a less accurate copy of the detector, such as one in int8, would score lower."""
    object_count = sum(row["objects"] for row in scores["per_class"].values())
    return object_count >= MIN_OBJECT_COUNT and scores["coco_ap50"] >= MIN_AP50


def _align_labels(detections: DetectionTable, class_names: Sequence[str]) -> DetectionTable:
    """Convert to the data's labels. Classes that only the detector has are appended to them."""
    all_names = list(dict.fromkeys([*class_names, *detections.class_names]))
    labels_by_name = {name: label for label, name in enumerate(all_names)}
    new_labels = np.array([labels_by_name[name] for name in detections.class_names], np.int64)
    return replace(detections, labels=new_labels[detections.labels], class_names=all_names)


def _choose_max_detections(ground_truth: GroundTruthTable) -> int:
    """COCO's cap per image and class, unless a perfect detector would exceed it."""
    keys = ground_truth.labels * ground_truth.num_images + ground_truth.image_indices
    max_count = int(np.unique(keys, return_counts=True)[1].max())
    return COCO_MAX_DETECTIONS if max_count <= COCO_MAX_DETECTIONS else 2 * max_count


def _compute_mask_metrics(
    detections: DetectionTable,
    samples: Sequence[Sample],
    ground_truth: GroundTruthTable,
    max_detections: int,
) -> dict[str, Any]:
    """An object without a mask is ignored, as a crowd that fills its box."""
    gt_masks, lacks_mask = [], []
    for sample in samples:
        if not all(sample.size):
            sample = replace(sample, size=read_upright_size(sample.path))
        for rle, box in zip(sample.encode_masks(), convert_to_xywh(sample.boxes), strict=True):
            gt_masks.append(rle or dict(hotcoco.mask.fr_bbox(box, *sample.size)))
            lacks_mask.append(rle is None)
    ground_truth = replace(ground_truth, ignored=ground_truth.ignored | lacks_mask)
    if ground_truth.ignored.all():
        return {}
    summary, _ = compute_coco_metrics(detections, ground_truth, max_detections, gt_masks)
    return {f"mask_{name}": summary[f"coco_{name}"] for name in ("ap", "ap50", "ap75")}
