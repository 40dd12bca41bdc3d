"""Detections from files and from memory reach the right image and the right class."""

import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from evaluation_helpers import get_bbox, make_record, write_json, write_labels
from helpers import run_cli, write_image
from PIL import Image

import rcnn_family
from common.config import Config
from common.inference.detector import Detector
from common.structures import Detections
from common.utils.hardware import Hardware
from rcnn_family import UserError, evaluate_detections
from rcnn_family.api import models

STEMS = ["0001.jpg", "0002.jpg", "0003.jpg"]


def get_map(detections, data, split=None, **options):
    return evaluate_detections(detections, data, split, **options)["voc_map"]


def test_image_ids_that_can_only_be_file_stems_are_read_as_stems(tmp_path):
    labels = write_labels(tmp_path / "a.json", STEMS, image_ids=[0, 1, 2])
    assert get_map([make_record(i, image_id=i + 1) for i in range(3)], labels) == 1


def test_image_ids_that_could_also_be_file_stems_are_the_ids_of_the_labels(tmp_path):
    labels = write_labels(tmp_path / "a.json", STEMS, image_ids=[2, 3, 1])
    assert get_map([make_record(i, image_id=key) for i, key in enumerate([2, 3, 1])], labels) == 1


def test_valid_image_ids_that_only_fit_as_file_stems_are_refused(tmp_path):
    labels = write_labels(tmp_path / "a.json", STEMS, image_ids=[2, 3, 1])
    with pytest.raises(UserError, match="image ids are file stems"):
        get_map([make_record(i, image_id=i + 1) for i in range(3)], labels)


def test_mixed_image_ids_and_file_stems_are_refused(tmp_path):
    labels = write_labels(tmp_path / "a.json", STEMS, image_ids=[0, 1, 2])
    with pytest.raises(UserError, match="3 is a file stem"):
        get_map([make_record(0, image_id=0), make_record(2, image_id=3)], labels)


@pytest.mark.parametrize(
    ("label_ids", "result_ids"), [((0, 1), (1, 2)), ((1, 2), (0, 1)), ((1, 90), (0, 1))]
)
def test_renumbered_category_ids_are_recognized_with_a_warning(
    tmp_path, capsys, label_ids, result_ids
):
    categories = list(zip(label_ids, ["cat", "dog"], strict=True))
    labels = write_labels(tmp_path / "a.json", ["a.jpg", "b.jpg"], categories=categories)
    records = [make_record(i, image_id=i + 1, category_id=result_ids[i]) for i in range(2)]
    assert get_map(records, labels) == 1
    assert f"count the classes from {result_ids[0]}" in capsys.readouterr().err


def test_valid_category_ids_that_only_fit_when_shifted_are_refused(tmp_path):
    categories = [(0, "cat"), (1, "dog"), (2, "cow")]
    labels = write_labels(tmp_path / "a.json", ["a.jpg", "b.jpg"], categories=categories)
    with pytest.raises(UserError, match="count the classes from 1"):
        get_map([make_record(i, image_id=i + 1, category_id=i + 1) for i in range(2)], labels)


@pytest.mark.parametrize(
    ("result_name", "label_names"),
    [
        ("train/0001.jpg", ["val/0001.jpg"]),
        ("train2017/images/0001.jpg", ["val2017/images/0001.jpg"]),
        ("cam2/0001.jpg", ["cam1/0001.jpg", "cam2/0002.jpg"]),
        ("0001.jpg", ["cam1/0001.jpg", "cam2/0001.jpg"]),
        ("007.jpg", ["7.jpg"]),
    ],
)
def test_detection_never_moves_to_a_namesake(tmp_path, result_name, label_names):
    for name in label_names:
        write_image(tmp_path / name)
    labels = write_labels(tmp_path / "a.json", label_names)
    with pytest.raises(UserError, match=r"names (no|2) images"):
        get_map([make_record(0, file_name=result_name)], labels)


def test_existing_file_with_other_content_is_not_taken_for_its_namesake(tmp_path):
    write_image(tmp_path / "data/a.jpg", 0)
    labels = write_labels(tmp_path / "data/a.json", ["a.jpg"])
    with pytest.raises(UserError, match="names no images"):
        get_map([make_record(0, file_name=write_image(tmp_path / "new/a.jpg", 1))], labels)


@pytest.mark.parametrize("name", ["/moved/val/a.jpg", "C:\\copy\\A.JPG", "a.jpg", "a"])
def test_file_name_from_another_location_is_accepted(tmp_path, name):
    write_image(tmp_path / "val/a.jpg")
    labels = write_labels(tmp_path / "a.json", ["val/a.jpg"])
    assert get_map([make_record(0, file_name=name)], labels) == 1


@pytest.mark.parametrize("size", [{"width": 20, "height": 40}, {}], ids=["current", "older"])
def test_detections_in_another_orientation_than_the_labels_are_refused(tmp_path, size):
    exif = Image.Exif()
    exif[0x112] = 6
    write_image(tmp_path / "a.jpg", exif=exif)
    record = make_record(0, image_id="a", file_name="a.jpg", category_name="cat", **size)
    with pytest.raises(UserError, match="EXIF orientation"):
        get_map([record], write_labels(tmp_path / "a.json", ["a.jpg"]))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"bbox": [5, 5, -2, 2]}, "must not be negative"),
        ({"bbox": None}, "no bbox"),
        ({"image_id": None}, "neither image_id nor file_name"),
        ({"category_id": None}, "neither category_id nor category_name"),
    ],
)
def test_invalid_record_is_refused_with_its_index(tmp_path, fields, message):
    records = [make_record(0, image_id=1), make_record(0, image_id=1) | fields]
    labels = write_labels(tmp_path / "data/a.json", ["a.jpg"])
    with pytest.raises(UserError, match=f"detection 1: .*{message}"):
        get_map(write_json(tmp_path / "r.json", records), labels)


def test_devkit_boxes_follow_the_voc_pixel_rule(tmp_path):
    labels = write_labels(tmp_path / "data/a.json", ["a.jpg"])
    (tmp_path / "cat.txt").write_text("a 0.9 1 3 3 12")
    assert get_map(tmp_path / "cat.txt", labels, iou_threshold=1) == 1


def test_empty_results_score_zero_with_a_warning(tmp_path, capsys):
    assert get_map([], write_labels(tmp_path / "a.json", ["a.jpg"])) == 0
    assert "is empty" in capsys.readouterr().err


@dataclass(frozen=True, repr=False)
class PixelDetector(Detector):
    """Detects the object of image i, in an image whose pixels are all 20 * i."""

    def detect_unfiltered(self, image, proposals=None):
        x, y, width, height = get_bbox(round(image.rgb.mean() / 20))
        boxes = torch.tensor([[x, y, x + width, y + height]]).float()
        detections = Detections(boxes, torch.tensor([0.9]), torch.tensor([0]), boxes)
        return self._create_result(detections, image_size=image.size)


@pytest.fixture
def detector():
    model = torch.nn.Module()
    model.config = Config(image_size=64)
    return PixelDetector(model, ["cat"], [5], Hardware.select("cpu", "float32"))


def write_random_dataset(root, seed):
    stems = ["7", "007", "0", "a", "a.b", "a b", "café", "猫", "a-2", "1e3"]
    names = [
        f"{directory}{stem}{suffix}"
        for directory in ("", "cam1/", "cam2/", "cam2/cam1/")
        for stem in random.Random(seed).sample(stems, 2) + stems[:2] * (seed % 2)
        for suffix in (".png", ".jpg")
    ]
    names = random.Random(seed).sample(sorted(set(names)), 12)
    for index, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((20, 40, 3), 20 * index, np.uint8)).save(root / name)
    return write_labels(root / "labels.json", names)


@pytest.mark.parametrize("seed", range(12))
def test_evaluate_scores_what_detect_writes_for_any_file_names(
    detector, tmp_path, monkeypatch, seed
):
    labels = write_random_dataset(tmp_path / "data", seed)
    directory, typed = [(tmp_path, "data"), (labels.parent, "."), (tmp_path, labels.parent)][
        seed % 3
    ]
    monkeypatch.setattr(models, "read_detector_factory", lambda *_, **__: lambda: detector)
    monkeypatch.chdir(directory)
    run_cli("detect", "run", typed, "--out", tmp_path / "out", "--no-draw")
    assert get_map(tmp_path / "out/detections.json", labels) == 1


def test_detection_results_in_memory_are_scored(detector, tmp_path):
    labels = write_random_dataset(tmp_path, 1)
    assert get_map(detector.detect_stream(tmp_path), labels) == 1


def test_evaluate_reports_speed(detector, tmp_path, monkeypatch):
    clock = iter(np.arange(0, 100, 0.25))
    monkeypatch.setattr("common.utils.timing.get_synchronized_time", lambda: next(clock))
    monkeypatch.setattr("common.inference.detector.load_proposals", lambda *args: None)
    scores = rcnn_family.evaluate(detector, write_random_dataset(tmp_path, 0))
    assert (scores["seconds_per_image"], scores["fps"]) == (0.25, 4)


def test_tensors_by_file_name_are_scored(tmp_path):
    result = {"boxes": torch.tensor([[0, 2, 3, 12]]), "scores": torch.ones(1), "labels": [0]}
    assert get_map({"a.jpg": result}, write_labels(tmp_path / "a.json", ["a.jpg", "b.jpg"])) == 0.5


@pytest.mark.parametrize(("iou_threshold", "expected"), [(0.5, 1), (0.75, 0)])
def test_predictions_are_scored_against_targets(iou_threshold, expected):
    targets = [{"boxes": [], "labels": []}, {"boxes": [[0, 0, 10, 10]], "labels": [1]}]
    prediction = {"boxes": torch.tensor([[0.0, 0, 10, 6]]), "scores": [1], "labels": [1]}
    predictions = [targets[0] | {"scores": []}, prediction]
    scores = evaluate_detections(
        predictions, targets, iou_threshold=iou_threshold, class_names=["cat", "dog"]
    )
    assert scores["per_class"]["dog"]["voc_ap"] == expected


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        ([], "one result for each of the 1 targets"),
        ([{"boxes": [[0, 0, 1, 1]], "labels": [0]}], "has no 'scores'"),
        ([{"boxes": [[0, 0, 1, 1]], "labels": [0], "scores": [1, 1]}], r"\(1,\); got \(2,\)"),
        (None, "must be a path, a list or a dictionary"),
    ],
)
def test_invalid_predictions_are_refused(predictions, message):
    with pytest.raises(UserError, match=message):
        evaluate_detections(predictions, [{"boxes": [[0, 0, 1, 1]], "labels": [0]}])
