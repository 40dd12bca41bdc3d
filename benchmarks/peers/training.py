"""Time to accuracy: how long we take to reach the COCO AP of torchvision's ResNet-18 FPN."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from benchmarks.baseline import SAMPLED_LOSS_SETTINGS
from benchmarks.peers import torchvision_models
from benchmarks.peers.networks import check_agreement, detect_with
from benchmarks.peers.timing import Record, build_result
from common.data.checks import check_split
from common.data.dataset import Dataset
from common.data.splits import build_training_data
from common.inference.result import DetectionResult
from common.training.job import TrainingJob
from common.training.model_factory import create_detector, load_checkpoint
from common.training.request import TrainingRequest
from common.utils.hardware import Hardware
from common.utils.timing import get_synchronized_time
from faster_rcnn import SPEC

PEER_EPOCHS = 3
# Chosen by training on BCCD's train split and scoring val.
SETTINGS: dict[str, Any] = SAMPLED_LOSS_SETTINGS | {
    "optimizer": "adamw",
    "batch_size": 2,
    "layer_norm": False,
    "standardise": False,
    "train_split": "trainval",
    "epochs": 6,
    "image_size": 320,
    "fpn_strides": (8, 16),
    "anchor_sizes": (24, 32, 48, 64, 96, 128),
    "pretrained_rate": 0.2,
    "crop_size": None,
    "rare_share": 0.0,
    "full_rate_inputs": None,
    "regions_per_image": 128,
    "shared_boxes": False,
    "box_loss_weight": 1.0,
}


def benchmark_training(dataset: Dataset, peer_file: Path, hardware: Hardware) -> Iterator[Record]:
    """Both train on trainval and are scored once on test. The peer is kept in `peer_file`."""
    peer = torchvision_models.create_resnet_fpn(
        "resnet18.tv_in1k", len(dataset.classes), min_size=480, max_size=640
    )
    peer.to(hardware.device)
    if not peer_file.exists():
        seconds = torchvision_models.train_detector(peer, dataset.splits["trainval"], PEER_EPOCHS)
        save_file(peer.state_dict(), peer_file, {"seconds": str(seconds)})
    with safe_open(peer_file, "pt") as file:
        weights, details = load_file(peer_file), file.metadata()
    peer.eval().load_state_dict(weights)

    with tempfile.TemporaryDirectory() as directory:
        start, config = get_synchronized_time(), SPEC.get_config("fast", **SETTINGS)
        data = build_training_data(dataset, config.train_split, config.seed)
        TrainingJob(
            TrainingRequest(SPEC, "fast", SETTINGS), data, str(hardware.device), hardware.precision
        ).run(Path(directory))
        seconds = get_synchronized_time() - start
        detector = create_detector(SPEC, load_checkpoint(SPEC, directory), hardware)

    test = check_split(dataset, "test")
    theirs = [
        DetectionResult(
            detections["boxes"].cpu(),
            detections["scores"].cpu(),
            detections["labels"].cpu() - 1,
            torch.empty(0, 4),
            image_size=sample.size,
            classes=dataset.classes,
        )
        for sample in test
        for detections in [detect_with(peer, sample)]
    ]
    accuracy = {}
    for name, detections in (("ours", detector.detect_samples(test)), ("peer", theirs)):
        scores = detector.score(detections, test, dataset.classes)
        accuracy[name] = {key: scores[key] for key in ("coco_ap", "coco_ap50", "voc07_map")}
    yield build_result(
        f"Training on {dataset.name} trainval, {hardware.precision}",
        "torchvision ResNet-18 FPN",
        [seconds],
        [float(details["seconds"])],
        accuracy=accuracy,
        settings=SETTINGS,
        agreement=check_agreement(peer, test, hardware.device),
    )
