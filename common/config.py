"""The settings that models share. Each field is a flag, and each class a group in `--help`.

The values that run come from a recipe: see each package's `recipes.py`. Nothing here imports torch,
so that `--help` is instant.
"""

from dataclasses import asdict, dataclass, fields, replace
from difflib import get_close_matches
from os import PathLike
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
from msgspec import Meta

from common.utils.errors import UserError

Count = Annotated[int, Meta(ge=1, le=10_000_000)]
NonNegativeInt = Annotated[int, Meta(ge=0, le=2**31)]
Width = Annotated[int, Meta(ge=1, le=16_384)]
ImageSize = Annotated[int, Meta(ge=32, le=8192)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
Stride = Literal[4, 8, 16, 32]
SearchMode = Literal["single", "fast", "quality"]
Upsampling = Literal["nearest", "bilinear", "unpool", "transposed"]

FALLBACK_IMAGE_SIZE = 640  # This applies where there is no data to fit.


@dataclass(frozen=True)
class ScheduleConfig:
    help_group: ClassVar[str] = "schedule"

    train_split: str | None = None
    """The split to train on, such as trainval. None: train."""
    epochs: Count | None = None
    """Passes over the training images. None: use --steps."""
    steps: Count | None = None
    """Optimizer steps (iterations), if --epochs is not set. None: use --megapixels."""
    megapixels: Positive | None = None
    """Otherwise, the megapixels that training processes for a set of 100 images. They grow with the
    square root of the image count, within 4 to 100 epochs. None: use --images-per-class."""
    max_megapixel_growth: Positive | None = None
    """The largest factor by which they grow, which bounds the training time. None: no limit."""
    images_per_class: Count = 550
    """Without --megapixels, training samples this many images per class, within 4 to 30 epochs."""
    batch_size: Count = 2
    """Images per minibatch."""
    accumulate: Count | None = None
    """Gradient accumulation: minibatches per optimizer step, over all of torchrun's processes.
    None: one per process."""
    validations: NonNegativeInt | None = None
    """How many times the model is validated, at even intervals, to keep the best weights.
    None: from 2 to 20, as fits in a tenth of the time; with --patience, after each epoch."""
    patience: Count | None = None
    """Early stopping: end training after this many validations without a better score."""
    validation_images: Count = 500
    """The maximum number of images in a validation."""
    seed: NonNegativeInt = 0
    """Seeds the weights, the data order, the sampling and a held-out validation split."""
    deterministic: bool = False
    """On a GPU, use only deterministic kernels, which are slower. A CPU is always deterministic."""


@dataclass(frozen=True)
class OptimizerConfig:
    help_group: ClassVar[str] = "optimizer"

    optimizer: Literal["adamw", "muon", "sgd"] = "adamw"
    """muon updates the new hidden layers, and leaves the rest to AdamW. sgd has momentum 0.9."""
    learning_rate: Positive = 1e-3
    """The peak learning rate of the newly initialized layers."""
    pretrained_rate: Fraction = 0.05
    """The learning rate of pretrained layers, such as the backbone's, as a fraction of that."""
    layer_decay: Fraction = 1.0
    """Layer-wise learning rate decay: each block of a pretrained ViT has this fraction of the next
    block's learning rate."""
    full_rate_inputs: Count | None = None
    """A new layer with a larger fan-in than this gets a proportionally lower learning rate. AdamW
    moves every weight about equally far, so a wide layer's output would otherwise oscillate."""
    weight_decay: Fraction = 0.05
    """Weight decay, which applies to weights and not to biases."""
    warmup: Fraction = 0.1
    """The fraction of the steps, up to 500 steps, over which the learning rate rises from zero."""
    decay: Literal["linear", "step"] = "linear"
    """linear lowers the learning rate to zero. step divides it by 10 at each multiple of
    --decay-start."""
    decay_start: Annotated[float, Meta(gt=0, lt=1)] = 0.5
    """The fraction of the steps after which the learning rate decays."""
    max_gradient_norm: Positive | None = None
    """Gradient clipping: a gradient with a larger norm is scaled down to this."""
    frozen_stride: NonNegativeInt = 4
    """The layers of a pretrained backbone are frozen up to this stride."""
    frozen_blocks: NonNegativeInt = 0
    """The first blocks of a pretrained ViT that are frozen, unless --frozen-stride is 0. From a
    --frozen-stride of 16, all are."""


@dataclass(frozen=True)
class AugmentationConfig:
    help_group: ClassVar[str] = "augmentation"

    flip: bool = True
    """Flip half of the training images horizontally."""
    flip_check: bool = True
    """Turn --flip off if two classes look like mirror images of each other."""
    scale_range: tuple[Positive, Positive] = (0.85, 1.15)
    """Scale jitter: training images are resized by a random factor in this range."""
    crop_size: ImageSize | Literal["auto"] | None = None
    """Larger training images are then cropped to a square of this size, around an object.
    auto: at least 288, and as large as the large objects need."""
    grow_crops: bool = True
    """Enlarge a minibatch's crops if the object that its first crop is centered on needs that."""
    colour_jitter: Fraction = 0.0
    """Brightness, saturation and contrast change by up to this fraction."""
    rare_share: Fraction = 0.0
    """Repeat-factor sampling: images are oversampled if they have a class that is in less than this
    fraction of the images."""


@dataclass(frozen=True)
class TrainingConfig(AugmentationConfig, OptimizerConfig, ScheduleConfig):
    """How a model is trained. None of these settings changes what its weights mean."""


@dataclass(frozen=True)
class BackboneConfig:
    help_group: ClassVar[str] = "backbone"

    backbone: str = "resnet18.tv_in1k"
    """A convolutional network or a ViT from timm, such as resnet50.a1_in1k, or MODULE:ATTRIBUTE for
    a function of your own that returns a backbone."""
    backbone_weights: str | None = None
    """A state dict file (.safetensors or .pth) to initialize the backbone from, in place of timm's
    weights."""
    pretrained: bool = True
    """Start from the backbone's pretrained weights. Without them, nothing is frozen."""
    standardise: bool | None = None
    """Normalize each channel of the pretrained features to zero mean and unit variance, as measured
    on a few training images. None: for backbones with layer norm, whose features are very large."""
    attention_window: ImageSize | None = 1280
    """A ViT divides a larger image into equal windows of at most this many pixels, and attends
    within each. That is faster, but misses objects that span windows. None: global attention."""


@dataclass(frozen=True)
class InputConfig:
    help_group: ClassVar[str] = "input"

    image_size: ImageSize | None = None
    """Images are resized to this long edge. None: fitted to the size of the small objects."""
    object_size: Positive | None = None
    """A fitted --image-size gives three quarters of the objects this many pixels, and may enlarge
    the images twofold. None: it gives 99% of them 20 pixels, and enlarges no image."""
    short_side: ImageSize | None = None
    """If set, images are resized to this short edge, and --image-size only limits the long one."""
    antialias: bool = True
    """Apply an antialiasing filter when images are downscaled."""
    decoder_version: Literal[1, 2] = 2
    """1 reads images as release 0.1 did: the largest value alone scales an image of more than 8
    bits, and a TIFF's fourth band is transparency."""


@dataclass(frozen=True)
class DetectionConfig:
    help_group: ClassVar[str] = "detection"

    score_threshold: Fraction = 0.01
    """Detections up to this score are dropped before evaluation."""
    nms_iou: Fraction = 0.45
    """NMS: a detection suppresses lower-scoring ones of its class with a higher IoU than this."""
    vote_iou: Annotated[float, Meta(gt=0, le=0.99)] | None = None
    """Box voting: each kept box becomes the score-weighted mean of the boxes of its class with a
    higher IoU than this and --nms-iou. None: no voting."""
    max_detections: Count | None = None
    """Detections per image. None: no limit."""
    box_weights: tuple[Positive, Positive, Positive, Positive] = (10.0, 10.0, 5.0, 5.0)
    """Box deltas (x, y, w, h) are multiplied by these, to have about unit variance."""


@dataclass(frozen=True)
class Config(DetectionConfig, InputConfig, BackboneConfig, TrainingConfig):
    """The settings of every model. A model's own config is a subclass."""

    mask_size: ClassVar[int] = 0  # The size of `Targets.masks`, or 0 for a model without masks.
    uses_image_labels: ClassVar[bool] = False  # Whether images with a class but no box train it.
    # These settings are fitted to the data, but decide the layers, so fine-tuning keeps them.
    fitted_architecture: ClassVar[tuple[str, ...]] = ()
    anchor_settings: ClassVar[tuple[str, ...]] = ()  # These hold anchor sizes in resized pixels.
    stage_settings: ClassVar[tuple[str, ...]] = ()  # These choose the stages of training.

    @property
    def anchor_shapes(self) -> list[tuple[float, float]]:
        """Widths and heights in resized pixels, for a model that has anchors."""
        return []

    @property
    def initial_threshold(self) -> float:
        """The score threshold of a new run, until a validation replaces it."""
        return 0.5

    @property
    def min_decoded_size(self) -> int:
        """The long edge down to which a JPEG may be decoded. The factor 2 leaves room to filter."""
        return 2 * max(self.image_size or 0, 640)

    def fill_open_settings(self) -> Self:
        """Give general-purpose values to the model's settings that training fits to the data."""
        return replace(self, image_size=self.image_size or FALLBACK_IMAGE_SIZE)

    @classmethod
    def from_dict(cls, settings: dict[str, Any], strict: bool = True) -> Self:
        """Build a config, and check every name, type and range."""
        known_names = [field.name for field in fields(cls)]
        for name in settings.keys() - known_names:
            similar_names = get_close_matches(name, known_names, n=1)
            hint = f" Did you mean {similar_names[0]!r}?" if similar_names else ""
            raise UserError(f"This model has no setting {name!r}.{hint}")
        try:
            plain_settings = msgspec.to_builtins(settings, enc_hook=_convert_to_builtin)
            return msgspec.convert(plain_settings, cls, strict=strict)
        except (msgspec.ValidationError, TypeError) as error:
            raise UserError(f"Invalid setting: {error}".replace("`$.", "`")) from None

    def with_settings(self, **settings: Any) -> Self:
        return self.from_dict(merge_settings(asdict(self), settings))


def merge_settings(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A schedule length in `overrides` also replaces one that `base` gives in another unit."""
    units = ("epochs", "steps", "megapixels", "images_per_class")  # The first that is set applies.
    for index, unit in enumerate(units):
        if overrides.get(unit):
            base = base | {name: None for name in units[:index] if name in base}
    return base | overrides


def _convert_to_builtin(value: Any) -> Any:
    """NumPy's and torch's scalars and arrays, and paths, may stand for plain values."""
    if isinstance(value, PathLike):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"expected a number, a string or a tuple; got {type(value).__name__}")


@dataclass(frozen=True)
class RegionConfig(Config):
    """For models that classify regions of interest (RoIs)."""

    help_group: ClassVar[str] = "region classifier"

    fc_sizes: Annotated[tuple[Width, ...], Meta(min_length=1)] = (512, 512)
    """The widths of the fully connected layers that each RoI goes through (fc6, fc7)."""
    dropout: Fraction = 0.0
    """The dropout probability after each of those layers."""
    layer_norm: bool = False
    """Layer norm after each of those layers, and on each level of a feature pyramid."""
    regions_per_image: Count = 128
    """RoIs sampled from each training image."""
    positive_fraction: Fraction = 0.25
    """The maximum fraction of them that is foreground (an IoU of at least 0.5)."""
    background_ious: tuple[Fraction, Fraction] = (0.0, 0.5)
    """An RoI is background if its highest IoU with the ground truth lies in [low, high)."""
    jitters: Annotated[int, Meta(ge=0, le=100)] = 8
    """Randomly moved copies of each ground-truth box that are added to the training proposals."""


@dataclass(frozen=True)
class ProposalConfig(RegionConfig):
    """For models that classify the proposals of Selective Search."""

    help_group: ClassVar[str] = "selective search"

    search: Literal["numba", "opencv"] = "numba"
    """The implementation of Selective Search: this package's or OpenCV's."""
    search_mode: SearchMode = "fast"
    """single, fast and quality run 1, 8 and 80 hierarchical groupings."""
    search_size: ImageSize = 500
    """Larger images are downscaled to this long edge for the search."""
    proposals: Count | None = None
    """Proposals per image. None: as many as the training objects need, up to --max-proposals."""
    max_proposals: Count = 1000
    """The upper limit for a fitted --proposals."""
    proposal_nms_iou: Fraction = 0.8
    """A proposal is dropped if its IoU with a higher-ranked one exceeds this."""
    proposal_sizes: tuple[Fraction, Fraction] | None = None
    """The range of sqrt(area) that is kept, as a fraction of the image's long edge.
    None: fitted to the data."""
    proposal_size_margin: Annotated[float, Meta(ge=1, le=100)] = 1.0
    """A fitted --proposal-sizes also covers objects that are this many times smaller or larger than
    the training objects."""
    proposal_aspect: Positive | None = None
    """The maximum aspect ratio of a proposal. None: fitted to the data."""

    @property
    def min_decoded_size(self) -> int:
        return max(super().min_decoded_size, 2 * self.search_size)
