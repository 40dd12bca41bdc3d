"""Detection and a training step against torchvision and detectron2, on the same weights."""

import copy
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torchvision.models.detection import MaskRCNN, fasterrcnn_mobilenet_v3_large_fpn

from benchmarks.peers import torchvision_models
from benchmarks.peers.timing import Record, Workload, require_agreement, run_benchmark
from benchmarks.peers.workers import start_worker
from common.checkpoints.checkpoint import load_weights
from common.data.batches import build_example
from common.data.dataset import Sample
from common.data.images import decode_image
from common.inference.detector import Detector
from common.inference.optimization import optimize_model
from common.networks.model import Model
from common.networks.pretraining import freeze_early_layers
from common.ops.batching import collate_examples
from common.structures import Batch, Detections
from common.training.model_factory import create_detector, create_random_model
from common.training.optimizer import create_optimizer
from common.training.train_loop import LossWrapper, run_optimizer_step
from common.utils.hardware import Hardware
from faster_rcnn import MASK_SPEC, SPEC, torchvision_weights

RATE = 1e-7  # real updates, but so small that every round does the same work


def measure_disagreement(ours: Detections, theirs: Mapping[str, Tensor]) -> tuple[float, float]:
    """The largest difference in pixels and in score. Near-equal scores may come in either order."""
    boxes, scores, labels = (theirs[name].cpu() for name in ("boxes", "scores", "labels"))
    if len(ours) != len(boxes) or len(ours) == 0:
        return float("inf"), float("inf")
    distances = (ours.boxes[:, None] - boxes).abs().amax(dim=2)
    distances, peer_indices = distances.masked_fill(
        ours.labels[:, None] + 1 != labels, torch.inf
    ).min(dim=1)
    return float(distances.max()), float((ours.scores - scores[peer_indices]).abs().max())


def check_agreement(module: nn.Module, samples: Sequence[Sample], device: torch.device) -> Record:
    """Our float32 detections with the module's weights, against its own."""
    spec = MASK_SPEC if isinstance(module, MaskRCNN) else SPEC
    checkpoint = torchvision_weights.import_checkpoint(module)
    detector = create_detector(spec, checkpoint, Hardware(device, "float32"))
    distances, count = [], 0
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # true float32 on a GPU too
        for sample in samples:
            detections = detector.detect(sample.path)
            distances.append(measure_disagreement(detections, detect_with(module, sample)))
            count += len(detections)
    pixels, scores = map(max, zip(*distances, strict=True))
    require_agreement(pixels < 0.01 and scores < 1e-4, f"(pixels, score) by image: {distances}")
    return {"images": len(samples), "detections": count, "pixels": pixels, "score": scores}


@torch.inference_mode()
def detect_with(module: nn.Module, sample: Sample, bfloat16: bool = False) -> dict[str, Tensor]:
    device = next(module.parameters()).device
    with torch.autocast(device.type, torch.bfloat16, bfloat16):
        image, _ = torchvision_models.read_example(sample)
        detections: dict[str, Tensor] = module([image.to(device)])[0]
    return detections


def create_resnet50_peer(device: torch.device) -> Any:
    module = torchvision_models.create_resnet_fpn(
        "resnet50.tv_in1k", 90, min_size=600, max_size=1000
    )
    module.roi_heads.box_predictor.cls_score.weight.data *= 12  # so that untrained heads detect
    return module.eval().to(device)


def benchmark_resnet50(
    samples: Sequence[Sample], hardware: Hardware, detectron2: Path | None
) -> Iterator[Record]:
    """Short edge 600, 90 classes, 1,000 proposals; in training, 2 images of 512 regions."""
    module = create_resnet50_peer(hardware.device)
    agreement = check_agreement(module, samples[:3], hardware.device)
    tuned = copy.deepcopy(module).to(memory_format=torch.channels_last)
    with ExitStack() as stack:
        remote = (
            stack.enter_context(_start_detectron2(detectron2, module, samples[:2], hardware))
            if detectron2
            else None
        )
        for precision in dict.fromkeys([hardware.precision, "float32"]):
            on, bfloat16 = Hardware(hardware.device, precision), precision == "bfloat16"
            detector = create_detector(SPEC, torchvision_weights.import_checkpoint(module), on)
            tuned_name = f"torchvision, channels-last, {precision}"
            peers: dict[str, Workload] = {
                "torchvision": partial(detect_with, module.eval(), samples[0]),
                tuned_name: partial(detect_with, tuned.eval(), samples[0], bfloat16),
            }
            if remote:
                peers["detectron2"] = partial(remote, "detect")
            ours = partial(detector.detect, samples[0].path)
            yield from run_benchmark(
                f"Detection, ResNet-50 FPN, {precision}", ours, peers, agreement=agreement
            )

            peers = {
                "torchvision": _create_peer_step(module, samples[:2], False),
                tuned_name: _create_peer_step(tuned, samples[:2], bfloat16),
            }
            if remote:
                peers["detectron2"] = partial(remote, "train")
            step = _create_our_step(module, samples[:2], on)
            yield from run_benchmark(
                f"Training step, ResNet-50 FPN, {precision}", step, peers, rounds=3
            )


def benchmark_mobilenet(detector: Detector, sample: Sample) -> Iterator[Record]:
    """The peer's weights are random. Its cost does not depend on them, bar the final NMS."""
    size = detector.model.config.image_size
    module = fasterrcnn_mobilenet_v3_large_fpn(
        weights=None,
        weights_backbone=None,
        num_classes=len(detector.classes) + 1,
        min_size=size,
        max_size=size,
    )
    peer = partial(detect_with, module.eval().to(detector.hardware.device), sample)
    work = f"Faster R-CNN (fast), {size} px, file to boxes, {detector.hardware.precision}"
    yield from run_benchmark(
        work, partial(detector.detect, sample.path), {"torchvision MobileNetV3 FPN": peer}, calls=3
    )


def load_batch(model: Model, samples: Sequence[Sample]) -> Batch:
    no_proposals = torch.empty(0, 4)
    examples = [build_example(decode_image(s.path), no_proposals, model.config, s) for s in samples]
    return collate_examples(examples, model.backbone.mean, model.backbone.std)


def create_our_step(module: nn.Module, hardware: Hardware) -> tuple[Model, Callable[[Batch], None]]:
    """Our model with the weights of `module`, and a function that trains it on one batch."""
    checkpoint = torchvision_weights.import_checkpoint(module)
    config = (
        SPEC.get_config()
        .from_dict(checkpoint.metadata.settings)
        .with_settings(optimizer="sgd", learning_rate=RATE)
    )
    model = create_random_model(SPEC, config, len(checkpoint.metadata.classes))
    load_weights(model, checkpoint.weights, checkpoint.source)
    freeze_early_layers(model.backbone, config.frozen_stride)
    optimize_model(model.train(), hardware, for_training=True)
    optimizer = create_optimizer(model, config, (), hardware)

    def run_step(batch: Batch) -> None:
        run_optimizer_step(LossWrapper(model, hardware), [(0, batch)], optimizer, config, hardware)

    return model, run_step


def _create_our_step(module: nn.Module, samples: Sequence[Sample], hardware: Hardware) -> Workload:
    model, run_step = create_our_step(module, hardware)
    return lambda: run_step(load_batch(model, samples))


def _create_peer_step(module: Any, samples: Sequence[Sample], bfloat16: bool) -> Workload:
    optimizer = torchvision_models.create_sgd_optimizer(module.train(), RATE)
    return partial(
        torchvision_models.run_step, module, optimizer, samples, [False] * len(samples), bfloat16
    )


@contextmanager
def _start_detectron2(
    python: Path, module: nn.Module, samples: Sequence[Sample], hardware: Hardware
) -> Iterator[Any]:
    tensors = {f"model/{name}": value.cpu() for name, value in module.state_dict().items()}
    for index, sample in enumerate(samples):
        tensors |= {
            f"{name}/{index}": value
            for name, value in torchvision_models.read_example(sample)[1].items()
        }
    with tempfile.TemporaryDirectory() as directory:
        save_file(tensors, Path(directory, "job.safetensors"))
        job, paths = Path(directory, "job.safetensors"), (sample.path for sample in samples)
        arguments = job, hardware.device, torch.get_num_threads(), *paths
        with start_worker(python, "detectron2_worker.py", *arguments) as run_command:
            yield run_command
