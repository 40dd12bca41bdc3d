"""Pretrained backbones: their weights, what is frozen, and which are refused."""

import numpy as np
import pytest
import timm
import torch
from helpers import build_model, get_tiny_settings
from PIL import Image

import rcnn_family
from common.config import Config
from common.networks.backbone import Backbone
from common.networks.layers import MLPHead, flatten_channels_last
from common.networks.pretraining import load_vgg_head
from common.utils.errors import UserError
from rcnn_family.catalog import MODELS

LAYER_NORM_SETTINGS = get_tiny_settings(
    "yolov3", backbone="test_convnext", pretrained=True, frozen_stride=32
)


@pytest.fixture
def no_download(monkeypatch):
    create_model = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **k: create_model(name, **k))


@pytest.mark.parametrize("name", ["resnet18.tv_in1k", "mobilenetv3_large_100.ra_in1k"])
def test_constructor_gives_timm_features_with_fused_batch_norm(name):
    backbone, images = Backbone(Config(backbone=name), [8, 32]), torch.randn(2, 3, 64, 96)
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in backbone.modules())
    expected = timm.create_model(name, pretrained=True, features_only=True).eval()(images)
    actual = backbone.train()(images)
    torch.testing.assert_close(actual, {8: expected[2], 32: expected[4]}, atol=2e-3, rtol=1e-3)


def test_only_layers_up_to_the_frozen_stride_are_frozen():
    backbone = rcnn_family.create_model("rcnn", 3, recipe="fast").backbone
    parameters = dict(backbone.body.named_parameters())
    trained = {name for name, parameter in parameters.items() if parameter.requires_grad}
    assert trained == {name for name in parameters if name.startswith(("layer2", "layer3"))}


def test_unfused_batch_norm_of_a_pretrained_backbone_keeps_its_statistics(no_download):
    backbone = Backbone(Config(backbone="resnetv2_18"), [8]).train()
    norms = [layer for layer in backbone.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    assert norms and not any(norm.training for norm in norms)


def test_training_reports_the_frozen_fraction(no_download, shapes, tmp_path, capsys):
    rcnn_family.train("yolov3", shapes, tmp_path, **LAYER_NORM_SETTINGS | {"steps": 1})
    assert "100% of its weights are frozen (--frozen-stride)" in capsys.readouterr().err


def test_layer_norm_backbone_gets_features_of_unit_variance(no_download, shapes, tmp_path):
    detector = rcnn_family.train(
        "yolov3", shapes, tmp_path, precision="float32", **LAYER_NORM_SETTINGS
    )
    backbone = detector.model.backbone.cpu()
    images = torch.tensor(np.stack([Image.open(path) for path in shapes.glob("train/*.png")]))
    for feature_map in backbone(((images - backbone.mean) / backbone.std).movedim(3, 1)).values():
        std, mean = torch.std_mean(feature_map, dim=(0, 2, 3), correction=0)
        assert mean.abs().max() < 0.01 and abs(std.median() - 1) < 0.01


@pytest.mark.parametrize("standardise", [None, False])
def test_fine_tuning_keeps_the_channel_normalization(standardise, no_download, shapes, tmp_path):
    settings = LAYER_NORM_SETTINGS | {"steps": 1, "standardise": standardise}
    parent = rcnn_family.train("yolov3", shapes, tmp_path / "parent", **settings)
    options = {"start_from": tmp_path / "parent", "recipe": "fast", "steps": 1}
    tuned = rcnn_family.train(
        "yolov3", shapes / "test" / "labels.json", tmp_path / "tuned", **options
    )
    torch.testing.assert_close(*(d.model.backbone.norms.state_dict() for d in (parent, tuned)))


def test_vgg_head_gets_pretrained_fc6_and_fc7(monkeypatch):
    vgg, config = timm.create_model("vgg16").eval(), MODELS["fast-rcnn"].get_config("paper")
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: vgg)
    head, pool5 = MLPHead(7 * 7 * 512, config).eval(), torch.rand(2, 512, 7, 7)
    load_vgg_head(head, config)
    with torch.no_grad():
        expected = vgg.pre_logits(pool5).flatten(1)
        torch.testing.assert_close(head(flatten_channels_last(pool5)), expected, atol=1e-4, rtol=0)


def test_failed_download_is_reported_with_a_remedy(monkeypatch):
    def fail_to_connect(*args, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm.models._builder, "load_pretrained", fail_to_connect)
    with pytest.raises(UserError, match=r"(?s)resnet18.*no route.*--no-pretrained"):
        Backbone(Config(backbone="resnet18"), [16])


@pytest.mark.parametrize("name", ["test_mambaout", "dla46_c"])
def test_backbone_with_unusual_layout_gives_channels_first_features(name):
    backbone = build_model("yolov3", backbone=name).backbone
    shapes = {stride: f.shape for stride, f in backbone(torch.zeros(2, 3, 96, 160)).items()}
    assert shapes == {s: (2, backbone.channels[s], 96 // s, 160 // s) for s in (8, 16, 32)}


@pytest.mark.parametrize(
    "name", ["swin_tiny_patch4_window7_224", "maxvit_pico_rw_256", "inception_v3"]
)
def test_backbone_that_needs_particular_image_sizes_is_refused_in_one_line(name):
    with pytest.raises(UserError, match=rf"^[^\n]*{name}[^\n]*$"):
        build_model("yolov3", backbone=name)
