"""Speed against accuracy: trained runs at several image sizes, timed beside YOLO11s at its own."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks.peers.timing import Record, build_result
from benchmarks.peers.yolo11 import (
    TIMED_IMAGE_COUNT,
    detect_in_files,
    load_detector,
    start_yolo11,
    time_per_image,
)
from benchmarks.suite.table import YOLO11S_AP50
from common.data.checks import check_split
from common.data.dataset import Dataset

IMAGE_SIZES = (192, 256, 384, 512, 640)


def benchmark_image_sizes(
    python: Path, runs: Sequence[Path], dataset: Dataset, precision: str
) -> Iterator[Record]:
    """`runs` were trained on `dataset`, and are scored on its val split."""
    samples = check_split(dataset, "val")
    paths = [sample.path for sample in samples[:TIMED_IMAGE_COUNT]]
    detectors = [load_detector(r, precision, size) for r, size in product(runs, IMAGE_SIZES)]
    with start_yolo11(python, paths) as run_command:
        workloads = [partial(detect_in_files, detector, paths) for detector in detectors]
        *times, peer_times = time_per_image(
            [*workloads, partial(run_command, "detect yolo11s")], paths
        )
    for detector, our_times in zip(detectors, times, strict=True):
        config = detector.model.config
        scores = detector.score(detector.detect_samples(samples), samples, dataset.classes)
        yield build_result(
            f"Faster R-CNN ({config.backbone}), {detector.hardware.precision}",
            "YOLO11s",
            our_times,
            peer_times,
            data=dataset.name,
            image_size=config.image_size,
            coco_ap50=scores["coco_ap50"],
            published_peer_ap50=YOLO11S_AP50.get(dataset.name),
        )
