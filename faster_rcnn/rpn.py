"""The Region Proposal Network (RPN): Faster R-CNN, Sec. 3.1.

N images, C channels, H x W cells on a level, A anchors per cell, M anchors on a level or on all of
them, S sampled anchors, F of them foreground.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.networks.layers import Predictor
from common.ops.boxes import clip_boxes, decode_boxes, encode_boxes, get_box_sizes
from common.ops.kernels.exportable import select_top_k
from common.ops.losses import giou_loss, smooth_l1_loss
from common.ops.matching import match_boxes, sample_matches
from common.ops.nms import nms
from common.structures import Features, Size, Targets
from common.utils.errors import UserError
from faster_rcnn.anchors import generate_anchors
from faster_rcnn.config import FasterRCNNConfig
from faster_rcnn.crowded_images import select_top_or_confident
from faster_rcnn.dense_rpn_loss import compute_dense_losses


class RPNOutput(NamedTuple):
    """The anchors of one level, and what the RPN predicts for them."""

    anchors: Tensor  # (M, 4)
    objectness_logits: Tensor  # (N, M)
    box_deltas: Tensor  # (N, M, 4)


class RPNHead(nn.Module):
    """The sliding window of Fig. 3, which all levels share."""

    has_sampled_loss = True  # `optimize_model` then skips the other cells in the backward pass.

    def __init__(self, channels: int, conv_count: int, anchors_per_cell: int) -> None:
        super().__init__()
        convs = [nn.Conv2d(channels, channels, 3, padding=1) for _ in range(conv_count)]
        for conv in convs:
            nn.init.normal_(conv.weight, std=0.01)
        self.convs = nn.ModuleList(convs)
        # This is both sibling 1x1 layers. Deviation: one logit replaces the two-way softmax.
        self.predictor = Predictor(channels, anchors_per_cell * 5, std=0.01)

    def forward(self, feature_map: Tensor) -> tuple[Tensor, Tensor]:
        """Objectness logits (N, M) and box deltas (N, M, 4), in the order of the anchors."""
        for conv in self.convs:
            feature_map = conv(feature_map).relu_()
        outputs = self.predictor(feature_map.permute(0, 2, 3, 1))  # (N, H, W, A*5)
        outputs = outputs.reshape(len(outputs), -1, 5)  # (N, H*W*A, 5)
        return outputs[..., 0], outputs[..., 1:]


class ProposalDecoder(nn.Module):
    """The proposals before NMS. It is a module so that a forward hook can read them."""

    def forward(self, outputs: Sequence[RPNOutput], top_k: int) -> tuple[Tensor, ...]:
        """Each level's `top_k` best anchors, moved by their deltas, P in all.

        Returns the boxes (N, P, 4), their logits (N, P), and their level indices (N, P).
        """
        levels = []
        for level_index, (anchors, objectness_logits, box_deltas) in enumerate(outputs):
            logits, indices = select_top_k(objectness_logits, top_k)
            box_deltas = box_deltas.gather(1, indices.unsqueeze(2).expand(-1, -1, 4))
            boxes = decode_boxes(box_deltas, anchors[indices])
            levels.append((boxes, logits, torch.full_like(indices, level_index)))
        return tuple(torch.cat(tensors, dim=1) for tensors in zip(*levels, strict=True))


class RegionProposalNetwork(nn.Module):
    def __init__(self, config: FasterRCNNConfig, channels: int) -> None:
        super().__init__()
        self.config = config
        sizes = config.all_anchor_sizes
        size_count = len(sizes) // len(config.rpn_strides)  # per level
        self.anchor_sizes = [sizes[i : i + size_count] for i in range(0, len(sizes), size_count)]
        self.head = RPNHead(channels, config.rpn_convs, size_count * len(config.anchor_ratios))
        self.decoder = ProposalDecoder()
        if config.rpn_loss == "dense":  # Nearly all anchors are background, so they start as that.
            nn.init.constant_(self.head.predictor.bias[::5], -4.0)
            self.head.has_sampled_loss = False

    def forward(self, features: Features) -> list[RPNOutput]:
        """One output for each level, finest first."""
        config, feature_maps = self.config, list(features.values())
        if config.fpn:
            feature_maps.append(feature_maps[-1][:, :, ::2, ::2])  # P6: FPN, Sec. 4.1
        padded_size = [cells * config.strides[0] for cells in feature_maps[0].shape[2:]]
        outputs = []
        for feature_map, stride, sizes in zip(
            feature_maps, config.rpn_strides, self.anchor_sizes, strict=True
        ):
            grid_size = feature_map.shape[2:]
            strides = [stride, stride]
            if not config.exact_anchor_stride:  # torchvision's weights were trained with these.
                strides = [padded_size[axis] // grid_size[axis] for axis in (0, 1)]
            anchors = generate_anchors(
                sizes,
                config.anchor_ratios,
                grid_size,
                strides,
                config.anchor_offset,
                feature_map.device,
            )
            outputs.append(RPNOutput(anchors, *self.head(feature_map)))
        return outputs

    @torch.no_grad()  # Sec. 3.2: no gradient flows through the proposals' coordinates.
    def generate_proposals(
        self,
        outputs: Sequence[RPNOutput],
        image_sizes: Sequence[Size],
        top_ks: Sequence[int],
        keeps_confident: bool = False,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Each image's best boxes, after clipping and NMS within each level, and their objectness.

        This is Sec. 3.3. With `keeps_confident`, a crowded image gets more boxes.
        """
        config, (pre_nms_top_k, post_nms_top_k) = self.config, top_ks
        proposals, objectness, candidates = [], [], self.decoder(outputs, pre_nms_top_k)
        for boxes, logits, levels, image_size in zip(*candidates, image_sizes, strict=True):
            boxes = clip_boxes(boxes, image_size)
            is_large = (get_box_sizes(boxes) >= config.min_proposal_side).all(dim=1)
            indices = is_large.nonzero()[:, 0]
            boxes, logits, levels = boxes[indices], logits[indices], levels[indices]
            if keeps_confident:
                indices = select_top_or_confident(boxes, logits, levels, post_nms_top_k, config)
            else:
                indices = nms(boxes, logits, config.rpn_nms_iou, levels, post_nms_top_k)
            proposals.append(boxes[indices])
            objectness.append(logits[indices].sigmoid())
        return proposals, objectness

    def compute_losses(
        self, outputs: Sequence[RPNOutput], targets: Sequence[Targets], image_sizes: Sequence[Size]
    ) -> dict[str, Tensor]:
        """Eq. 1. As in the authors' code, both terms are divided by the sampled anchor count."""
        anchors = torch.cat([output.anchors for output in outputs])  # (M, 4)
        logits = torch.cat([output.objectness_logits for output in outputs], dim=1)  # (N, M)
        box_deltas = torch.cat([output.box_deltas for output in outputs], dim=1)  # (N, M, 4)
        if self.config.rpn_loss == "dense":  # `default` and `fast` have this later loss instead.
            self._check_no_unused_overrides()
            return compute_dense_losses(anchors, logits, box_deltas, targets, self.compute_box_loss)
        samples = [
            self.sample_anchors(anchors, image_targets, image_size)
            for image_targets, image_size in zip(targets, image_sizes, strict=True)
        ]
        image_indices = torch.cat([torch.full_like(s[0], i) for i, s in enumerate(samples)])  # (S,)
        indices, is_foreground, gt_boxes = map(torch.cat, zip(*samples, strict=True))

        objectness_loss = self.compute_objectness_loss(
            logits[image_indices, indices], is_foreground
        )
        box_loss = self.compute_box_loss(
            box_deltas[image_indices, indices][is_foreground],
            anchors[indices][is_foreground],
            gt_boxes[is_foreground],
        )
        anchor_count = max(len(indices), 1)
        return {
            "rpn_objectness": objectness_loss / anchor_count,
            "rpn_box": box_loss / anchor_count,
        }

    def sample_anchors(
        self, anchors: Tensor, targets: Targets, image_size: Size
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Match the anchors to one image's ground truth, and sample them: Sec. 3.1.2-3.1.3.

        Returns the anchor indices (S,), the labels p* (S,), and the ground-truth boxes (S, 4).
        """
        indices = torch.arange(len(anchors), device=anchors.device)
        if not self.config.border_anchors:
            indices = indices[(clip_boxes(anchors, image_size) == anchors).all(dim=1)]
            anchors = anchors[indices]
        background_iou, foreground_iou = self.config.rpn_ious
        matches = match_boxes(
            anchors, targets, foreground_iou, (0, background_iou), allow_low_quality_matches=True
        )
        sampled = sample_matches(matches, self.config.anchors_per_image, foreground_fraction=0.5)
        return indices[sampled], matches.is_foreground[sampled], matches.gt_boxes[sampled]

    def compute_objectness_loss(self, logits: Tensor, is_foreground: Tensor) -> Tensor:
        """L_cls, summed over the sampled anchors."""
        return F.binary_cross_entropy_with_logits(logits, is_foreground.float(), reduction="sum")

    def compute_box_loss(self, box_deltas: Tensor, anchors: Tensor, gt_boxes: Tensor) -> Tensor:
        """L_reg, summed over the foreground anchors. Each argument is (F, 4)."""
        if self.config.box_loss == "giou":
            return giou_loss(decode_boxes(box_deltas, anchors), gt_boxes)
        box_targets = encode_boxes(gt_boxes, anchors)  # t*, Eq. 2
        return smooth_l1_loss(box_deltas, box_targets, beta=1 / 9)

    def _check_no_unused_overrides(self) -> None:
        """The dense loss calls neither method, so a subclass's version would have no effect."""
        for name in ("sample_anchors", "compute_objectness_loss"):
            if getattr(type(self), name) is not getattr(RegionProposalNetwork, name):
                raise UserError(
                    f"{type(self).__name__} overrides {name}, which rpn_loss='dense' does not "
                    "call. Pass --rpn-loss sampled, or override compute_losses."
                )
