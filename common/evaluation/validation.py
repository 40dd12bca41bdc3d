"""Checks of the shapes, types and values that enter the evaluation."""

import operator
from typing import Any

import numpy as np

from common.utils.errors import UserError


def convert_to_array(values: Any, name: str, shape: tuple[int | None, ...]) -> np.ndarray:
    """A list, an array or a tensor as finite float64 values. None in `shape` is any size."""
    if hasattr(values, "detach"):  # Importing torch would double the time to score a results file.
        values = values.detach().cpu().double()
    try:
        array = np.asarray(values).astype(np.float64, casting="same_kind", copy=False)
    except (TypeError, ValueError):
        raise UserError(f"{name} must be an array of numbers; got {values!r:.80}.") from None
    if array.shape == (0,):  # An empty list has no second dimension.
        array = array.reshape(0, *(size or 0 for size in shape[1:]))
    if array.ndim != len(shape) or any(
        expected not in (None, actual) for expected, actual in zip(shape, array.shape, strict=True)
    ):
        raise UserError(
            f"{name} must have shape {str(shape).replace('None', 'N')}; got {array.shape}."
        )
    if not np.isfinite(array).all():
        raise UserError(f"{name} must be finite; got {array[~np.isfinite(array)][0]}.")
    return array


def convert_to_boxes(values: Any, name: str, count: int | None = None) -> np.ndarray:
    boxes = convert_to_array(values, name, (count, 4))
    if (is_inverted := (boxes[:, 2:] < boxes[:, :2]).any(axis=1)).any():
        raise UserError(
            f"{name} must be (x1, y1, x2, y2) with x2 >= x1 and y2 >= y1; got "
            f"{boxes[is_inverted][0].tolist()}."
        )
    return boxes


def convert_to_indices(values: Any, name: str, count: int | None, limit: int) -> np.ndarray:
    """`count` integers from 0 to `limit` - 1."""
    array = convert_to_array(values, name, (count,))
    if (is_invalid := (array != array.round()) | (array < 0) | (array >= limit)).any():
        raise UserError(
            f"{name} must be integers from 0 to {limit - 1}; got {array[is_invalid][0]:g}."
        )
    return array.astype(np.int64)


def check_count(value: Any, name: str, minimum: int = 0) -> int:
    try:
        if (count := operator.index(value)) >= minimum:
            return count
    except TypeError:
        pass
    raise UserError(f"{name} must be an integer of at least {minimum}; got {value!r}.")


def check_ranking(is_true_positive: Any, gt_count: int) -> np.ndarray:
    """`is_true_positive` as an array of 0 and 1."""
    ranking = convert_to_indices(is_true_positive, "is_true_positive", None, limit=2)
    if ranking.sum() > check_count(gt_count, "gt_count", minimum=1):
        raise UserError(
            f"The ranking has {ranking.sum()} true positives, but gt_count is {gt_count}."
        )
    return ranking


def check_iou_threshold(value: Any) -> float:
    iou_threshold = float(convert_to_array(value, "iou_threshold", ()))
    if not 0 < iou_threshold <= 1:
        raise UserError(f"iou_threshold must be above 0 and at most 1; got {iou_threshold:g}.")
    return iou_threshold
