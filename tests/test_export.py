"""Variants that must export, and the check that decides whether an exported file is kept."""

import copy
import re
from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from helpers import build_model, get_tiny_settings, run_cli, train_briefly
from PIL import Image

import rcnn_family
from benchmarks.baseline import SAMPLED_LOSS_SETTINGS
from common.evaluation import scoring
from common.inference import export_int8
from common.inference.export_check import TIE_NOISE_LEVELS, check_agreement
from common.inference.export_graph import ExportedDetector
from common.inference.export_operators import use_integer_padding
from common.utils.errors import UserError
from faster_rcnn.model import FasterRCNN
from rcnn_family.api import models

pytestmark = pytest.mark.xdist_group("export")
IMAGE_SIZE = (128, 160)  # This is the height and width of the `shapes` images.
INPUTS = {"image": torch.zeros(4, 4, 3)}


def create_outputs(*x1_values):
    boxes = torch.tensor([[x1, 0, 50, 50] for x1 in x1_values], dtype=torch.float32).view(-1, 4)
    return boxes, torch.full((len(boxes),), 0.5), torch.zeros(len(boxes), dtype=torch.int64)


@pytest.fixture(scope="module")
def run(shapes, tmp_path_factory):
    """The dense loss starts with scores near zero, and these tests need high ones in 30 steps."""
    settings = SAMPLED_LOSS_SETTINGS | {"batch_size": 2, "optimizer": "adamw", "layer_norm": False}
    return train_briefly(shapes, tmp_path_factory.mktemp("run"), **settings)


@pytest.fixture(scope="module")
def captured_graphs():
    return []


@pytest.fixture
def export_run(run, captured_graphs, tmp_path, monkeypatch):
    """Exports `run` for batches of two images. Its graph is captured once, as that is slow."""
    build_graph = ExportedDetector.build_graph

    def build_graph_once(*args, **options):
        captured_graphs[:] = captured_graphs or [build_graph(*args, **options)]
        return copy.deepcopy(captured_graphs[0])

    def export(*flags, name="model.onnx"):
        formats = ["--batch-size", 2, "--input-size", *IMAGE_SIZE, "--threshold", 0.2]
        run_cli("export", run, "--out", tmp_path / name, *formats, *flags)
        return tmp_path / name

    monkeypatch.setattr(ExportedDetector, "build_graph", build_graph_once)
    monkeypatch.setattr(scoring, "MIN_OBJECT_COUNT", 1)
    monkeypatch.setattr(scoring, "MIN_AP50", 0.05)
    return export


def read_images(shapes):
    return np.stack([Image.open(path) for path in sorted(shapes.glob("train/*.png"))[:2]])


@pytest.mark.parametrize(
    ("name", "settings", "options"),
    [
        ("mask-rcnn", {"layer_norm": True, "upsampling": "bilinear"}, {"input_size": (90, 70)}),
        (
            "fast-rcnn",
            {"upsampling": "unpool", "pooling": "max", "merge_duplicates": True},
            {"batch_size": 2},
        ),
        (
            "yolov3",
            {"layer_norm": True, "neighbours": True, "vote_iou": 0.5},
            {"input_size": (50, 200)},
        ),
    ],
)
def test_variant_exports_and_agrees_with_pytorch(name, settings, options, shapes, tmp_path, capsys):
    settings = get_tiny_settings(name, steps=1, **settings)
    rcnn_family.train(name, shapes, tmp_path / "run", **settings)
    rcnn_family.export(tmp_path / "run", tmp_path / "model.onnx", **options)
    assert int(re.search(r"agrees with the model on (\d+)", capsys.readouterr().err)[1]) > 0


def test_batch_gives_each_image_the_detections_of_detect(export_run, run, shapes):
    session, images = onnxruntime.InferenceSession(export_run()), read_images(shapes)
    assert [(i.name, i.shape) for i in session.get_inputs()] == [("image", [2, *IMAGE_SIZE, 3])]
    boxes, _, labels, image_indices = session.run(None, {"image": images})
    for index, image in enumerate(images):
        expected = rcnn_family.load(run, precision="float32").detect(image, threshold=0.2)
        assert len(expected) > 0
        assert labels[image_indices == index].tolist() == expected.labels.tolist()
        np.testing.assert_allclose(boxes[image_indices == index], expected.boxes, atol=0.05)


def test_thresholds_reach_every_head_of_a_cascade():
    module = ExportedDetector(build_model("cascade-rcnn", image_size=64), is_batched=False)
    image = torch.randint(256, (64, 64, 3), generator=torch.Generator().manual_seed(0))
    counts = [len(module(image, thresholds=torch.tensor([t, 0]))[1]) for t in (0.01, 0.99)]
    assert counts[0] > 0 and counts[1] == 0


def test_integer_padding_equals_that_of_timm():
    cases = list(product(range(1, 12), (1, 3, 5), (1, 2, 3), (1, 2)))
    expected = [timm.layers.padding.get_same_padding(*case) for case in cases]
    with use_integer_padding():
        assert [timm.layers.padding.get_same_padding(*case) for case in cases] == expected


def test_file_names_no_local_path(export_run):
    assert b"rpn.py" not in export_run().read_bytes()


def test_int8_file_is_smaller_and_keeps_output_layers_in_float32(export_run, shapes, monkeypatch):
    monkeypatch.setattr(export_int8, "MAX_SCORE_LOSS", 0.15)  # Two images score coarsely.
    float_path, int8_path = export_run(), export_run("--int8-data", shapes, name="int8.onnx")
    assert int8_path.stat().st_size < 0.4 * float_path.stat().st_size
    types = {tensor.name: tensor.data_type for tensor in onnx.load(int8_path).graph.initializer}
    assert {t for name, t in types.items() if "regressor" in name} == {onnx.TensorProto.FLOAT}
    expected, actual = (
        onnxruntime.InferenceSession(path).run(["scores"], {"image": read_images(shapes)})[0]
        for path in (float_path, int8_path)
    )
    assert actual.max() == pytest.approx(expected.max(), abs=0.1)


def test_int8_data_is_read_with_the_reading_options(monkeypatch):
    calls = []
    monkeypatch.setattr(models, "export", lambda *_, int8_data, **__: calls.append(int8_data))
    flags = "--skip-bad-files", "--label-source", "voc"
    run_cli("export", "run", "--out", "model.onnx", "--int8-data", "my-data", *flags)
    assert calls == [rcnn_family.Data("my-data", skip_bad_files=True, label_source="voc")]
    with pytest.raises(SystemExit):
        run_cli("export", "run", "--out", "model.onnx", *flags)
    assert len(calls) == 1


def test_int8_graph_that_loses_accuracy_is_not_kept(
    export_run, shapes, tmp_path, monkeypatch, capsys
):
    def shift_boxes(graph, _):
        (bias,) = (t for t in graph.graph.initializer if t.name.endswith("regressor.bias"))
        bias.raw_data = np.full(bias.dims, 5, np.float32).tobytes()
        return graph

    monkeypatch.setattr(export_int8, "quantize_graph", shift_boxes)
    with pytest.raises(SystemExit):
        export_run("--int8-data", shapes)
    assert "It may lose 0.02 at most" in capsys.readouterr().err and not any(tmp_path.iterdir())


@pytest.mark.parametrize(("min_object_count", "score_threshold"), [(1, 0.999), (40, 0.01)])
def test_int8_is_refused_on_data_that_could_not_reveal_a_loss(
    min_object_count, score_threshold, run, shapes, tmp_path, monkeypatch
):
    monkeypatch.setattr(scoring, "MIN_OBJECT_COUNT", min_object_count)
    options = {"int8_data": shapes, "score_threshold": score_threshold}
    with pytest.raises(UserError, match="cannot show that int8 keeps"):
        rcnn_family.export(run, tmp_path / "model.onnx", **options)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": 2.0},
        {"batch_size": 33},
        {"input_size": (0, 64)},
        {"input_size": 640},
    ],
    ids=str,
)
def test_invalid_input_format_is_named(options, run, tmp_path):
    with pytest.raises(UserError, match=next(iter(options))):
        rcnn_family.export(run, tmp_path / "model.onnx", **options)


def test_model_that_branches_on_values_gets_one_message(run, tmp_path, monkeypatch, capfd):
    predict = FasterRCNN.predict

    def predict_with_branch(model, batch):
        return predict(model, batch) if batch.images.isfinite().all() else []

    monkeypatch.setattr(FasterRCNN, "predict", predict_with_branch)
    with pytest.raises(UserError, match=r"cannot export this model: .*data-dependent"):
        rcnn_family.export(run, tmp_path / "model.onnx", input_size=(64, 64))
    assert len("".join(capfd.readouterr()).splitlines()) == 1 and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("expected", "actual"),
    [([0], []), ([], [0]), ([0], [1]), (range(40), range(39)), (range(40), [*range(39), 45])],
)
def test_one_differing_detection_fails_the_check(expected, actual):
    with pytest.raises(UserError, match="No file is kept"):
        check_agreement(
            lambda image: create_outputs(*expected), lambda image: create_outputs(*actual), INPUTS
        )


def test_tie_that_pytorch_reproduces_under_noise_passes_the_check():
    def detect_with_tie(image):
        return create_outputs(0, 10 if image.sum() >= 0 else 20)

    assert check_agreement(detect_with_tie, lambda image: create_outputs(0, 20), INPUTS) == 1


def test_tie_that_only_the_last_noise_reproduces_passes_the_check():
    noisy_count = 2 * len(TIE_NOISE_LEVELS)
    outputs = iter([*[create_outputs(0, 10)] * noisy_count, create_outputs(0, 20)])
    assert check_agreement(lambda image: next(outputs), lambda image: create_outputs(0, 20), INPUTS)


def test_graph_that_differs_from_the_model_is_not_kept(export_run, tmp_path, monkeypatch, capsys):
    build_graph = ExportedDetector.build_graph

    def build_then_change_model(module, *args, **options):
        graph = build_graph(module, *args, **options)
        module.detector.model.roi_head.regressor.bias += 1
        return graph

    monkeypatch.setattr(ExportedDetector, "build_graph", build_then_change_model)
    with pytest.raises(SystemExit):
        export_run()
    assert "No file is kept" in capsys.readouterr().err and not any(tmp_path.iterdir())
