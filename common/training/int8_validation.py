"""Whether a finished run may detect in int8. That is faster on a CPU, but rounds more coarsely."""

from collections.abc import Sequence
from pathlib import Path

from common.checkpoints.checkpoint import Checkpoint
from common.checkpoints.run_directory import BEST_FILE, RunMetadata, read_tensors
from common.data.dataset import Sample
from common.evaluation.scoring import COMPARED_METRICS, can_reveal_loss
from common.training.model_factory import create_detector
from common.training.spec import ModelSpec
from common.utils.hardware import Hardware
from common.utils.logging import log_info

MAX_SCORE_LOSS = 0.005  # int8 may lower each of COMPARED_METRICS by this much.


def validate_int8(
    spec: ModelSpec,
    run_directory: Path,
    metadata: RunMetadata,
    samples: Sequence[Sample],
    hardware: Hardware,
) -> None:
    """Score the best weights in int8 on the validation `samples`, and record it in `metadata`."""
    if not (float_scores := metadata.validation) or not can_reveal_loss(float_scores):
        return
    if not (path := run_directory / BEST_FILE).is_file():
        return
    weights, _ = read_tensors(path)
    checkpoint = Checkpoint(str(run_directory), metadata, weights)
    int8, backbone = Hardware(hardware.device, "int8"), metadata.settings["backbone"]
    detector = create_detector(spec, checkpoint, int8, backbone=backbone)
    scores = detector.score(detector.detect_samples(samples), samples, metadata.classes)
    names = [name for name in COMPARED_METRICS if name in scores]
    metadata.int8_validation = {name: scores[name] for name in names}
    metadata.allows_int8 = all(float_scores[n] - scores[n] <= MAX_SCORE_LOSS for n in names)
    log_info(
        f"In int8, validation COCO AP is {scores['coco_ap']:.3f}, against "
        f"{float_scores['coco_ap']:.3f}. On a CPU without bfloat16, this run will detect in "
        f"{'int8' if metadata.allows_int8 else 'float32'}."
    )
