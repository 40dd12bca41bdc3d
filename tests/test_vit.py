from functools import partial

import numpy as np
import pytest
import timm
import torch
from helpers import build_model, get_tiny_settings
from safetensors.torch import save_file

import rcnn_family
from common.data.sizes import MAX_IMAGE_SIZE
from common.networks.backbone import Backbone
from common.training.optimizer import create_optimizer
from common.utils.errors import UserError
from common.utils.hardware import Hardware
from rcnn_family.catalog import MODELS

TINY_VIT = "test_vit"


def build_backbone(strides, backbone=TINY_VIT, **settings):
    spec = MODELS["faster-rcnn"]
    return Backbone(spec.get_config(backbone=backbone, pretrained=False, **settings), strides)


@pytest.mark.parametrize(
    "name", [TINY_VIT, "test_vit3", "vit_tiny_patch16_224", "eva02_tiny_patch14_224"]
)
def test_vit_gives_a_feature_map_at_each_stride(name):
    backbone = build_backbone([4, 8, 16, 32], name, attention_window=64)
    features = backbone(torch.randn(2, 3, 96, 160))
    expected = {s: (2, backbone.channels[s], 96 // s, 160 // s) for s in (4, 8, 16, 32)}
    assert {stride: tuple(values.shape) for stride, values in features.items()} == expected


def test_each_attention_window_is_encoded_like_a_separate_image():
    body = build_backbone([16], attention_window=64).body
    images = torch.randn(2, 3, 96, 192)  # 2 x 3 windows of 48 x 64 pixels
    expected = body(images[1:, :, 48:, 64:128])[16]
    torch.testing.assert_close(body(images)[16][1:, :, 3:, 4:8], expected, atol=1e-4, rtol=0)


def test_default_recipe_does_not_divide_the_largest_fitted_image():
    body = build_backbone([16]).body
    batch_sizes = []
    body.vit.patch_embed.register_forward_hook(lambda _, x, __: batch_sizes.append(len(x[0])))
    body(torch.zeros(1, 3, 32, MAX_IMAGE_SIZE))
    assert batch_sizes == [1]


@pytest.mark.parametrize("name", MODELS)
def test_every_model_trains_its_vit_and_pyramid(name):
    model = build_model(name, backbone=TINY_VIT, image_size=96)
    target = {"boxes": torch.tensor([[8.0, 8, 60, 70]]), "labels": torch.tensor([1])}
    target["masks"] = torch.ones(1, 80, 96, dtype=torch.uint8)
    sum(model(model.collate_batch([torch.rand(3, 80, 96)], [target])).values()).backward()
    assert all(weight.grad is not None for weight in model.backbone.parameters())


def test_early_blocks_are_frozen_and_later_ones_learn_faster(tmp_path):
    save_file(timm.create_model(TINY_VIT).state_dict(), tmp_path / "vit.safetensors")
    settings = {"frozen_blocks": 4, "layer_decay": 0.5, "pretrained_rate": 0.1, "learning_rate": 1}
    settings |= {"backbone_weights": str(tmp_path / "vit.safetensors"), "pretrained": True}
    model = build_model("faster-rcnn", backbone=TINY_VIT, **settings)
    prefix = "backbone.body.vit."
    names = {name for name in model.state_dict() if name.startswith(prefix)}
    optimizer = create_optimizer(model, model.config, names, Hardware.select("cpu", "float32"))
    rates = {
        (name.removeprefix(prefix)[:8], group["lr"])
        for group in optimizer.param_groups
        for name in names.intersection(group["param_names"])
    }
    assert rates == {("blocks.4", 0.05), ("blocks.5", 0.1)}


def test_training_names_the_flag_that_freezes_a_vit(shapes, tmp_path, capsys):
    settings = get_tiny_settings("faster-rcnn", backbone=TINY_VIT, steps=1)
    rcnn_family.train("faster-rcnn", shapes, tmp_path, **settings)
    assert "are frozen (--frozen-blocks)" in capsys.readouterr().err


def test_vit_of_a_fixed_image_size_is_refused():
    with pytest.raises(UserError, match="Cannot use 'beit_base_patch16_224' as a backbone"):
        build_backbone([16], "beit_base_patch16_224")


def test_default_recipe_exports_for_any_number_of_windows(shapes, tmp_path, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, depth=3, patch_size=14))
    settings = {"recipe": "default", "image_size": 160, "attention_window": 64, "steps": 2}
    settings |= {"fpn_strides": (8, 16), "upsampling": "transposed"}
    settings = get_tiny_settings("faster-rcnn", backbone=TINY_VIT, **settings)
    detector = rcnn_family.train(
        "faster-rcnn", shapes, tmp_path / "run", precision="float32", **settings
    )
    rcnn_family.export(tmp_path / "run", tmp_path / "model.onnx", threshold=0.02)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for size in [(50, 160), (160, 160), (160, 90)]:
        image = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
        _, scores, _ = session.run(None, {"image": image})
        expected = detector.detect(image, threshold=0.02).scores[:3]
        assert len(expected) == 3 and np.allclose(scores[:3], expected, atol=1e-4)
