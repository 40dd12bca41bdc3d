"""`python -m benchmarks.peers`: run us and each peer in turn, and record the ratios as JSON."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

import tyro

from common.utils.command_line import HardwareFlags, handle_user_errors

if TYPE_CHECKING:
    from benchmarks.peers.timing import Record
    from common.utils.hardware import Hardware

Case = Literal[
    "nms",
    "pooling",
    "search",
    "recall",
    "evaluation",
    "resnet50",
    "batches",
    "masks",
    "sppnet",
    "mobilenet",
    "training",
    "options",
    "yolo11",
    "sizes",
    "schedules",
    "commands",
]


@dataclass(frozen=True, kw_only=True)
class Peers(HardwareFlags):
    """Time this package beside torchvision, OpenCV, pycocotools, detectron2 and Ultralytics.

    A case whose data is not given is skipped, and so is `batches` on a CPU.
    """

    only: tuple[Case, ...] = get_args(Case)
    out: Path = Path("runs/peers.json")
    """The cases that are run replace their earlier rows in this file."""
    photos: tuple[Path, ...] = ()
    """Labeled images, such as VOC2007 or COCO, for search and commands. Their first 100 count."""
    voc: Path | None = None
    """VOC2007, for recall on all of test, and for evaluation."""
    detections: Path | None = None
    """Detections on VOC2007 test, for evaluation."""
    bccd: Path | None = None
    """BCCD, for resnet50, batches, masks, sppnet, training, options, mobilenet and commands."""
    runs: Path | None = None
    """The directory of `rcnn-family compare` on BCCD, for options, mobilenet and commands."""
    peer_weights: Path = Path("runs/torchvision-bccd.safetensors")
    """The trained peer and its training time are kept here. Delete it on new hardware."""
    detectron2: Path | None = None
    """The Python of an environment that has detectron2 and safetensors."""
    ultralytics: Path | None = None
    """The Python of an environment with ultralytics, onnx and onnxruntime, for YOLO11's cases."""
    yolo11_runs: tuple[Path, ...] = ()
    """Runs of Faster R-CNN, for yolo11 and sizes."""
    yolo11_data: Path | None = None
    """The data set on whose first five validation images yolo11 detects."""
    sizes_data: Path | None = None
    """The data set that --yolo11-runs were trained on, for sizes."""
    schedules_data: tuple[Path, ...] = ()
    """The data sets whose training time schedules estimates."""

    def main(self) -> None:
        import torch

        from benchmarks.record import update_record
        from common.utils.hardware import Hardware
        from common.utils.logging import log_info

        hardware = Hardware.select(self.device, self.precision)
        for case in self.only:
            torch.manual_seed(0)
            if rows := list(self._run_case(case, hardware)):
                update_record(
                    self.out, {case: {"hardware": hardware.get_description(), "rows": rows}}
                )
            else:
                log_info(f"Skipped {case}: its data or device was not given. See --help.")

    def _run_case(self, case: Case, hardware: Hardware) -> Iterator[Record]:
        import fast_rcnn
        import faster_rcnn
        from benchmarks.peers import (
            batches,
            commands,
            evaluation,
            image_sizes,
            lineage,
            networks,
            operations,
            options,
            proposals,
            schedules,
            training,
            yolo11,
        )
        from common.data.load import load_dataset
        from common.training.model_factory import (
            create_detector,
            load_checkpoint,
        )

        match case:
            case "nms":
                yield from operations.benchmark_nms(hardware.device)
            case "pooling":
                yield from operations.benchmark_pooling(hardware.device)
            case "search":
                for dataset in map(load_dataset, self.photos):
                    samples = dataset.splits[dataset.resolve_split_name(None)]
                    yield from proposals.benchmark_search(samples[:100], "fast", dataset.name)
                    yield from proposals.benchmark_search(samples[:10], "quality", dataset.name)
            case "recall" if self.voc:
                yield from proposals.measure_recall(
                    load_dataset(self.voc).splits["test"], "VOC test"
                )
            case "evaluation" if self.voc and self.detections:
                yield from evaluation.benchmark_evaluation(self.detections, self.voc)
            case "resnet50" if self.bccd:
                samples = load_dataset(self.bccd).splits["test"]
                yield from networks.benchmark_resnet50(samples, hardware, self.detectron2)
            case "batches" if self.bccd and hardware.device.type != "cpu":
                yield from batches.benchmark_batches(
                    load_dataset(self.bccd).splits["test"], hardware
                )
            case "masks" if self.bccd:
                yield from lineage.benchmark_masks(
                    load_dataset(self.bccd).splits["test"][0], hardware
                )
            case "sppnet" if self.bccd:
                yield from lineage.benchmark_sppnet(
                    load_dataset(self.bccd).splits["test"], hardware
                )
            case "mobilenet" if self.bccd and self.runs:
                spec = faster_rcnn.SPEC
                detector = create_detector(
                    spec, load_checkpoint(spec, self.runs / spec.name), hardware, image_size=512
                )
                yield from networks.benchmark_mobilenet(
                    detector, load_dataset(self.bccd).splits["test"][0]
                )
            case "training" if self.bccd:
                self.peer_weights.parent.mkdir(parents=True, exist_ok=True)
                yield from training.benchmark_training(
                    load_dataset(self.bccd), self.peer_weights, hardware
                )
            case "options" if self.bccd and self.runs:
                for spec in (fast_rcnn.SPEC, faster_rcnn.SPEC):
                    yield from options.measure_options(
                        spec, self.runs / spec.name, load_dataset(self.bccd), hardware
                    )
            case "yolo11" if self.ultralytics and self.yolo11_runs and self.yolo11_data:
                samples = load_dataset(self.yolo11_data).splits["val"]
                paths = [sample.path for sample in samples[: yolo11.TIMED_IMAGE_COUNT]]
                yield from yolo11.benchmark_yolo11(
                    self.ultralytics, self.yolo11_runs, paths, self.precision
                )
            case "sizes" if self.ultralytics and self.yolo11_runs and self.sizes_data:
                dataset = load_dataset(self.sizes_data)
                yield from image_sizes.benchmark_image_sizes(
                    self.ultralytics, self.yolo11_runs, dataset, self.precision
                )
            case "schedules" if self.ultralytics and self.schedules_data:
                yield from schedules.benchmark_schedules(
                    self.ultralytics, self.schedules_data, hardware
                )
            case "commands" if self.bccd and self.runs and self.photos:
                spec, samples = faster_rcnn.SPEC, load_dataset(self.bccd).splits["test"]
                run = self.runs / spec.name
                yield from commands.benchmark_startup(run, samples[0].path, self.photos[0])
                detector = create_detector(spec, load_checkpoint(spec, run), hardware)
                yield from commands.benchmark_many_inputs(run, detector, samples)


if __name__ == "__main__":
    with handle_user_errors():
        tyro.cli(Peers, prog="python -m benchmarks.peers").main()
