"""The benchmarks at a size that takes seconds, with their data in the working directory."""

import shutil

from helpers import run_cli

import rcnn_family
from benchmarks import scaling
from benchmarks.claims import experiments
from benchmarks.peers import commands, evaluation, operations, timing, torchvision_models, yolo11
from benchmarks.voc2007.rows import ROWS
from common.training.request import TrainingRequest


def prepare_accuracy_benchmarks(shapes, monkeypatch):
    shutil.copytree(shapes, "voc2007")
    for name, request in ROWS.items():
        monkeypatch.setitem(ROWS, name, TrainingRequest(request.spec, "fast"))
    monkeypatch.setattr(experiments, "TRAINING_ABLATIONS", experiments.TRAINING_ABLATIONS[1:2])


def prepare_speed_benchmarks(shapes, monkeypatch):
    for name in ("voc07-sample", "coco-tiny", "voc2007", "aquarium"):
        shutil.copytree(shapes, name)
    for model in ("fast-rcnn", "faster-rcnn"):
        rcnn_family.train(model, shapes, f"runs/bccd/{model}")
    shutil.copytree(shapes / "test", "test-images", ignore=shutil.ignore_patterns("*.json"))
    run_cli("detect", "runs/mine", "test-images", "--threshold", 0, "--out", "voc-detections")
    shrink_peers(monkeypatch)
    _shrink_scaling(monkeypatch)


def shrink_peers(monkeypatch):
    time_interleaved, create_peer = timing.time_interleaved, torchvision_models.create_resnet_fpn

    def time_once(workloads, *_, **__):
        return time_interleaved(workloads, rounds=1, warm_up=False)

    def create_small_peer(_, num_classes, **settings):
        settings |= {"min_size": 64, "max_size": 96, "box_batch_size_per_image": 8}
        settings |= {"rpn_post_nms_top_n_test": 3, "box_score_thresh": 1e-6}
        return create_peer("resnet18.tv_in1k", num_classes, **settings)

    def run_in_this_process(option, _, *arguments):
        if option == "-m":
            run_cli(*arguments)

    for module in (timing, commands, evaluation, yolo11):
        monkeypatch.setattr(module, "time_interleaved", time_once)
    monkeypatch.setattr(torchvision_models, "create_resnet_fpn", create_small_peer)
    monkeypatch.setattr(operations, "NMS_BOX_COUNTS", (10, 2000))
    monkeypatch.setattr(operations, "ROI_COUNT", 5)
    monkeypatch.setattr(commands, "_run_python", run_in_this_process)
    for name in ("IMAGE_COUNT", "FRAME_COUNT", "NETWORK_CALL_COUNT"):
        monkeypatch.setattr(commands, name, 2)


def _shrink_scaling(monkeypatch):
    time_command = scaling._time_command

    def run_in_this_process(command, cache):
        """Only `--help` gets a new process, as the other commands would import torch again."""
        if "--help" in command:
            return time_command(command, cache)
        run_cli(*command)
        return {}

    monkeypatch.setattr(scaling, "_time_command", run_in_this_process)
    for work, (sizes, build_command) in scaling.CASES.items():
        monkeypatch.setitem(scaling.CASES, work, ([min(sizes[0], 4)], build_command))
