"""From a training request and a data set to a finished run directory."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch

from common.checkpoints.migration import split_like_format_1
from common.checkpoints.provenance import get_trained_digests
from common.checkpoints.run_directory import (
    METADATA_FILE,
    RunMetadata,
    is_unused,
    lock_run_directory,
    read_metadata,
    write_metadata,
)
from common.config import Config, ProposalConfig
from common.data.dataset import Dataset
from common.data.images import decode_for_model
from common.data.load import load_dataset
from common.data.sizes import build_size_report, format_size_report
from common.data.source import DataLike
from common.data.splits import TrainingData, build_training_data, subsample_evenly
from common.inference.optimization import optimize_model
from common.networks.model import Model
from common.networks.pretraining import freeze_early_layers
from common.networks.vit import ViTBody
from common.proposals.cache import fill_proposal_cache
from common.training.data_defaults import fit_config
from common.training.fine_tuning import keep_trained_geometry, transfer_weights
from common.training.int8_validation import validate_int8
from common.training.model_factory import create_initial_model, create_random_model, restore_config
from common.training.request import TrainingRequest
from common.training.run_identity import RunIdentity
from common.training.stages import run_stages
from common.training.trainer import MetricsCallback, Trainer
from common.utils import distributed
from common.utils.errors import UserError
from common.utils.hardware import Hardware, use_deterministic_kernels
from common.utils.logging import log_info
from common.utils.seeds import preserve_random_state, seed_generator
from common.utils.threads import limit_busy_waiting

CALIBRATION_IMAGE_COUNT = 16


def train_model(
    request: TrainingRequest,
    data: DataLike,
    run_directory: Path,
    device: str,
    precision: str,
    callback: MetricsCallback | None = None,
) -> None:
    def is_format_1_run() -> bool:
        has_run = (run_directory / METADATA_FILE).is_file()
        return has_run and read_metadata(run_directory).trained_digests is None

    config, dataset = request.config, load_dataset(data)
    with distributed.join_process_group(Hardware.select(device, precision).device):
        split_rule = split_like_format_1 if distributed.run_on_rank_zero(is_format_1_run) else None
        trained_digests = get_trained_digests(request.start_metadata, dataset)
        training_data = build_training_data(
            dataset, config.train_split, config.seed, trained_digests, split_rule
        )
        TrainingJob(request, training_data, device, precision).run(run_directory, callback)


@dataclass(frozen=True)
class TrainingJob:
    """One model to be trained on checked data."""

    request: TrainingRequest
    data: TrainingData
    device: str = "auto"
    precision: str = "auto"

    def __post_init__(self) -> None:
        if self.precision == "int8":
            raise UserError("Precision int8 is for detection. Train in auto, float32 or bfloat16.")
        if self.data.dataset.classified and not self.request.config.uses_image_labels:
            title = self.request.spec.title
            raise UserError(f"{title} cannot train on --classified images. YOLO v2 can.")

    @cached_property
    def hardware(self) -> Hardware:
        return Hardware.select(self.device, self.precision)

    @cached_property
    def identity(self) -> RunIdentity:
        return RunIdentity(self.request, self.data, self.precision)

    def run(self, run_directory: Path, callback: MetricsCallback | None = None) -> None:
        """Train into `run_directory`, or resume this same job if it was interrupted there."""
        data, hardware = self.data, self.hardware
        check_output_outside_dataset(run_directory, data.dataset)
        with distributed.join_process_group(hardware.device), ExitStack() as stack:
            metadata = distributed.run_on_rank_zero(lambda: self._lock(run_directory, stack))
            if metadata:
                self.identity.warn_of_changed_code(metadata, run_directory)
            if metadata and metadata.finished:
                log_info(f"{run_directory} already holds this run, finished.")
                return
            images = f"{len(data.train)} {data.split} images"
            log_info(f"{self.request.spec.title} on {data.dataset.title}, {images}", "bold")
            log_info(f"Validation: {data.validation_note}.")
            stack.enter_context(limit_busy_waiting())
            stack.enter_context(preserve_random_state(hardware.device))
            stack.enter_context(torch.inference_mode(False))  # This also enables gradients.
            config = self._resolve_config(run_directory, metadata)
            if config.deterministic:
                stack.enter_context(use_deterministic_kernels())

            model, pretrained_names = self._create_model(config)
            if metadata is None:
                metadata = self.identity.create_metadata(config, hardware)
                distributed.run_on_rank_zero(partial(write_metadata, run_directory, metadata))
            stages = self.request.spec.get_component("create_stages")(model)
            trainer = Trainer(
                model, pretrained_names, data, hardware, run_directory, metadata, callback
            )
            trainer.load_last_checkpoint()
            run_stages(trainer, stages)
            if hardware.prefers_int8 and distributed.get_world_size() == 1:
                samples = trainer.validation_samples
                validate_int8(self.request.spec, run_directory, metadata, samples, hardware)
            trainer.finish_run()

    def _lock(self, run_directory: Path, stack: ExitStack) -> RunMetadata | None:
        """Lock the directory until `stack` closes, and return the metadata that it holds."""
        self._check_no_conflict(run_directory)
        stack.enter_context(lock_run_directory(run_directory))
        self._check_no_conflict(run_directory)  # Another process may have written in between.
        return None if is_unused(run_directory) else read_metadata(run_directory)

    def _check_no_conflict(self, run_directory: Path) -> None:
        if conflict := self.identity.find_run_conflict(run_directory):
            raise UserError(
                f"{run_directory} holds {conflict}. Nothing is overwritten: choose another --out. "
                f"To train a finished run for longer, add --extend {run_directory}."
            )

    def _resolve_config(self, run_directory: Path, metadata: RunMetadata | None) -> Config:
        """A run that is resumed keeps its settings. A new one fits the open ones to the data."""
        request, data, config = self.request, self.data, self.request.config
        if metadata:
            config = restore_config(request.spec, metadata, request.named_backbone, run_directory)
        if isinstance(config, ProposalConfig):
            fill_proposal_cache(data.train + data.validation, config)
        if not metadata:
            if request.start:
                classes = data.dataset.classes
                config = keep_trained_geometry(
                    config, request.start, classes, request.passed_settings
                )
            config = fit_config(request.spec, config, data)
            log_info(format_size_report(build_size_report(data.train, config)))
        if (config.accumulate or 1) % distributed.get_world_size():
            raise UserError(
                f"--accumulate must be divisible by the {distributed.get_world_size()} processes; "
                f"this run has {config.accumulate}."
            )
        return config

    def _create_model(self, config: Config) -> tuple[Model, set[str]]:
        """The model with its initial weights, and the names of those that are pretrained."""
        spec, start, classes = self.request.spec, self.request.start, self.data.dataset.classes
        seed_generator(config.seed, self.hardware.device)
        if start:
            model = create_random_model(spec, config, len(classes))
            pretrained_names, origin = transfer_weights(start, model, classes), start.source
            if config.pretrained:
                freeze_early_layers(model.backbone, config.frozen_stride, config.frozen_blocks)
        else:
            samples = subsample_evenly(self.data.train, CALIBRATION_IMAGE_COUNT)
            images = (decode_for_model(s.path, config, s.rotate) for s in samples)
            model = create_initial_model(spec, config, len(classes), images)
            origin = (
                config.backbone_weights or "its pretrained weights"
                if config.pretrained
                else "scratch"
            )
        if self.request.extend or not start:
            body_names = model.backbone.body.state_dict() if config.pretrained else ()
            pretrained_names = {f"backbone.body.{name}" for name in body_names}
        weights = list(model.backbone.parameters())
        frozen_count = sum(weight.numel() for weight in weights if not weight.requires_grad)
        frozen_fraction = frozen_count / max(sum(weight.numel() for weight in weights), 1)
        flag = "--frozen-blocks" if isinstance(model.backbone.body, ViTBody) else "--frozen-stride"
        log_info(
            f"Backbone: {config.backbone}, from {origin}; {frozen_fraction:.0%} of its weights are "
            f"frozen ({flag})."
        )
        optimize_model(model, self.hardware, for_training=True)
        return model, pretrained_names


def check_output_outside_dataset(output_directory: Path, dataset: Dataset) -> None:
    if output_directory.resolve().is_relative_to(dataset.root.resolve()):
        raise UserError(
            f"{output_directory} is inside the data set at {dataset.root}, which is never written "
            "to. Choose an --out beside it."
        )
