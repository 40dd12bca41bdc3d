"""The settings of Faster, Cascade and Mask R-CNN. `recipes.py` has the values that run."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal, Self

from msgspec import Meta

from common.config import Count, Fraction, Positive, Width
from fast_rcnn.config import RoIHeadConfig

Positives = Annotated[tuple[Positive, ...], Meta(min_length=1)]


@dataclass(frozen=True)
class FasterRCNNConfig(RoIHeadConfig):
    help_group: ClassVar[str] = "RPN"

    anchor_sizes: Positives | None = None
    """sqrt(area) in resized pixels, divided evenly among the RPN's levels, finest first.
    None: 4 and 6 times each stride, and smaller if the objects are small."""
    anchor_ratios: Positives = (0.5, 1.0, 2.0)
    """The anchors' aspect ratios, as height over width."""
    anchor_offset: Fraction = 0.0
    """The position of an anchor's center in its cell: 0 is the corner, and 0.5 the middle."""
    exact_anchor_stride: bool = True
    """Space anchors by their level's stride. Otherwise by image size // cells, like torchvision."""
    border_anchors: bool = True
    """Train on anchors that cross the image's border."""
    rpn_convs: Annotated[int, Meta(ge=1, le=8)] = 1
    """The number of 3x3 convolutions in the RPN."""
    rpn_loss: Literal["sampled", "dense"] = "sampled"
    """sampled is the paper's. dense trains every anchor to predict its box's IoU, and multiplies
    the square root of that objectness into the final score. It ignores the next two settings."""
    rpn_ious: tuple[Fraction, Fraction] = (0.3, 0.7)
    """An anchor is background below the first IoU, and foreground from the second."""
    anchors_per_image: Count = 256
    """Anchors sampled from each training image. At most half of them are foreground."""
    rpn_nms_iou: Fraction = 0.7
    """The IoU threshold of NMS among the proposals of each level."""
    min_proposal_side: Positive = 1e-3
    """Proposals with a smaller width or height, in resized pixels, are dropped."""
    train_proposals: tuple[Count, Count] = (1000, 500)
    """Proposals in training: pre-NMS top k per level, and post-NMS top k per image."""
    test_proposals: tuple[Count, Count] | None = None
    """The same in detection. None: the best 200, and all others with a high objectness."""
    training: Literal["joint", "four-step"] = "joint"
    """Approximate joint training of the RPN and the detector, or 4-step alternating training."""
    step_shares: tuple[Positive, Positive, Positive, Positive] = (0.15, 0.45, 0.15, 0.15)
    """The length of each of the four steps, as a fraction of the joint schedule."""

    anchor_settings: ClassVar[tuple[str, ...]] = ("anchor_sizes",)
    stage_settings: ClassVar[tuple[str, ...]] = ("stage_wise", "training", "step_shares")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stage_wise and self.training == "four-step":
            raise ValueError("stage_wise cannot be combined with four-step training")
        if self.anchor_sizes and len(self.anchor_sizes) % len(self.rpn_strides):
            raise ValueError(
                f"the count of anchor_sizes must be divisible by the RPN's {len(self.rpn_strides)} "
                f"levels (strides {self.rpn_strides}); got {len(self.anchor_sizes)}"
            )

    @property
    def rpn_strides(self) -> tuple[int, ...]:
        """A pyramid gets one more level, for the largest anchors: FPN, Sec. 4.1."""
        return (*self.strides, 2 * self.strides[-1]) if self.fpn else self.strides

    @property
    def all_anchor_sizes(self) -> tuple[float, ...]:
        strides = self.rpn_strides if self.fpn else (8, 16, 32, 64)
        return self.anchor_sizes or tuple(k * stride for stride in strides for k in (4.0, 6.0))

    @property
    def anchor_shapes(self) -> list[tuple[float, float]]:
        return [(s / r**0.5, s * r**0.5) for s in self.all_anchor_sizes for r in self.anchor_ratios]

    @property
    def initial_threshold(self) -> float:
        """Dense objectness and the predicted IoU are about 0.7 for an object, and scale scores."""
        return 0.35 if self.rpn_loss == "dense" else super().initial_threshold

    @property
    def test_proposal_counts(self) -> tuple[int, int]:
        return self.test_proposals or (5000, 200)

    def fill_open_settings(self) -> Self:
        return replace(super().fill_open_settings(), anchor_sizes=self.all_anchor_sizes)


@dataclass(frozen=True)
class CascadeRCNNConfig(FasterRCNNConfig):
    help_group: ClassVar[str] = "cascade"

    cascade_ious: Annotated[tuple[Fraction, ...], Meta(min_length=1, max_length=8)] = (0.6, 0.7)
    """The IoU from which an RoI is foreground, for each head after the first, whose own is 0.5."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stage_wise or self.merge_duplicates:
            raise ValueError("stage_wise and merge_duplicates do not apply to a cascade")


@dataclass(frozen=True)
class MaskRCNNConfig(FasterRCNNConfig):
    help_group: ClassVar[str] = "mask head"

    mask_pool_size: Annotated[int, Meta(ge=1, le=56)] = 14
    """The number of bins along each edge of an RoI. The predicted mask is twice as large."""
    mask_convs: Annotated[int, Meta(ge=1, le=16)] = 2
    """The number of 3x3 convolutions in the mask head."""
    mask_channels: Width = 64
    """Their channel count."""
    masks_per_image: Count = 16
    """Foreground RoIs that are sampled from each training image for the mask loss."""

    mask_size: ClassVar[int] = 112
