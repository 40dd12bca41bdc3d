"""Trained runs against Ultralytics' YOLO11 on a CPU, from a file to boxes."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from benchmarks.peers.timing import Record, Workload, build_result, time_interleaved
from benchmarks.peers.workers import start_worker
from common.data.images import read_image
from common.inference.detector import Detector
from common.inference.export import export_onnx
from common.inference.export_inputs import InputFormat, open_session
from common.training.model_factory import create_detector, load_checkpoint
from common.utils.hardware import Hardware
from faster_rcnn import SPEC

IMAGE_SIZE = 640  # This is the peer's default.
ROUND_COUNT, TIMED_IMAGE_COUNT = 5, 5


def benchmark_yolo11(
    python: Path, runs: Sequence[Path], paths: Sequence[Path], precision: str
) -> Iterator[Record]:
    """`runs` are Faster R-CNN's. Each round detects in all of `paths`."""
    with tempfile.TemporaryDirectory() as directory, start_yolo11(python, paths) as run_command:

        def time_workloads(ours: dict[str, Workload], peers: dict[str, str]) -> Iterator[Record]:
            workloads = list(ours.values())
            workloads += [partial(run_command, command) for command in peers.values()]
            times = time_per_image(workloads, paths)
            for work, our_times in zip(ours, times, strict=False):
                for peer, peer_times in zip(peers, times[len(ours) :], strict=True):
                    yield build_result(work, peer, our_times, peer_times)

        native: dict[str, Workload] = {}
        exported: dict[str, Workload] = {}
        for index, run in enumerate(runs):
            load = partial(load_detector, run, precision=precision)
            detector, onnx_path = load(), Path(directory, f"{index}.onnx")
            title = f"Faster R-CNN ({detector.model.config.backbone}), {IMAGE_SIZE} px"
            native[f"{title}, {detector.hardware.precision}"] = partial(
                detect_in_files, detector, paths
            )
            export_onnx(load, onnx_path, None, InputFormat())
            exported[f"{title}, ONNX Runtime"] = _create_onnx_workload(onnx_path, paths)
        yield from time_workloads(native, {f"YOLO11{s}": f"detect yolo11{s}" for s in "sn"})
        yield from time_workloads(exported, {"YOLO11s, ONNX Runtime": "detect yolo11s.onnx"})


@contextmanager
def start_yolo11(python: Path, paths: Sequence[Path]) -> Iterator[Callable[[str], None]]:
    """The peer's worker, whose `detect` command runs on all of `paths`."""
    with tempfile.TemporaryDirectory() as directory:
        arguments = directory, torch.get_num_threads(), *paths
        with start_worker(python, "ultralytics_worker.py", *arguments) as run_command:
            yield run_command


def time_per_image(workloads: Sequence[Workload], paths: Sequence[Path]) -> list[list[float]]:
    """Each workload detects in all of `paths`."""
    rounds = time_interleaved(workloads, ROUND_COUNT)
    return [[seconds / len(paths) for seconds in own] for own in rounds]


def load_detector(
    run: Path, precision: str, image_size: int = IMAGE_SIZE, device: str = "cpu"
) -> Detector:
    checkpoint, hardware = load_checkpoint(SPEC, run), Hardware.select(device, precision)
    return create_detector(SPEC, checkpoint, hardware, image_size=image_size)


def detect_in_files(detector: Detector, paths: Sequence[Path]) -> None:
    for path in paths:
        detector.detect(path)


def _create_onnx_workload(onnx_path: Path, paths: Sequence[Path]) -> Workload:
    import onnx

    run_graph = open_session(onnx.load(onnx_path))
    return lambda: [run_graph(image=torch.from_numpy(read_image(path))) for path in paths]
