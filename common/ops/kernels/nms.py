"""`nms` on each backend: numba's loop on the CPU, and torchvision's operator in ONNX."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from common.ops.kernels.exportable import is_exporting, select_top_k
from common.ops.kernels.nms_loops import run_greedy_nms
from common.utils.errors import UserError

MAX_EXPORTED_BOXES = 10_000  # ONNX's NMS cannot stop early, and takes quadratic time.


def run_nms(
    boxes: Tensor, scores: Tensor, iou_threshold: float, groups: Tensor | None, top_k: int | None
) -> Tensor:
    if is_exporting():
        return _run_torchvision_nms(boxes, scores, iou_threshold, groups, top_k)
    # The loop checks no bounds. `check_shapes` would add a quarter to the time of a small input.
    count = scores.numel() if isinstance(scores, Tensor) and scores.ndim == 1 else -1
    if not (isinstance(boxes, Tensor) and boxes.shape == (count, 4)) or not (
        groups is None or (isinstance(groups, Tensor) and groups.shape == (count,))
    ):
        given = [value for value in (boxes, scores, groups) if value is not None]
        actual = [tuple(v.shape) if isinstance(v, Tensor) else type(v).__name__ for v in given]
        raise UserError(
            "nms expects tensors of boxes (R, 4), scores (R) and any groups (R); got "
            f"{' and '.join(map(str, actual))}."
        )
    if not boxes.is_cpu:  # torchvision's GPU kernel compares all pairs, and takes longer.
        cpu_groups = None if groups is None else groups.cpu()
        return run_nms(boxes.cpu(), scores.cpu(), iou_threshold, cpu_groups, top_k).to(boxes.device)
    kept_indices = run_greedy_nms(
        _convert_to_array(boxes),
        _convert_to_array(scores),
        np.zeros(count, np.int32) if groups is None else groups.int().numpy(),
        float(iou_threshold),
        count if top_k is None else top_k,
    )
    return torch.from_numpy(kept_indices)


def _convert_to_array(values: Tensor) -> np.ndarray:
    """Small inputs take microseconds, so each conversion is skipped unless it is needed."""
    if values.requires_grad or values.dtype is not torch.float32 or not values.is_contiguous():
        values = values.detach().float().contiguous()
    return values.numpy()


def _run_torchvision_nms(
    boxes: Tensor, scores: Tensor, iou_threshold: float, groups: Tensor | None, top_k: int | None
) -> Tensor:
    from torchvision import ops

    indices = select_top_k(scores[None], max(MAX_EXPORTED_BOXES, 4 * (top_k or 0)))[1][0]
    if groups is not None:  # Each group is shifted so far that it cannot overlap another.
        max_coordinate = F.pad(boxes.abs().flatten(), (0, 1)).max()
        boxes = boxes + groups.unsqueeze(1) * (2 * max_coordinate + 1)
    return indices[ops.nms(boxes[indices], scores[indices], iou_threshold)[:top_k]]
