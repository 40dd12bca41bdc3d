"""COCO's metrics. hotcoco does the matching, and the tests compare it with pycocotools."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import hotcoco
import numpy as np

from common.data.masks import RLE
from common.evaluation.overlaps import find_overlaps
from common.evaluation.tables import DetectionTable, GroundTruthTable

OBJECTS_PER_PARTITION = 64
DETECTIONS_PER_BATCH = 2**20  # hotcoco needs about 300 bytes for each detection.


def compute_coco_metrics(
    detections: DetectionTable,
    ground_truth: GroundTruthTable,
    max_detections: int,
    gt_masks: Sequence[RLE] | None = None,
) -> tuple[dict[str, float | None], list[float | None]]:
    """The six summary values, and the AP of each class. A value without ground truth is None.

    With `gt_masks`, the IoU is that of masks and not of boxes.
    """
    detections = detections if gt_masks else replace(detections, masks=None)
    if np.bincount(ground_truth.image_indices).max() > 2 * OBJECTS_PER_PARTITION:
        detections = _rank_and_limit(detections, max_detections)
        detections, ground_truth = _partition_images(detections, ground_truth, gt_masks)

    # Classes are scored independently, so many detections are divided into batches of classes.
    num_classes = len(detections.class_names)
    batch_count = min(len(detections.scores) // DETECTIONS_PER_BATCH + 1, num_classes)
    precision = np.empty((10, 101, num_classes, 4))
    for index in range(batch_count):
        batch = detections.select(np.flatnonzero(detections.labels % batch_count == index))
        batch_precision = _compute_precision(batch, ground_truth, max_detections, gt_masks)
        precision[:, :, index::batch_count] = batch_precision[:, :, index::batch_count]
    summary = {
        "coco_ap": precision[..., 0],
        "coco_ap50": precision[0, ..., 0],
        "coco_ap75": precision[5, ..., 0],
        "coco_ap_small": precision[..., 1],
        "coco_ap_medium": precision[..., 2],
        "coco_ap_large": precision[..., 3],
    }
    per_class = [_average_defined(precision[:, :, label, 0]) for label in range(num_classes)]
    return {name: _average_defined(values) for name, values in summary.items()}, per_class


def convert_to_xywh(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def compute_mask_boxes(masks: Sequence[RLE]) -> np.ndarray:
    """The enclosing xyxy box of each mask."""
    xywh = np.reshape([hotcoco.mask.to_bbox(mask) for mask in masks], (-1, 4)).astype(np.float64)
    return np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])


def _compute_precision(
    detections: DetectionTable,
    ground_truth: GroundTruthTable,
    max_detections: int,
    gt_masks: Sequence[RLE] | None,
) -> np.ndarray:
    """The axes are 10 IoUs from 0.50 to 0.95, 101 recalls, class, and all/small/medium/large."""
    # All ids count from 1, because the COCO API reads id 0 as "no match".
    num_classes = len(detections.class_names)
    images = [{"id": i + 1, "width": 0, "height": 0} for i in range(ground_truth.num_images)]
    masks: Any = None
    if gt_masks:
        masks = list(detections.masks or ())
        image_indices = [*ground_truth.image_indices, *detections.image_indices]
        for index, mask in zip(image_indices, [*gt_masks, *masks], strict=True):
            images[index]["height"], images[index]["width"] = mask["size"]
    coco_gt = hotcoco.COCO.from_arrays(
        images,
        [{"id": label + 1, "name": str(label)} for label in range(num_classes)],
        ground_truth.image_indices + 1,
        ground_truth.labels + 1,
        convert_to_xywh(ground_truth.boxes),
        area=ground_truth.areas,
        iscrowd=ground_truth.ignored,
        segmentation=list(gt_masks) if gt_masks else None,
    )
    columns = [
        detections.image_indices + 1,
        convert_to_xywh(detections.boxes),
        detections.scores,
        detections.labels + 1,
    ]
    coco_detections = coco_gt.load_res(np.column_stack(columns), segmentation=masks)
    evaluator = hotcoco.COCOeval(coco_gt, coco_detections, "segm" if gt_masks else "bbox")
    evaluator.params.max_dets = [max_detections]
    evaluator.evaluate()
    evaluator.accumulate()
    return np.asarray(evaluator.eval["precision"])[..., -1]  # type: ignore[index]


def _average_defined(precision: np.ndarray) -> float | None:
    defined = precision[precision >= 0]  # -1 marks a class with no object in that area range.
    return float(defined.mean()) if defined.size else None


def _rank_and_limit(detections: DetectionTable, max_detections: int) -> DetectionTable:
    """Apply COCO's cap per image and class, and replace tied scores by COCO's order of them."""
    ranked = detections.select(np.lexsort((detections.image_indices, -detections.scores)))
    keys = ranked.image_indices * len(ranked.class_names) + ranked.labels
    order = np.argsort(keys, kind="stable")
    ranks_in_group = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    ranked = replace(ranked, scores=np.linspace(1, 0, len(keys)))
    return ranked.select(order[ranks_in_group < max_detections])


def _partition_images(
    detections: DetectionTable, ground_truth: GroundTruthTable, gt_masks: Sequence[RLE] | None
) -> tuple[DetectionTable, GroundTruthTable]:
    """Divide each crowded image into several, without separating a pair that could match.

    The COCO API holds a dense IoU matrix for every image at once. After this, its time and memory
    are linear in the number of objects, and its result is the same.
    """
    from scipy.sparse import coo_array, csgraph

    if gt_masks:  # Masks can match whenever their enclosing boxes intersect.
        overlaps = find_overlaps(
            replace(detections, boxes=compute_mask_boxes(detections.masks or ())),
            replace(ground_truth, boxes=compute_mask_boxes(gt_masks)),
            min_iou=0,
        )
    else:  # The margin below 0.5 allows for rounding.
        overlaps = find_overlaps(detections, ground_truth, 0.499, is_crowd=ground_truth.ignored)

    # The graph's nodes are the G objects, then the D detections.
    gt_count = len(ground_truth.labels)
    image_indices = np.concatenate([ground_truth.image_indices, detections.image_indices])
    edges = np.stack([overlaps.gt_indices, gt_count + overlaps.detection_indices])
    edges = edges[:, overlaps.is_same_class]
    graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(len(image_indices),) * 2)
    _, components = csgraph.connected_components(graph, directed=False)

    object_counts = np.bincount(ground_truth.image_indices, minlength=ground_truth.num_images)
    partition_counts = object_counts // OBJECTS_PER_PARTITION + 1
    offsets = np.cumsum(partition_counts) - partition_counts
    partitions = offsets[image_indices] + components % partition_counts[image_indices]
    return replace(detections, image_indices=partitions[gt_count:]), replace(
        ground_truth, image_indices=partitions[:gt_count], num_images=int(partition_counts.sum())
    )
