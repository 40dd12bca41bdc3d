"""Detection in 8-bit integers: the kernels, and when a run may use them unasked."""

import copy
import json
import shutil

import pytest
import timm
import torch
from torch import nn

import rcnn_family
from common.checkpoints.run_directory import read_metadata
from common.data.checks import check_split
from common.data.load import load_dataset
from common.evaluation import scoring
from common.networks.layers import Predictor
from common.networks.vit import ViTBody
from common.ops.kernels.int8 import Int8Conv2d, Int8Linear, replace_with_int8
from common.training import int8_validation
from common.utils.errors import UserError
from common.utils.hardware import Hardware, has_int8_kernels
from faster_rcnn import SPEC

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(not has_int8_kernels(CPU), reason="int8 needs an x86 CPU")


def convert_to_int8(layer):
    replace_with_int8(converted := copy.deepcopy(layer.requires_grad_(False)))
    return converted


def compute_relative_errors(actual, expected):
    return (actual - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)


@pytest.mark.parametrize("bias", [True, False])
def test_linear_layer_is_precise_on_rows_of_very_different_magnitude(bias):
    torch.manual_seed(0)
    layer = nn.Linear(256, 48, bias)
    rows = (torch.randn(6, 256) + 1) * torch.logspace(-2, 3, 6)[:, None]
    converted = convert_to_int8(layer)
    assert type(converted) is Int8Linear
    assert compute_relative_errors(converted(rows), layer(rows)).max() < 0.03


@pytest.mark.parametrize("shift", [-5, 0, 5])
@pytest.mark.parametrize("options", [{"padding": 1}, {"stride": 2, "dilation": 2, "bias": False}])
def test_convolution_agrees_with_float32(options, shift):
    torch.manual_seed(0)
    layer, features = nn.Conv2d(32, 24, 3, **options), torch.randn(2, 32, 9, 11) + shift
    converted = convert_to_int8(layer)
    assert type(converted) is Int8Conv2d
    assert compute_relative_errors(converted(features), layer(features)).max() < 0.03


def test_largest_inputs_and_weights_do_not_saturate():
    layer, row = nn.Linear(128, 16), torch.tensor([[0.0] + [1.0] * 127])
    nn.init.ones_(layer.weight)
    torch.testing.assert_close(convert_to_int8(layer)(row), layer(row), rtol=1e-4, atol=0)


@pytest.mark.parametrize("row_count", [0, 3])
def test_blank_input_gives_the_bias(row_count):
    for layer, shape in ((nn.Linear(128, 4), [128]), (nn.Conv2d(16, 4, 3), [16, 3, 3])):
        features = torch.zeros(row_count, *shape)
        torch.testing.assert_close(convert_to_int8(layer)(features), layer(features))


def test_output_layers_stay_in_float32():
    assert type(convert_to_int8(Predictor(512, 4, std=0.01))) is Predictor


def test_layer_that_has_run_can_be_copied():
    layer, rows = convert_to_int8(nn.Linear(128, 4)), torch.rand(2, 128)
    expected = layer(rows)
    assert torch.equal(copy.deepcopy(layer)(rows), expected)


def test_int8_cannot_train(shapes, tmp_path):
    with pytest.raises(UserError, match="int8 is for detection"):
        rcnn_family.train("faster-rcnn", shapes, tmp_path, precision="int8", device="cpu")


@pytest.mark.parametrize(("float_advantage", "expected"), [(-0.1, True), (0.1, False)])
def test_run_allows_int8_only_if_its_validation_scores_hold(
    float_advantage, expected, run, shapes, monkeypatch
):
    monkeypatch.setattr(scoring, "MIN_OBJECT_COUNT", 1)
    monkeypatch.setattr(scoring, "MIN_AP50", 0)
    metadata, samples = read_metadata(run), check_split(load_dataset(shapes), "val")
    for name in ("coco_ap50", "coco_ap"):
        metadata.validation[name] += float_advantage
    int8_validation.validate_int8(SPEC, run, metadata, samples, Hardware(CPU, "float32"))
    assert metadata.allows_int8 is expected
    assert metadata.int8_validation.keys() == {"coco_ap50", "coco_ap"}


def test_run_with_few_validation_objects_does_not_allow_int8(run):
    assert not read_metadata(run).allows_int8


@pytest.mark.parametrize(
    ("allows_int8", "precision", "expected"),
    [(True, "auto", "int8"), (False, "auto", "float32"), (True, "float32", "float32")],
)
def test_auto_precision_follows_the_run(
    allows_int8, precision, expected, run, tmp_path, monkeypatch
):
    monkeypatch.setattr("common.utils.hardware.has_native_bfloat16", lambda device: False)
    path = shutil.copytree(run, tmp_path / "run") / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"allows_int8": allows_int8}))
    detector = rcnn_family.load(path.parent, device="cpu", precision=precision)
    layer_types = set(map(type, detector.model.modules()))
    assert (detector.hardware.precision, Int8Conv2d in layer_types) == (
        expected,
        expected == "int8",
    )


def test_vit_resizing_and_group_norm_do_not_depend_on_the_thread_count(two_threads):
    """int8 amplifies any difference, so `detect`'s workers would give other scores."""
    torch.manual_seed(0)
    vit = timm.create_model("test_vit", patch_size=14, depth=1, dynamic_img_size=True)
    body, norm = ViTBody(vit, None), convert_to_int8(nn.GroupNorm(8, 24))
    resized_images, normalized_maps = [], []
    vit.patch_embed.register_forward_pre_hook(lambda _, inputs: resized_images.append(inputs[0]))
    images, features = (torch.randn(1, 128, 192, c).permute(0, 3, 1, 2) for c in (3, 24))
    for thread_count in (2, 1):
        torch.set_num_threads(thread_count)
        body(images)
        normalized_maps.append(norm(features))
    assert torch.equal(*resized_images) and torch.equal(*normalized_maps)
