"""The benchmarks that the manual's examples skip, as they need a GPU or Ultralytics."""

from contextlib import nullcontext

import pytest
from helpers import get_tiny_settings
from tiny_benchmarks import shrink_peers

from benchmarks.peers import batches, schedules, yolo11
from common.data.load import load_dataset
from common.utils.hardware import Hardware
from faster_rcnn import SPEC


def test_schedules_scale_each_round_to_a_whole_training(shapes, monkeypatch):
    def time_with_fixed_seconds(workloads, rounds):
        for workload in workloads:
            workload()
        return [[3.0 * schedules.STEPS_PER_ROUND] * rounds, [2.0] * rounds]

    peer_commands = []
    monkeypatch.setattr(yolo11, "start_worker", lambda *_: nullcontext(peer_commands.append))
    monkeypatch.setattr(schedules, "time_interleaved", time_with_fixed_seconds)
    config = SPEC.get_config(**get_tiny_settings("faster-rcnn", steps=50))
    monkeypatch.setitem(SPEC.recipes, "default", config)
    *rows, total = schedules.benchmark_schedules("python", [shapes] * 2, Hardware.select("cpu"))

    peer_seconds = 100 * len(load_dataset(shapes).splits["train"]) * 2.0 / 4
    assert peer_commands == ["train yolo11s"] * 2
    assert [(row["seconds"], row["peer_seconds"]) for row in rows] == [(150, peer_seconds)] * 2
    assert (total["seconds"], total["ratio"]) == (300, pytest.approx(peer_seconds / 150))


def test_each_batch_size_is_timed_against_both_peers(shapes, monkeypatch):
    shrink_peers(monkeypatch)
    for name in ("DETECTION_BATCH_SIZES", "TRAINING_BATCH_SIZES"):
        monkeypatch.setattr(batches, name, (3,))
    samples, hardware = load_dataset(shapes).splits["train"][:2], Hardware.select("cpu", "float32")
    rows = list(batches.benchmark_batches(samples, hardware))
    assert [(row["work"], row["peer"]) for row in rows] == [
        (f"{work}, batch 3, float32", peer)
        for work in ("Detection", "Training step")
        for peer in ("torchvision", "torchvision, channels-last")
    ]
