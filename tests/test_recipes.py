"""The defaults on ordinary data that is unlike a benchmark's, and the rules that fit them."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import build_model, create_random_boxes, create_sample, get_tiny_settings, write_text
from PIL import Image, ImageDraw
from torchvision.ops import generalized_box_iou_loss

from benchmarks.suite.__main__ import SuiteCommand
from benchmarks.suite.table import YOLO11S_AP50, format_tables
from common.data.augmentation import sample_augmentations
from common.data.batches import build_example
from common.data.images import decode_image
from common.data.load import load_dataset
from common.data.sizes import fit_image_size
from common.data.splits import build_training_data
from common.ops.boxes import box_iou
from common.ops.losses import giou_loss
from common.ops.matching import match_boxes
from common.ops.postprocess import select_detections
from common.structures import Targets
from common.training import time_estimate
from common.training.data_defaults import fit_config
from common.training.muon import orthogonalize
from common.training.schedule import fit_step_count
from faster_rcnn.anchors import generate_anchors
from faster_rcnn.dense_rpn_loss import ANCHORS_PER_OBJECT, match_anchors_by_quality
from faster_rcnn.rpn import RPNOutput
from rcnn_family.catalog import MODELS

FASTER_RCNN = MODELS["faster-rcnn"]
each_recipe = pytest.mark.parametrize("recipe", ["default", "fast"])
CROWD = Targets(torch.tensor([[0.0, 0, 200, 200]]), torch.tensor([0]), torch.tensor([True]))


def fit_to_directory(name, recipe, directory, **settings):
    data = build_training_data(load_dataset(directory), None, 0)
    return fit_config(MODELS[name], MODELS[name].get_config(recipe, **settings), data)


def write_arrows(directory, get_direction):
    """Each image has one arrow of class 0 or 1, whose direction is `get_direction(label, rng)`."""
    rng = np.random.default_rng(0)
    for index in range(40):
        label, size, (x, y) = index % 2, rng.uniform(14, 22), rng.uniform(24, 40, 2)
        image = Image.fromarray(rng.integers(90, 160, (64, 64, 3), dtype=np.uint8))
        dx = size * get_direction(label, rng)
        color = tuple(rng.integers(200, 256, 3).tolist())
        ImageDraw.Draw(image).polygon([(x + dx, y), (x - dx, y - size), (x - dx, y + size)], color)
        write_text(directory / f"{index}.txt", f"{label} {x / 64} {y / 64} {size / 32} {size / 32}")
        image.save(directory / f"{index}.png")
    write_text(directory / "classes.txt", "first\nsecond\n")
    return directory


@each_recipe
def test_large_object_among_small_ones_is_trained_whole(recipe):
    screws = [[x, y, x + 22, y + 22] for x in range(50, 500, 100) for y in range(50, 500, 100)]
    sample = create_sample([[25, 25, 615, 615], *screws], [0] + [1] * 25)
    sample, image = replace(sample, size=(640, 640)), np.zeros((640, 640, 3), np.uint8)
    config = FASTER_RCNN.get_config(recipe, image_size=640, crop_size=288, scale_range=(1, 1))
    whole_count = 0
    for index in range(20):
        augmentation = sample_augmentations([sample] * 2, config, index)[0]
        example = build_example(
            decode_image(image), torch.empty(0, 4), config, sample, augmentation
        )
        board = example.targets.boxes[0]
        whole_count += bool((board[2:] - board[:2] > 588).all() and not example.targets.ignored[0])
    assert 5 <= whole_count <= 15  # The two classes are equally likely to decide the crop.


def test_grown_crops_shrink_the_minibatch():
    config = FASTER_RCNN.get_config(image_size=1024, scale_range=(1, 1))
    small, large = create_sample([[0, 0, 20, 20]]), create_sample([[0, 0, 480, 480]])
    assert len(sample_augmentations([small] * 4, config, 0)) == 4
    assert len(sample_augmentations([large] * 4, config, 0)) == 1


@each_recipe
def test_mirrored_classes_turn_flipping_off(recipe, tmp_path):
    write_arrows(tmp_path, lambda label, rng: 2 * label - 1)
    assert not fit_to_directory("faster-rcnn", recipe, tmp_path).flip
    assert fit_to_directory("faster-rcnn", recipe, tmp_path, flip_check=False).flip


@pytest.mark.parametrize("get_direction", [lambda _, rng: rng.choice([-1, 1]), lambda *_: 1])
def test_classes_that_a_flip_does_not_swap_keep_flipping(get_direction, tmp_path):
    assert fit_to_directory("yolov2", "fast", write_arrows(tmp_path, get_direction)).flip


@each_recipe
def test_detections_have_no_limit(recipe, shapes):
    config = fit_to_directory("faster-rcnn", recipe, shapes)
    rois = generate_anchors([10], [1], (15, 16), 20, offset=0.5)
    scores, box_deltas = torch.full((240, 1), 0.9), torch.zeros(240, 1, 4)
    assert len(select_detections(rois, scores, box_deltas, (400, 400), config)) == 240


@each_recipe
@pytest.mark.parametrize(("object_count", "expected_count"), [(3, 200), (700, 700)])
def test_crowded_image_gets_more_proposals(recipe, object_count, expected_count):
    model = build_model("faster-rcnn", recipe=recipe)
    anchors = generate_anchors([10], [1], (60, 60), 10, offset=0.5)
    logits = torch.where(torch.arange(3600) < object_count, 5.0, -5.0)[None]
    outputs = [RPNOutput(anchors, logits, torch.zeros(1, 3600, 4))]
    model.rpn.register_forward_hook(lambda *_: outputs)
    model.config = replace(model.config, image_size=600)
    (detections,) = model.eval().detect(model.collate_batch([torch.zeros(3, 600, 600)]))
    assert len(detections.proposals) == expected_count


def test_max_detections_changes_no_other_detection():
    image, results = torch.rand(3, 96, 96, generator=torch.Generator().manual_seed(0)), []
    for max_detections in (20, 1000):
        torch.manual_seed(0)
        model = build_model("faster-rcnn", max_detections=max_detections, image_size=192).eval()
        results += model.detect(model.collate_batch([image]))
    assert len(results[1]) > 20 and torch.equal(results[0].boxes, results[1].boxes[:20])


@pytest.mark.parametrize("name", ["rcnn", "sppnet", "fast-rcnn"])
def test_proposal_filter_covers_half_to_twice_the_training_sizes(name, tmp_path):
    write_arrows(tmp_path, lambda *_: 1)
    for path in tmp_path.glob("[0-9]*.txt"):
        write_text(path, "0 0.5 0.5 0.3 0.3")
    min_size, max_size = fit_to_directory(name, "default", tmp_path).proposal_sizes
    assert min_size < 0.15 and max_size > 0.6


def test_small_box_inside_a_crowd_is_not_background():
    candidates = torch.tensor([[50.0, 50, 70, 70], [195, 50, 215, 70], [300, 300, 320, 320]])
    matches = match_boxes(candidates, CROWD, 0.5, (0, 0.5))
    assert matches.is_background.tolist() == [False, True, True]
    assert not matches.is_foreground.any()
    assert match_anchors_by_quality(candidates, candidates, CROWD)[2].tolist() == [
        False,
        True,
        True,
    ]


@pytest.mark.parametrize("name", ["yolov1", "yolov2", "yolov3"])
def test_yolo_learns_no_background_inside_a_crowd(name):
    torch.manual_seed(0)
    model = build_model(name, image_size=256)
    batch = model.collate_batch([torch.rand(3, 256, 256)])
    crowd = replace(CROWD, boxes=torch.tensor([[-2e3, -2e3, 2e3, 2e3]]))
    assert sum(model(batch).values()) > 0
    assert sum(model(replace(batch, targets=[crowd])).values()) == 0


def test_box_inside_an_object_that_the_crop_cut_is_background():
    targets = replace(CROWD, is_crowd=torch.tensor([False]))
    assert match_boxes(torch.tensor([[50.0, 50, 70, 70]]), targets, 0.5, (0, 0.5)).is_background


def test_giou_loss_agrees_with_torchvision():
    boxes, gt_boxes = create_random_boxes(200, seed=0), create_random_boxes(200, seed=1)
    expected = generalized_box_iou_loss(boxes, gt_boxes, reduction="sum")
    torch.testing.assert_close(giou_loss(boxes, gt_boxes), expected)


def test_dense_assignment_gives_small_and_large_objects_equally_many_anchors():
    anchors = generate_anchors([16, 64], [0.5, 1, 2], (80, 80), 8, offset=0.5)
    centers = torch.cartesian_prod(*[torch.arange(50.0, 600, 90)] * 2).repeat(1, 2)  # 49 objects
    half_sizes = torch.linspace(3, 40, len(centers))[:, None] * torch.tensor([-1, -1, 1, 1])
    boxes = centers + half_sizes
    targets = Targets(boxes, torch.zeros(49).long(), torch.zeros(49).bool())
    gt_boxes, is_foreground, _ = match_anchors_by_quality(anchors, anchors, targets)
    gt_indices = box_iou(gt_boxes[is_foreground], boxes).argmax(dim=1)
    assert gt_indices.bincount().tolist() == [ANCHORS_PER_OBJECT] * 49


def test_image_size_follows_a_rare_small_class_and_enlarges_at_most_twofold():
    sample = create_sample([[0, 0, 200, 200]] * 50 + [[0, 0, 25, 25]], [0] * 50 + [1])
    assert fit_image_size([sample], object_size=32) == 640  # 25 of 500 px become 32.
    assert fit_image_size([replace(sample, size=(200, 200), boxes=sample.boxes / 20)], 32) == 416


def test_step_count_grows_with_the_square_root_of_the_image_count():
    config = FASTER_RCNN.get_config(image_size=640, megapixels=4 * 288**2 / 1e6 * 500)
    sample = create_sample([[0, 0, 20, 20]])
    assert [fit_step_count(config, [sample] * count) for count in (100, 400)] == [500, 1000]


def test_default_step_count_stops_growing_until_the_minimum_epoch_count_applies():
    config = FASTER_RCNN.get_config(image_size=640, megapixels=4 * 288**2 / 1e6 * 500)
    sample, unlimited = create_sample([[0, 0, 20, 20]]), replace(config, max_megapixel_growth=None)
    assert fit_step_count(config, [sample] * 880) == 1100
    assert fit_step_count(config, [sample] * 4000) == 4 * 4000 / config.batch_size
    assert fit_step_count(unlimited, [sample] * 880) == 7 * 880 / config.batch_size


def test_time_estimate_is_logged_once_and_early(monkeypatch):
    done_steps, messages = [], []
    monkeypatch.setattr(time_estimate.time, "perf_counter", lambda: 3.0 * len(done_steps))
    monkeypatch.setattr(time_estimate, "log_info", lambda text, _: messages.append(text))
    for step in time_estimate.iterate_with_time_estimate(range(1012), "default"):
        done_steps.append(step)
    assert done_steps == list(range(1012))
    (message,) = messages
    assert "about 50 minutes more" in message and "--recipe fast" in message


def test_suite_records_each_data_set_once(shapes, tmp_path, monkeypatch, capsys):
    settings = get_tiny_settings("faster-rcnn", image_size=96, steps=2)
    monkeypatch.setitem(FASTER_RCNN.recipes, "default", FASTER_RCNN.get_config(**settings))
    record = tmp_path / "suite.json"
    for _ in range(2):
        SuiteCommand(directory=shapes.parent, out=tmp_path, record=record).run()
    (row,) = json.loads(record.read_text())["suite"]
    assert row["data"] == "shapes" and row["settings"]["steps"] == 2
    assert row["scores"].keys() == {"val", "test"} and "| shapes |" in capsys.readouterr().out


def test_suite_mean_covers_only_the_sets_with_a_published_figure():
    hardware = {"processor": "a CPU", "threads": 2, "precision": "float32", "torch": "2"}
    row = {"model": "m", "recipe": "r", "train_seconds": 60, "hardware": hardware}
    rows = [
        row | {"data": name, "scores": {"val": {"coco_ap50": score}}}
        for name, score in [("other", 0.0), *zip(YOLO11S_AP50, [1, 1, 1, 1, 0.5], strict=True)]
    ]
    assert "five | 0.864 | 0.900 | 1.0 |" in format_tables(rows)
    rows[1]["hardware"] = hardware | {"processor": "a GPU"}
    assert "five | 0.864 | 0.900 |  |" in format_tables(rows)


@pytest.mark.parametrize("rank", [2, 64])
def test_wide_matrix_is_orthogonalized_like_in_float64(rank):
    torch.manual_seed(0)
    matrix = torch.randn(64, rank) @ torch.randn(rank, 800) + 1e-3 * torch.randn(64, 800)
    expected = orthogonalize(matrix.double()).float()
    assert (orthogonalize(matrix) - expected).norm() < 0.02 * expected.norm()
