"""A whole training with no flags against YOLO11s's, each extrapolated from a few of its steps."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.peers.timing import Record, Workload, build_result, time_interleaved
from benchmarks.peers.yolo11 import start_yolo11
from common.config import Config
from common.data.augmentation import iterate_batches, sample_augmentations
from common.data.batches import build_example
from common.data.dataset import Sample
from common.data.images import decode_for_model
from common.data.load import load_dataset
from common.data.splits import build_training_data
from common.inference.optimization import optimize_model
from common.ops.batching import collate_examples
from common.training.data_defaults import fit_config
from common.training.model_factory import create_initial_model
from common.training.optimizer import create_optimizer
from common.training.train_loop import LossWrapper, run_optimizer_step
from common.utils.hardware import Hardware
from common.utils.threads import limit_busy_waiting
from faster_rcnn import SPEC

PEER_EPOCHS, PEER_BATCH_SIZE = 100, 4
ROUND_COUNT, STEPS_PER_ROUND = 3, 6  # Our steps differ in their crop size, so a round has several.


def benchmark_schedules(
    python: Path, directories: Sequence[Path], hardware: Hardware
) -> Iterator[Record]:
    """One row for each data set, and one for their sum. Neither side validates."""
    peer, total_seconds = f"YOLO11s, {PEER_EPOCHS} epochs", np.zeros((2, ROUND_COUNT))
    with start_yolo11(python, []) as run_command:
        for directory in directories:
            data = build_training_data(load_dataset(directory), None, 0)
            config = fit_config(SPEC, SPEC.get_config(), data)
            run_steps = _create_workload(config, data.train, len(data.dataset.classes), hardware)
            workloads = run_steps, partial(run_command, "train yolo11s")
            our_round_count = (config.steps or 0) / STEPS_PER_ROUND
            peer_step_count = PEER_EPOCHS * len(data.train) / PEER_BATCH_SIZE
            seconds = np.array(time_interleaved(workloads, ROUND_COUNT))  # (2, ROUND_COUNT)
            seconds *= [[our_round_count], [peer_step_count]]
            total_seconds += seconds
            work = f"Training on {directory.name}, {config.steps:,} steps"
            yield build_result(work, peer, *seconds.tolist())
    yield build_result("Training on all of them", peer, *total_seconds.tolist())


def _create_workload(
    config: Config, samples: Sequence[Sample], class_count: int, hardware: Hardware
) -> Workload:
    """Each call loads and trains on the next `STEPS_PER_ROUND` minibatches."""
    model = create_initial_model(
        SPEC, config, class_count, [decode_for_model(samples[0].path, config, samples[0].rotate)]
    )
    optimize_model(model.train(), hardware, for_training=True)
    pretrained_names = {f"backbone.body.{name}" for name in model.backbone.body.state_dict()}
    optimizer = create_optimizer(model, config, pretrained_names, hardware)
    wrapper, batches = LossWrapper(model, hardware), enumerate(iterate_batches(samples, config))

    @limit_busy_waiting()
    def run_steps() -> None:
        for _ in range(STEPS_PER_ROUND):
            index, subset = next(batches)
            pairs = zip(subset, sample_augmentations(subset, config, index), strict=False)
            examples = [
                build_example(
                    decode_for_model(s.path, config, s.rotate), torch.empty(0, 4), config, s, a
                )
                for s, a in pairs
            ]
            batch = collate_examples(examples, model.backbone.mean, model.backbone.std)
            run_optimizer_step(wrapper, [(index, batch)], optimizer, config, hardware)

    return run_steps
