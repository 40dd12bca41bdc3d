"""Operations whose form depends on export or on memory, so that no model branches on either."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from common.structures import Detections

PIXEL_CHUNK_SIZE = 2**18  # This many pixels of crops stay in a CPU's cache.
MAX_STORED_CHUNKS = 8
MAX_PAIR_COUNT = 2**18  # This many pairs of boxes are in memory at a time.


def is_exporting() -> bool:
    return torch.compiler.is_exporting()


def select_top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The highest `k` of each row of (N, M) `scores`, or all M, and their indices."""
    values, indices = scores.topk(torch.sym_min(scores.shape[1], k))  # M may be symbolic.
    return values, indices


def split_into_chunks(values: Tensor, chunk_size: int) -> Sequence[Tensor]:
    """An exported graph has no loop over a dynamic length, so it gets one chunk."""
    return [values] if is_exporting() else values.split(max(chunk_size, 1))


def refine_boxes_by_class(
    refine: Callable[[Detections, Detections], Tensor], kept: Detections, candidates: Detections
) -> Tensor:
    """`refine(kept, candidates)`, where each new box depends only on the candidates of its class.

    Many pairs are divided into groups of classes, which skips the pairs of different groups.
    """
    if is_exporting() or (pair_count := len(kept) * len(candidates)) <= MAX_PAIR_COUNT:
        return refine(kept, candidates)
    group_count = pair_count // MAX_PAIR_COUNT + 1  # A call for each small class would be slower.
    kept_groups, candidate_groups = kept.labels % group_count, candidates.labels % group_count
    boxes = kept.boxes.clone()
    for group in kept_groups.unique():
        group_candidates = candidates[candidate_groups == group]
        indices = (kept_groups == group).nonzero()[:, 0]
        for chunk in split_into_chunks(indices, MAX_PAIR_COUNT // len(group_candidates)):
            boxes[chunk] = refine(kept[chunk], group_candidates)
    return boxes


def run_on_crops(
    network: Callable[[Tensor], Tensor],
    crop: Callable[[Tensor, Tensor], Tensor],
    images: Tensor,
    boxes: Sequence[Tensor],
    crop_size: int,
) -> Tensor:
    """`network(crop(image, boxes))` for each image, concatenated, in bounded memory."""
    chunk_size = max(PIXEL_CHUNK_SIZE // crop_size**2, 1)
    crops = (
        crop(image, chunk)
        for image, image_boxes in zip(images, boxes, strict=True)
        for chunk in split_into_chunks(image_boxes, chunk_size)
    )
    if not torch.is_grad_enabled():
        return torch.cat([network(chunk) for chunk in crops])
    if sum(map(len, boxes)) <= MAX_STORED_CHUNKS * chunk_size:
        return network(torch.cat(list(crops)))  # One pass writes each weight's gradient only once.
    # The backward pass recomputes each chunk's activations, so that they are never all stored.
    return torch.cat([checkpoint(network, chunk, use_reentrant=False) for chunk in crops])


def sample_image(image: Tensor, grids: Tensor) -> Tensor:
    """Bilinear samples (R, C, S, S) of one (C, H, W) `image` at each of (R, S, S, 2) `grids`."""
    if is_exporting():  # ONNX would copy the image for each grid, so the grids form one column.
        size = grids.shape[1]
        column = F.grid_sample(image[None], grids.reshape(1, -1, size, 2), align_corners=False)
        return column.reshape(len(image), -1, size, size).transpose(0, 1)
    samples = F.grid_sample(image.expand(len(grids), -1, -1, -1), grids, align_corners=False)
    return samples.contiguous(memory_format=torch.channels_last)
