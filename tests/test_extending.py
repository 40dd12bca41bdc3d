"""docs/extending.md, run from outside the checkout, and the guards around a user's code."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import timm
import torch
from helpers import build_model, create_random_boxes, get_tiny_settings, run_cli
from PIL import Image
from safetensors.torch import load_file
from torchvision import tv_tensors

import rcnn_family
from common.ops.boxes import box_iou
from common.utils.errors import UserError
from faster_rcnn.model import FasterRCNN
from faster_rcnn.rpn import RegionProposalNetwork
from rcnn_family.catalog import MODELS

PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text(encoding="utf-8")
BACKBONE = {"backbone": "my_backbone:SmallNet"}


def get_code_blocks(heading):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)


def run_commands(block):
    for _, *args in map(shlex.split, block.splitlines()):
        run_cli(*args)


@pytest.fixture
def user_directory(shapes, tmp_path, monkeypatch):
    """A working directory with the page's two modules, a data set and an image."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    monkeypatch.setattr(sys, "path_importer_cache", {})
    shutil.copytree(shapes, "my-data")
    Image.open(shapes / "test" / "synthetic_test_000.png").save("photo.jpg")
    Path("diou_rcnn.py").write_text(get_code_blocks("Your own box loss")[0])
    Path("my_backbone.py").write_text(get_code_blocks("Your own backbone")[0])
    yield tmp_path
    for name in ("diou_rcnn", "my_backbone"):
        sys.modules.pop(name, None)


@pytest.fixture
def importable_directory(user_directory):
    sys.path.append(str(user_directory))
    return user_directory


def test_own_training_loop_learns_to_detect():
    torch.manual_seed(0)
    exec(get_code_blocks("Your own training loop")[0], namespace := {})
    iou = box_iou(namespace["detections"].boxes[:1], namespace["target"]["boxes"])
    assert iou > 0.5


def test_own_box_loss_works_in_every_command(user_directory):
    run_commands(get_code_blocks("Your own box loss")[1])
    assert Path("diou.onnx").is_file() and Path("diou-detections/photo.jpg").is_file()
    baseline, custom = (
        load_file(Path("runs/losses", row["run"], "last.safetensors"))
        for row in json.loads(Path("runs/losses/results.json").read_text())["rows"]
    )
    name = "roi_head.fc.layers.0.weight"
    assert not torch.equal(baseline[name], custom[name])


def test_own_backbone_works_in_every_command(importable_directory):
    _, save_weights, commands = get_code_blocks("Your own backbone")
    exec(save_weights, {})
    run_commands(commands)
    assert Path("small.onnx").is_file() and Path("runs/backbones/report.html").is_file()
    body = rcnn_family.load("runs/small", precision="float32", **BACKBONE).model.backbone.body
    assert torch.equal(body.stages[0][0].weight.cpu(), torch.load("small.pth")["stages.0.0.weight"])


@pytest.mark.parametrize(
    ("model", "settings", "flag"),
    [("diou_rcnn:SPEC", {}, "--model diou_rcnn:SPEC"), ("faster-rcnn", BACKBONE, "--backbone my_")],
)
def test_code_that_only_a_run_names_is_not_imported(model, settings, flag, importable_directory):
    rcnn_family.train(
        model, "my-data", "run", **get_tiny_settings("faster-rcnn", steps=1, **settings)
    )
    for name in ("diou_rcnn", "my_backbone"):
        sys.modules.pop(name, None)
    attempts = [lambda: rcnn_family.load("run"), lambda: rcnn_family.export("run", "run.onnx")]
    for option in ("start_from", "config", "extend") if settings else ():
        attempts.append(lambda o=option: rcnn_family.train(model, "my-data", "new", **{o: "run"}))
    for attempt in attempts:
        with pytest.raises(UserError, match=flag):
            attempt()
    assert not {"diou_rcnn", "my_backbone"} & sys.modules.keys()


def test_backbone_with_random_weights_is_not_frozen(importable_directory):
    model = rcnn_family.create_model("faster-rcnn", 3, recipe="fast", **BACKBONE)
    assert not model.config.pretrained and all(p.requires_grad for p in model.parameters())


def test_backbone_that_loads_its_weights_counts_as_pretrained(importable_directory):
    with open("my_backbone.py", "a") as file:
        file.write(
            "def create():\n  net = SmallNet()\n  for p in net.parameters(): p.data[:] = 1\n"
        )
        file.write("  return net\n")
    model = rcnn_family.create_model("faster-rcnn", 3, recipe="fast", backbone="my_backbone:create")
    trained = [stage[0].weight.requires_grad for stage in model.backbone.body.stages]
    assert trained == [False, False, True, True, True]


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext"])
def test_weights_file_replaces_the_download_of_a_timm_backbone(name, tmp_path):
    source, images = timm.create_model(name).eval(), torch.randn(1, 3, 64, 64)
    torch.save(source.state_dict(), tmp_path / "weights.pth")
    settings = {"backbone_weights": tmp_path / "weights.pth", "standardise": False}
    model = build_model("yolov3", backbone=name, pretrained=True, **settings)
    expected = source.forward_intermediates(images, intermediates_only=True)[-1]
    torch.testing.assert_close(model.backbone(images)[32], expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("missing_module:SPEC", {}, "no module 'missing_module'"),
        ("diou_rcnn:OTHER", {}, "no attribute 'OTHER'"),
        ("diou_rcnn:DIoUHead", {}, "not a ModelSpec"),
        ("yolov3", {"backbone": "torch.nn:Identity"}, "must return {stride: feature_map}"),
        ("yolov3", {"backbone": "diou_rcnn:SPEC"}, "function or class that creates"),
        ("yolov3", BACKBONE | {"backbone_weights": "photo.jpg"}, "not a file of plain tensors"),
        ("yolov1", BACKBONE | {"grid_stride": 64}, r"needs \[64\]"),
    ],
)
def test_invalid_reference_is_reported(model, settings, message, importable_directory):
    with pytest.raises(UserError, match=message):
        rcnn_family.create_model(model, 3, recipe="fast", **settings)


def test_overriding_one_method_changes_only_the_rpn_box_loss():
    class ZeroBoxLossRPN(RegionProposalNetwork):
        def compute_box_loss(self, box_deltas, anchors, gt_boxes):
            return 0 * box_deltas.sum()

    class CustomModel(FasterRCNN):
        rpn_class = ZeroBoxLossRPN

    config, all_losses = build_model("faster-rcnn", image_size=96).config, []
    for model_class in (FasterRCNN, CustomModel):
        torch.manual_seed(0)
        model = model_class(config, 3)
        all_losses.append(model(model.collate_batch(*create_samples())))
    assert all_losses[0]["rpn_box"] > 0
    torch.testing.assert_close(all_losses[1], all_losses[0] | {"rpn_box": torch.tensor(0.0)})


@pytest.mark.parametrize("method", ["sample_anchors", "compute_objectness_loss"])
def test_an_rpn_override_is_either_called_or_refused(method):
    calls = []

    def record_call(*arguments):
        calls.append(method)
        return getattr(RegionProposalNetwork, method)(*arguments)

    class CustomModel(FasterRCNN):
        rpn_class = type("CustomRPN", (RegionProposalNetwork,), {method: record_call})

    config = build_model("faster-rcnn", image_size=96).config
    model = CustomModel(config, 3)
    batch = model.collate_batch(*create_samples())
    with pytest.raises(UserError, match=f"CustomRPN overrides {method}.*--rpn-loss sampled"):
        model(batch)
    CustomModel(config.with_settings(rpn_loss="sampled"), 3)(batch)
    assert calls


def create_samples(**changes):
    """Two images of different sizes, in the types of torchvision's tutorial."""
    images = [tv_tensors.Image(torch.rand(3, *size)) for size in ((120, 200), (150, 110))]
    targets = [
        {
            "boxes": tv_tensors.BoundingBoxes(
                create_random_boxes(3, extent=50, side=50) + torch.tensor([0, 0, 9, 9]),
                format="XYXY",
                canvas_size=image.shape[1:],
            ),
            "labels": torch.arange(3),
            "masks": tv_tensors.Mask(torch.ones(3, *image.shape[1:], dtype=torch.uint8)),
            "iscrowd": torch.zeros(3, dtype=torch.int64),
            "image_id": 0,
        }
        | changes
        for image in images
    ]
    return images, targets


@pytest.mark.parametrize("name", MODELS)
def test_every_trainable_parameter_gets_a_gradient_from_a_collated_batch(name):
    """DistributedDataParallel requires that, unless it is told to look for unused parameters."""
    model = build_model(name, image_size=96)
    sum(model(model.collate_batch(*create_samples())).values()).backward()
    assert [n for n, p in model.named_parameters() if p.requires_grad and p.grad is None] == []


def test_collate_batch_resizes_boxes_and_crops_masks():
    mask = torch.zeros(1, 100, 200)
    mask[:, 20:40, 40:120] = 1  # This is the upper half of the box.
    target = {
        "boxes": torch.tensor([[40, 20, 120, 60]]),
        "labels": torch.tensor([2]),
        "masks": mask,
    }
    batch = build_model("mask-rcnn", image_size=100).collate_batch(
        [torch.rand(3, 100, 200)], [target]
    )
    assert batch.targets[0].boxes.tolist() == [[20, 10, 60, 30]]
    inside = batch.targets[0].masks[0, 4:-4, 4:-4] > 0.5
    assert inside[:50].all() and not inside[54:].any()


def test_detect_returns_boxes_in_the_pixels_of_the_original_image():
    model = build_model("yolov3", image_size=64, score_threshold=0.0).eval()
    batch = model.collate_batch([torch.rand(3, 128, 256)])
    torch.testing.assert_close(model.detect(batch)[0].boxes, 4 * model.predict(batch)[0].boxes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": torch.tensor([1, 2, 3])}, "labels from 0 to 2"),
        ({"boxes": torch.tensor([[30, 30, 9, 9]] * 3)}, "box_convert"),
        ({"boxes": create_random_boxes(2)}, r"shape \(3, 4\); got \(2, 4\)"),
        ({"masks": torch.ones(3, 8, 8)}, "masks of shape"),
    ],
)
def test_collate_batch_reports_invalid_targets(changes, message):
    with pytest.raises(UserError, match=f"Sample 0.*{message}"):
        build_model("mask-rcnn").collate_batch(*create_samples(**changes))


def test_collate_batch_rejects_normalized_images():
    with pytest.raises(UserError, match="Do not normalize"):
        build_model("yolov3").collate_batch([torch.randn(3, 32, 32)])
