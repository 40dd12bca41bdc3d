"""What a run records about its origin, and whether an existing run has the same origin."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from common import __version__
from common.checkpoints.provenance import get_trained_digests
from common.checkpoints.run_directory import (
    METADATA_FILE,
    RunArguments,
    RunMetadata,
    is_unused,
    read_metadata,
)
from common.config import Config
from common.data.splits import TrainingData, get_short_digest
from common.training.request import TrainingRequest
from common.training.source_digest import compute_source_digest
from common.utils.distributed import get_world_size
from common.utils.files import compute_file_digest
from common.utils.hardware import Hardware
from common.utils.logging import log_warning


@dataclass(frozen=True)
class RunIdentity:
    request: TrainingRequest
    data: TrainingData
    precision: str

    @cached_property
    def arguments(self) -> RunArguments:
        request, start_fingerprint = self.request, None
        if request.start:
            start_fingerprint = request.start.compute_fingerprint()
        elif (path := Path(request.config.backbone_weights or "").expanduser()).is_file():
            start_fingerprint = compute_file_digest(path)
        return RunArguments(
            request.recipe,
            {name: getattr(request.config, name) for name in request.passed_settings},
            self.precision,
            self.data.compute_fingerprint(),
            start_fingerprint,
            is_extension=bool(request.extend),
        )

    @cached_property
    def category_ids(self) -> list[int]:
        """Each class's id in the training split. A class of other splits only gets a new id."""
        dataset = self.data.dataset
        ids = {label: id_ for id_, label in dataset.get_category_labels(self.data.split).items()}
        first_unused_id = max(ids.values(), default=0) + 1
        return [ids.get(label, first_unused_id + label) for label in range(len(dataset.classes))]

    def create_metadata(self, config: Config, hardware: Hardware) -> RunMetadata:
        """`config` is the request's, with its open settings fitted."""
        request, data, settings = self.request, self.data, asdict(config)
        parent = request.start_metadata
        digests = get_trained_digests(parent, data.dataset) | set(map(get_short_digest, data.train))
        metadata = RunMetadata(
            model=request.spec.name,
            model_reference=request.spec.reference,
            classes=data.dataset.classes,
            category_ids=self.category_ids,
            settings=settings,
            threshold=config.initial_threshold,
            open_settings={k: v for k, v in asdict(request.config).items() if settings[k] != v},
            arguments=self.arguments,
            data={
                "name": data.dataset.title,
                "split": data.split,
                "images": len(data.train),
                "validation": data.validation_note,
                "held_out": [sample.path.name for sample in data.validation if data.is_held_out],
            },
            hardware=hardware.get_description(),
            package_version=__version__,
            source_digest=compute_source_digest(request.spec, request.config),
            trained_digests=" ".join(sorted(digests)),
        )
        if get_world_size() > 1:
            metadata.hardware["processes"] = get_world_size()
        if parent and parent.validation and parent.classes == metadata.classes:
            metadata.threshold = parent.threshold  # The first validation replaces it.
        return metadata

    def find_run_conflict(self, run_directory: Path) -> str | None:
        """What training into `run_directory` would overwrite, or None if it holds this same run."""
        if is_unused(run_directory):
            return None
        if not (run_directory / METADATA_FILE).exists():
            return "files that are not a run"
        metadata, spec, current = read_metadata(run_directory), self.request.spec, self.arguments
        recorded = metadata.arguments
        if not recorded or (metadata.model, metadata.model_reference) != (
            spec.name,
            spec.reference,
        ):
            return "a run of another model"
        if recorded.data_fingerprint != current.data_fingerprint:
            return "a run on other data"
        if metadata.category_ids != self.category_ids:
            return "a run on data with other category ids"
        if recorded.start_fingerprint != current.start_fingerprint:
            return "a run that started from other weights"
        differences = self.request.list_differences(metadata) + [
            f"{name} {getattr(recorded, name)}, not {getattr(current, name)}"
            for name in ("precision", "is_extension")
            if getattr(recorded, name) != getattr(current, name)
        ]
        return f"a run with {'; '.join(differences)}" if differences else None

    def warn_of_changed_code(self, metadata: RunMetadata, run_directory: Path) -> None:
        digest = compute_source_digest(self.request.spec, self.request.config)
        if (metadata.package_version, metadata.source_digest) != (__version__, digest):
            log_warning(
                f"The code differs from that which trained {run_directory}: it had version "
                f"{metadata.package_version or '0.1.0'} and source hash "
                f"{metadata.source_digest or 'unknown'}, and this is {__version__} with {digest}. "
                "To train with this code from the start, choose a new --out."
            )
