import json
import shutil
import subprocess
import sys

import pytest
from helpers import run_cli
from PIL import Image

import rcnn_family

TINY_FLAGS = ["--backbone", "test_resnet", "--no-pretrained", "--epochs", "1"]


def run_with_import_log(module, *arguments):
    """The command's output, and the names of the modules that it imported."""
    command = [sys.executable, "-X", "importtime", "-m", module, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return result.stdout, {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


@pytest.mark.parametrize(
    "module", ["rcnn.train", "fast_rcnn.train", "faster_rcnn.train", "yolo.train", "rcnn_family"]
)
def test_help_imports_nothing_heavy(module):
    output, imported = run_with_import_log(module, "--help")
    assert "usage" in output and "tyro" in imported
    assert not imported & {"torch", "numpy", "numba", "cv2"}


def test_scoring_a_results_file_does_not_import_torch(shapes, tmp_path):
    (results := tmp_path / "results.json").write_text("[]")
    arguments = "evaluate", "--detections", results, "--data", shapes
    output, imported = run_with_import_log("rcnn_family", *arguments)
    assert "COCO AP" in output and "numpy" in imported and "torch" not in imported


def test_flags_replace_values_of_the_recipe(shapes, tmp_path):
    small = ["--short-side", 96, "--fc-sizes", 16, 16]
    run_cli(
        "train",
        "fast-rcnn",
        "--data",
        shapes,
        "--out",
        tmp_path,
        "--recipe",
        "paper",
        *TINY_FLAGS,
        *small,
    )
    config = rcnn_family.load(tmp_path).model.config
    assert (config.pooling, config.optimizer, config.steps, config.fc_sizes) == (
        "max",
        "sgd",
        2,
        (16, 16),
    )


def test_detect_writes_what_evaluate_reads(run, shapes, tmp_path, capsys):
    run_cli("detect", run, shapes / "test", "--out", tmp_path, "--threshold", 0)
    assert Image.open(tmp_path / "synthetic_test_001.jpg").size == (160, 128)
    scores = []
    for source in ([run], ["--detections", tmp_path / "detections.json"]):
        run_cli("evaluate", *source, "--data", shapes, "--json")
        scores.append(json.loads(capsys.readouterr().out)["voc_map"])
    assert scores[0] > 0 and scores[1] == pytest.approx(scores[0], abs=1e-3)


def test_detect_skips_a_bad_file_and_separates_equal_base_names(run, shapes, tmp_path, capsys):
    for directory in ("a", "b"):
        shutil.copytree(shapes / "val", tmp_path / "in" / directory)
    (tmp_path / "in" / "0.jpg").write_text("not an image")
    with pytest.raises(SystemExit):
        run_cli("detect", run, tmp_path / "in", "--out", tmp_path / "out", "--threshold", 0)
    assert "0.jpg: not an image" in capsys.readouterr().err
    rows = json.loads((tmp_path / "out" / "detections.json").read_text())
    assert len({row["image_id"] for row in rows}) == len(list(tmp_path.glob("out/*.jpg"))) == 4


def test_class_names_stay_text(shapes, tmp_path, capsys):
    data = shutil.copytree(shapes, tmp_path / "data")
    labels = data / "train" / "labels.json"
    labels.write_text(
        labels.read_text()
        .replace("disc", "[/b]:cat:\\u001b[2J")
        .replace("star", "<img src=x>\\u732b{{7*7}}")
    )
    (tmp_path / "none.json").write_text("[]")
    run_cli(
        "evaluate",
        "--detections",
        tmp_path / "none.json",
        "--data",
        labels,
        "--out",
        tmp_path / "a",
    )
    assert "[/b]:cat:\ufffd[2J" in capsys.readouterr().out
    run_cli("check", labels, "--out", tmp_path / "b")
    for page in ("a/report.html", "b/check.html"):
        text = (tmp_path / page).read_text(encoding="utf-8")
        assert "&lt;img src=x&gt;猫{{7*7}}" in text and "<img src=x" not in text


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train rcnn --data {new} --out {new}", "No data at"),
        ("train rcnn --data {data} --out {new} --epochs 0", "epochs"),
        ("train rcnn --data {data} --out {new} --recipe best", "No recipe 'best'"),
        ("train faster-rcnn --data {data} --out {new} --anchor-sizes 1 2 3", "anchor_sizes"),
        ("train faster-rcnn --data {data} --out {new} --backbone resnet19", "no model 'resnet19'"),
        (
            "train faster-rcnn --data {data} --out {new} --backbone beit_base_patch16_224",
            "Cannot use",
        ),
        ("train faster-rcnn --data {data} --out {new} --device tpu", "device 'tpu'"),
        ("train yolov3 --data {data} --out {new} --anchor-count 5", "divisible by 3"),
        ("train yolov2 --data {data} --out {new} --backbone darknet19", "--no-pretrained"),
        ("export {run} --out {run}/run.json", "is not overwritten"),
        ("check {data} --out {data}/new", "overlap"),
        ("evaluate {run} --data {data} --out {run}", "must not be overwritten"),
        ("compare --models yolo --out {new}", "No model 'yolo'"),
        ("compare --data {data} --split train --out {new}", "holds training images"),
        ("evaluate --data {data}", "either a run or --detections"),
        ("evaluate {data} --data {data}", "not a run directory"),
        ("evaluate {run} --data {data} --split dev", "no split 'dev'"),
        ("detect {run} {data} --out {data}/test", "must not be overwritten"),
        ("detect {run} {data} --out {data}/new", "overlap"),
        ("detect {run} {new}.jpg --out {new}", "No file"),
    ],
)
def test_invalid_command_exits_with_one_message(command, message, run, shapes, tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        run_cli(
            *(word.format(data=shapes, run=run, new=tmp_path / "new") for word in command.split())
        )
    assert stop.value.code == 2 and message in capsys.readouterr().err
