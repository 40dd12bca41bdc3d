"""The benchmark of speed against accuracy, with a stand-in for the peer's process."""

from contextlib import nullcontext

import pytest

import rcnn_family
from benchmarks.peers import image_sizes, yolo11
from benchmarks.suite.table import YOLO11S_AP50
from common.data.load import load_dataset
from docs.generate.image_sizes import plot_image_sizes


def test_each_size_has_the_score_of_evaluate_and_is_plotted(run, shapes, tmp_path, monkeypatch):
    peer_commands, dataset = [], load_dataset(shapes)
    monkeypatch.setattr(yolo11, "start_worker", lambda *_: nullcontext(peer_commands.append))
    monkeypatch.setattr(yolo11, "ROUND_COUNT", 1)
    monkeypatch.setattr(image_sizes, "IMAGE_SIZES", (32, 160))
    monkeypatch.setitem(YOLO11S_AP50, dataset.name, 0.5)
    rows = list(image_sizes.benchmark_image_sizes("python", [run], dataset, "float32"))

    assert set(peer_commands) == {"detect yolo11s"}
    for row, size in zip(rows, (32, 160), strict=True):
        detector = rcnn_family.load(run, image_size=size, device="cpu", precision="float32")
        expected = rcnn_family.evaluate(detector, shapes, "val")["coco_ap50"]
        assert (row["image_size"], row["coco_ap50"]) == (size, pytest.approx(expected))
    assert rows[0]["coco_ap50"] < rows[1]["coco_ap50"]
    plot_image_sizes(rows, tmp_path / "plot.svg")
    text = (tmp_path / "plot.svg").read_text(encoding="utf-8")
    assert "resnet18" in text and "YOLO11s" in text
