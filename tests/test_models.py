"""The contract that every built-in model keeps."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import build_model, create_random_boxes, get_tiny_settings
from PIL import Image

import rcnn_family
from common.ops.batching import collate_examples
from common.ops.boxes import box_iou
from common.structures import Example, Targets
from rcnn_family.catalog import MODELS

every_model = pytest.mark.parametrize("name", MODELS)
LIGHT_SETTINGS = {
    "fpn_strides": (8, 16),
    "fpn_channels": 48,
    "fc_sizes": (128, 128),
    "warp_size": 32,
    "regions_per_image": 32,
    "head_channels": 128,
    "mask_pool_size": 7,
}


def build_batch(model, gt_count, proposal_count):
    labels, masks = torch.arange(gt_count) % 3, torch.ones(gt_count, 8, 8)
    targets = Targets(create_random_boxes(gt_count, 0, 60, 60), labels, labels < 0, masks)
    proposals = create_random_boxes(proposal_count, 1, 60, 60)
    example = Example(255 * torch.rand(3, 200, 230), targets, proposals, (200, 230))
    return collate_examples([example, example], model.backbone.mean, model.backbone.std)


def select_settings(name, settings):
    return {
        key: value for key, value in settings.items() if hasattr(MODELS[name].get_config(), key)
    }


class OverfittedRun:
    """A model that has memorized six images. The tests of one model share an xdist worker."""

    def __init__(self, name, shapes, directory):
        self.name, self.data, self.directory = name, directory / "data", directory / "run"
        for split in ("train", "val"):
            shutil.copytree(shapes / split, self.data / split)
        self.image_path = self.data / "train" / "synthetic_train_000.png"
        settings = select_settings(name, LIGHT_SETTINGS) | {
            "recipe": "fast",
            "batch_size": 2,
            "precision": "float32",
        }
        settings |= {"train_split": "trainval", "epochs": 40, "flip": False, "scale_range": (1, 1)}
        self.detector = rcnn_family.train(name, self.data, self.directory, **settings)

    def evaluate(self, detector):
        return rcnn_family.evaluate(detector, self.data, "trainval")


@pytest.fixture(
    scope="module", params=[pytest.param(n, marks=pytest.mark.xdist_group(n)) for n in MODELS]
)
def overfitted(request, shapes, tmp_path_factory):
    return OverfittedRun(request.param, shapes, tmp_path_factory.mktemp("overfitted"))


def test_model_overfits_a_few_images(overfitted):
    scores = overfitted.evaluate(overfitted.detector)
    assert scores["voc07_map"] > 0.8 and scores["coco_ap"] > 0.35
    assert (scores.get("mask_ap", 0) > 0.35) == (overfitted.name == "mask-rcnn")


def test_path_pil_image_and_array_give_the_same_detections(overfitted):
    path, detector = overfitted.image_path, overfitted.detector
    expected, *others = map(detector.detect, (path, Image.open(path), np.asarray(Image.open(path))))
    assert len(expected) > 0 and expected.scores.min() >= detector.threshold
    assert all(torch.equal(expected.boxes, other.boxes) for other in others)


def test_boxes_of_a_large_rotated_jpeg_refer_to_the_full_upright_image(overfitted, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    large = Image.open(overfitted.image_path).resize((3200, 2560), Image.Resampling.NEAREST)
    large.rotate(90, expand=True).save(tmp_path / "large.jpg", exif=exif, quality=95)
    expected = overfitted.detector.detect(overfitted.image_path).boxes
    actual = overfitted.detector.detect(tmp_path / "large.jpg").boxes / 20
    assert box_iou(expected, actual).amax(dim=1).mean() > 0.5


def test_features_depend_on_the_box(overfitted):
    boxes = [[0, 0, 60, 60], [0, 0, 60, 60], [70, 50, 150, 120]]
    first, repeated, other = overfitted.detector.features(overfitted.image_path, boxes)
    assert first.allclose(repeated, atol=1e-4) and not first.allclose(other)


def test_load_time_settings_change_scores_and_keep_most_accuracy(overfitted):
    shortcuts = {"scoring": "softmax", "svd_ranks": (64, 64)}
    shortcuts["merge_duplicates"] = overfitted.name != "cascade-rcnn"  # A cascade refuses it.
    settings = select_settings(overfitted.name, shortcuts)
    changed = rcnn_family.load(overfitted.directory, **settings or {"image_size": 192})
    assert overfitted.evaluate(changed)["voc07_map"] > (0.7 if settings else 0.2)
    scores = [d.detect(overfitted.image_path, 0).scores for d in (changed, overfitted.detector)]
    assert not torch.equal(*scores)


def test_onnx_runtime_alone_gives_the_same_detections(overfitted, tmp_path):
    rcnn_family.export(overfitted.directory, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    expected = overfitted.detector.detect(overfitted.image_path)
    image = np.asarray(Image.open(overfitted.image_path))
    inputs = {"image": image, "proposals": expected.proposals.numpy()}
    boxes, scores, labels, *_ = session.run(
        None, {i.name: inputs[i.name] for i in session.get_inputs()}
    )
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert (classes, labels.tolist()) == (overfitted.detector.classes, expected.labels.tolist())
    np.testing.assert_allclose(boxes, expected.boxes, atol=0.05)
    np.testing.assert_allclose(scores, expected.scores, atol=1e-3)


@pytest.fixture(params=["fast", "paper"])
def model(name, request):
    torch.manual_seed(0)
    settings = {"max_detections": 7, "score_threshold": 0.0, "image_size": 256}
    if name == "yolov1":
        settings |= {"grid_stride": 32} | ({"fc_size": 8} if request.param == "paper" else {})
    return build_model(name, recipe=request.param, **settings)


@every_model
@pytest.mark.parametrize(("gt_count", "proposal_count"), [(4, 6), (0, 6), (0, 0)])
def test_losses_and_gradients_are_finite(model, gt_count, proposal_count):
    loss = sum(model(build_batch(model, gt_count, proposal_count)).values())
    loss.backward()
    assert loss.isfinite() and (loss > 0 or not proposal_count)
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


@every_model
@pytest.mark.parametrize("proposal_count", [6, 0])
def test_detections_are_sorted_capped_and_inside_the_image(model, proposal_count):
    for detections in model.eval().detect(build_batch(model, 0, proposal_count)):
        boxes, scores = detections.boxes, detections.scores
        assert min(proposal_count, 1) <= len(detections) <= 7 and not scores.requires_grad
        assert (boxes >= 0).all() and (boxes[:, 2:] <= torch.tensor([230, 200])).all()
        assert scores.tolist() == sorted(scores.tolist(), reverse=True)
        assert set(detections.labels.tolist()) <= {0, 1, 2}


@every_model
def test_geometry_stays_float32_under_bfloat16(name, shapes, tmp_path):
    settings = get_tiny_settings(name, steps=2, score_threshold=0.0)
    detector = rcnn_family.train(name, shapes, tmp_path / "run", precision="bfloat16", **settings)
    detections = detector.detect(shapes / "test" / "synthetic_test_000.png", threshold=0)
    assert len(detections) and detections.boxes.dtype == detections.scores.dtype == torch.float32
    assert not torch.equal(detections.boxes, detections.boxes.bfloat16().float())
    assert torch.bfloat16 in {parameter.dtype for parameter in detector.model.parameters()}


def test_recomputed_activations_give_the_same_gradients(monkeypatch):
    gradients = []
    for pixel_chunk_size in (10**9, 1):
        torch.manual_seed(0)
        model = build_model("rcnn").eval()
        monkeypatch.setattr("common.ops.kernels.exportable.PIXEL_CHUNK_SIZE", pixel_chunk_size)
        model(build_batch(model, 4, 20))["class"].backward()
        gradients.append(model.backbone.body.layer1[0].bn2.weight.grad)
    assert gradients[0].any()
    torch.testing.assert_close(*gradients)
