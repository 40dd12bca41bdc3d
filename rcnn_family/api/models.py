"""Creating, training, loading and exporting a model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.training.request import TrainingRequest
from common.training.spec import ModelSpec
from common.utils.errors import UserError
from rcnn_family.catalog import MODELS, find_model

if TYPE_CHECKING:
    from torch import nn

    from common.checkpoints.checkpoint import Checkpoint
    from common.data.source import DataLike
    from common.inference.detector import Detector
    from common.networks.model import Model


def create_model(
    model: str | ModelSpec, num_classes: int, *, recipe: str = "default", **settings: Any
) -> Model:
    """A plain nn.Module with a pretrained backbone, for a training loop of your own.

    Labels run from 0 to `num_classes` - 1. `settings` are the training flags.
    """
    from common.training.model_factory import create_standalone_model

    spec = find_model(model)
    return create_standalone_model(spec, spec.get_config(recipe, **settings), num_classes)


def train(
    model: str | ModelSpec,
    data: DataLike,
    out: str | Path,
    *,
    recipe: str = "default",
    start_from: str | Path | None = None,
    config: str | Path | None = None,
    extend: str | Path | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    device: str = "auto",
    precision: str = "auto",
    **settings: Any,
) -> Detector:
    """Train `model` on `data` into the run directory `out`, and load its best weights.

    `settings` are the training flags, such as `epochs=3`. `callback` gets each record of
    metrics.csv as it is logged.
    """
    from common.training.job import train_model

    request = TrainingRequest(find_model(model), recipe, settings, start_from, config, extend)
    train_model(request, data, Path(out).expanduser(), device, precision, callback)
    return load(out, model=model, device=device, precision=precision, **request.named_backbone)


def load(
    run: str | Path,
    *,
    model: str | ModelSpec | None = None,
    device: str = "auto",
    precision: str = "auto",
    **settings: Any,
) -> Detector:
    """The detector of a run directory, of "torchvision:NAME", or of a torchvision state dict file.

    `settings` replace the run's own, such as `scoring="softmax"` or `nms_iou=0.5`. A run of your
    own model or backbone needs `model=` or `backbone=`, as it was given to `train`.
    """
    return read_detector_factory(run, model, **settings)(device=device, precision=precision)


def from_torchvision(
    source: nn.Module | str | Path,
    *,
    classes: list[str] | None = None,
    device: str = "auto",
    precision: str = "auto",
    **settings: Any,
) -> Detector:
    """Our Faster or Mask R-CNN with the weights and settings of a torchvision ResNet-FPN one.

    `source` is a module, a name such as "fasterrcnn_resnet50_fpn_v2", or a state dict file.
    Our label i is torchvision's i + 1, and `classes[i]` names it.
    """
    from faster_rcnn.torchvision_weights import import_checkpoint

    checkpoint = import_checkpoint(source, classes)
    spec = MODELS[checkpoint.metadata.model]
    return _create_detector(spec, checkpoint, device, precision, **settings)


def export(
    run: str | Path,
    out: str | Path,
    threshold: float | None = None,
    *,
    input_size: tuple[int, int] | None = None,
    batch_size: int | None = None,
    int8_data: DataLike | None = None,
    model: str | ModelSpec | None = None,
    **settings: Any,
) -> None:
    """Write what `load` takes as a new ONNX file, which reports scores from `threshold` up.

    It takes one image of any size, unless `input_size` (height, width) or `batch_size` is given.
    With `int8_data`, it computes in int8, and is calibrated and checked on that data set.
    """
    from common.inference.export import export_onnx
    from common.inference.export_inputs import InputFormat

    input_format = InputFormat(input_size, batch_size)
    create = read_detector_factory(run, model, **settings)
    export_onnx(create, Path(out).expanduser(), threshold, input_format, int8_data)


def read_detector_factory(
    run: str | Path, model: str | ModelSpec | None = None, **options: Any
) -> Callable[..., Detector]:
    """The run is read once, so all detectors have the same weights even while it still trains."""
    return partial(_create_detector, *read_run(run, model), **options)


def read_run(
    run: str | Path, model: str | ModelSpec | None = None, permitted_references: Sequence[str] = ()
) -> tuple[ModelSpec, Checkpoint]:
    """A custom model is imported only if it is `model`, or among `permitted_references`."""
    from common.checkpoints.checkpoint import read_checkpoint
    from common.training.model_factory import is_external_source, load_checkpoint

    if model is not None:
        return (spec := find_model(model)), load_checkpoint(spec, run)
    if is_external_source(run):
        from faster_rcnn.torchvision_weights import import_checkpoint

        checkpoint = import_checkpoint(run)
    else:
        checkpoint = read_checkpoint(Path(run).expanduser())
    metadata = checkpoint.metadata
    if metadata.model_reference and metadata.model_reference in permitted_references:
        return find_model(metadata.model_reference), checkpoint
    if metadata.model_reference or metadata.model not in MODELS:
        reference = metadata.model_reference or "MODULE:ATTRIBUTE"
        raise UserError(
            f"{run} is a run of the custom model {metadata.model!r}, and no code is imported "
            f"because a file names it. If you trust that module, pass --model {reference}, or in "
            f"Python model={reference!r}."
        )
    return MODELS[metadata.model], checkpoint


def _create_detector(
    spec: ModelSpec,
    checkpoint: Checkpoint,
    device: str = "auto",
    precision: str = "auto",
    **settings: Any,
) -> Detector:
    from common.training.model_factory import create_detector
    from common.utils.hardware import Hardware

    return create_detector(spec, checkpoint, Hardware.select(device, precision), **settings)
