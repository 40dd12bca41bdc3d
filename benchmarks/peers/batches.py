"""A training step and detection at the batch sizes of a GPU, against torchvision with autocast."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from benchmarks.peers import networks, torchvision_models
from benchmarks.peers.timing import Record, run_benchmark
from common.data.dataset import Sample
from common.training.model_factory import create_detector
from common.utils.hardware import Hardware
from faster_rcnn import SPEC, torchvision_weights

DETECTION_BATCH_SIZES, TRAINING_BATCH_SIZES = (1, 16), (4, 16)
CALLS_PER_ROUND = 3


def benchmark_batches(samples: Sequence[Sample], hardware: Hardware) -> Iterator[Record]:
    """Both start from images on the device, as a loader's threads prepare those in parallel."""
    module = networks.create_resnet50_peer(hardware.device)
    bfloat16 = hardware.precision == "bfloat16"
    checkpoint = torchvision_weights.import_checkpoint(module)
    detector = create_detector(SPEC, checkpoint, hardware)
    model, run_our_step = networks.create_our_step(module, hardware)
    peers = {
        "torchvision": module,
        "torchvision, channels-last": copy.deepcopy(module).to(memory_format=torch.channels_last),
    }

    def load_batches(batch_size: int) -> tuple[Any, Any, Any]:
        subset = [samples[index % len(samples)] for index in range(batch_size)]
        peer_batch = torchvision_models.load_batch(module, subset, [False] * batch_size)
        return networks.load_batch(model, subset), *peer_batch

    for batch_size in DETECTION_BATCH_SIZES:
        batch, images, _ = load_batches(batch_size)
        with torch.no_grad(), hardware.autocast():
            rows = run_benchmark(
                f"Detection, batch {batch_size}, {hardware.precision}",
                partial(detector.model.detect, batch),
                {name: partial(peer, images) for name, peer in peers.items()},
                calls=CALLS_PER_ROUND,
            )
        yield from rows

    for batch_size in TRAINING_BATCH_SIZES:
        batch, images, targets = load_batches(batch_size)
        peer_steps = {}
        for name, peer in peers.items():
            optimizer = torchvision_models.create_sgd_optimizer(peer.train(), networks.RATE)
            peer_steps[name] = partial(
                torchvision_models.run_step_on_batch, peer, optimizer, images, targets, bfloat16
            )
        work = f"Training step, batch {batch_size}, {hardware.precision}"
        yield from run_benchmark(
            work, partial(run_our_step, batch), peer_steps, calls=CALLS_PER_ROUND
        )
