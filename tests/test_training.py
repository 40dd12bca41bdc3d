"""Training and its run directory: nothing is overwritten, and nothing is lost."""

import csv
import json
import shutil
from dataclasses import replace

import pytest
import torch
from helpers import create_sample, get_tiny_settings, read_tree
from PIL import Image
from safetensors.torch import load_file

import rcnn_family
from common.checkpoints.run_directory import (
    BEST_FILE,
    LAST_FILE,
    lock_run_directory,
    read_metadata,
    read_tensors,
    write_tensors,
)
from common.config import Config
from common.data.dataset import Dataset
from common.data.splits import TrainingData
from common.training import trainer
from common.training.data_defaults import fit_config
from common.training.muon import Muon
from common.training.optimizer import get_lr_multiplier
from common.training.spec import ModelSpec
from common.utils.errors import UserError
from rcnn_family.catalog import MODELS


def train_run(data, out, model="faster-rcnn", **settings):
    return rcnn_family.train(model, data, out, **get_tiny_settings(model, **settings))


def raise_interrupt(*args, **options):
    raise KeyboardInterrupt


def replace_in_labels(data, destination, old, new):
    labels = shutil.copytree(data, destination) / "train" / "labels.json"
    labels.write_text(labels.read_text().replace(old, new))
    return destination


@pytest.fixture(scope="module")
def finished_run(shapes, tmp_path_factory):
    train_run(shapes, run_directory := tmp_path_factory.mktemp("run"))
    return run_directory


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in MODELS),
        ("faster-rcnn", {"training": "four-step", "step_shares": (0.5,) * 4}),
        ("fast-rcnn", {"optimizer": "sgd", "dropout": 0.2, "accumulate": 2, "colour_jitter": 0.2}),
        ("yolov2", {"optimizer": "muon"}),
        ("sppnet", {"mining_images": 2}),
    ],
)
def test_resume_after_every_checkpoint_matches_uninterrupted_run(
    name, settings, shapes, tmp_path, monkeypatch
):
    settings = {"steps": 3, "image_size": 64, "deterministic": True} | settings
    if name == "sppnet":  # Max pooling has no deterministic gradient on a GPU.
        settings["device"] = "cpu"
    train_run(shapes, tmp_path / "uninterrupted", name, **settings)
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(trainer, "write_history", raise_interrupt)  # It follows each checkpoint.
    positions = []
    while len(positions) < 2 or positions[-1] != positions[-2]:
        with pytest.raises(KeyboardInterrupt):
            train_run(shapes, tmp_path / "resumed", name, **settings)
        _, progress = read_tensors(tmp_path / "resumed" / LAST_FILE)
        positions.append((progress["stage"], progress["step"]))
    assert len(positions) > 4
    for file_name in (BEST_FILE, LAST_FILE):
        weights = [load_file(tmp_path / run / file_name) for run in ("uninterrupted", "resumed")]
        torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_same_command_resumes_with_recorded_settings_after_defaults_change(
    shapes, tmp_path, monkeypatch
):
    with pytest.raises(KeyboardInterrupt):
        train_run(shapes, tmp_path, "yolov1", callback=raise_interrupt)
    recipes = MODELS["yolov1"].recipes
    expected = recipes["fast"].batch_size, recipes["fast"].head_layers
    monkeypatch.setitem(recipes, "fast", replace(recipes["fast"], batch_size=3, head_layers=2))
    config = train_run(shapes, tmp_path, "yolov1").model.config
    assert (config.batch_size, config.head_layers) == expected


def test_run_metadata_describes_the_model(finished_run):
    metadata = json.loads((finished_run / "run.json").read_text())
    assert (metadata["format_version"], metadata["model"]) == (2, "faster-rcnn")
    assert metadata["classes"] == ["disc", "triangle", "star"]
    assert (metadata["settings"]["image_size"], metadata["validation"]["images"]) == (160, 2)


def test_run_has_metrics_and_curves(finished_run):
    with (finished_run / "metrics.csv").open() as file:
        last_record = list(csv.DictReader(file))[-1]
    assert float(last_record["val_loss"]) > 0 and 0 <= float(last_record["val_voc07_map"]) <= 1
    assert len(Image.open(finished_run / "curves.png").getcolors(10**6)) > 10


def test_callback_gets_every_record_of_the_metrics_file(shapes, tmp_path):
    train_run(shapes, tmp_path, "yolov1", callback=(records := []).append)
    with (tmp_path / "metrics.csv").open() as file:
        expected = [
            {key: value for key, value in row.items() if value} for row in csv.DictReader(file)
        ]
    assert [{key: str(value) for key, value in record.items()} for record in records] == expected


def test_finished_run_is_reused_after_its_data_has_moved(finished_run, shapes, tmp_path, capsys):
    before = read_tree(finished_run)
    train_run(shutil.copytree(shapes, tmp_path / "moved"), finished_run)
    assert read_tree(finished_run) == before and "code differs" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seed": 1}, "seed 0, not 1"),
        ({"model": "rcnn"}, "another model"),
        ({"recipe": "paper"}, "recipe fast, not paper"),
        ({"precision": "bfloat16"}, "precision auto, not bfloat16"),
        ({"steps": 9}, "steps 4, not 9.*--extend"),
    ],
)
def test_run_with_other_arguments_is_not_overwritten(arguments, message, finished_run, shapes):
    before = read_tree(finished_run)
    with pytest.raises(UserError, match=message):
        train_run(shapes, finished_run, **arguments)
    assert read_tree(finished_run) == before


def test_omitting_a_flag_that_the_run_had_is_a_conflict(finished_run, shapes):
    settings = get_tiny_settings("faster-rcnn")
    del settings["fpn_channels"]
    with pytest.raises(UserError, match="fpn_channels 16, not 128"):
        rcnn_family.train("faster-rcnn", shapes, finished_run, **settings)


def test_edited_labels_are_a_conflict(finished_run, shapes, tmp_path):
    data = replace_in_labels(shapes, tmp_path / "data", '"category_id": 1', '"category_id": 2')
    with pytest.raises(UserError, match="other data"):
        train_run(data, finished_run)


def test_renumbered_categories_are_a_conflict(finished_run, shapes, tmp_path):
    data = replace_in_labels(shapes, tmp_path / "data", 'id": 3, "name', 'id": 13, "name')
    data = replace_in_labels(data, tmp_path / "renumbered", 'category_id": 3', 'category_id": 13')
    with pytest.raises(UserError, match="other category ids"):
        train_run(data, finished_run)


def test_edited_source_is_reported_when_a_run_is_reused(shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    (source := tmp_path / "edited_model.py").write_text(
        "import dataclasses, yolo, yolo.v1\nclass Model(yolo.v1.YOLOv1): pass\n"
        "SPEC = dataclasses.replace(yolo.V1_SPEC, model_class=Model)\n"
    )
    rcnn_family.train("edited_model:SPEC", shapes, tmp_path / "run", **get_tiny_settings("yolov1"))
    source.write_text(source.read_text().replace("pass", "loss_weight = 2"))
    rcnn_family.train("edited_model:SPEC", shapes, tmp_path / "run", **get_tiny_settings("yolov1"))
    assert "The code differs" in capsys.readouterr().err


def test_directory_with_other_files_is_refused(shapes, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="not a run"):
        train_run(shapes, tmp_path)


def test_dataset_is_never_written_to(shapes, tmp_path):
    before = read_tree(shapes)
    with pytest.raises(UserError, match="inside the data set"):
        train_run(shapes, shapes / "run")
    train_run(shapes, tmp_path, "fast-rcnn")
    assert read_tree(shapes) == before


def test_locked_run_directory_is_refused(shapes, tmp_path):
    with lock_run_directory(tmp_path), pytest.raises(UserError, match="Another process"):
        train_run(shapes, tmp_path)


def test_best_validation_score_selects_the_weights(shapes, tmp_path, monkeypatch):
    validated_weights, fitnesses = [], iter([1, 9, 5])

    def record_weights(detector, samples):
        assert {sample.path.parent.name for sample in samples} == {"val"}
        validated_weights.append(
            {n: w.cpu().clone() for n, w in detector.model.state_dict().items()}
        )
        return detect_samples(detector, samples)

    detect_samples = trainer.Detector.detect_samples
    monkeypatch.setattr(trainer.Detector, "detect_samples", record_weights)
    monkeypatch.setattr(trainer, "_compute_fitness", lambda scores: next(fitnesses))
    train_run(shapes, tmp_path, steps=3, validations=3)
    saved_weights = [load_file(tmp_path / name) for name in (BEST_FILE, LAST_FILE)]
    torch.testing.assert_close(saved_weights, validated_weights[1:], atol=0, rtol=0)


def test_training_from_scratch_updates_the_first_batch_norm(finished_run):
    weights = load_file(finished_run / LAST_FILE)
    assert all(weights[f"backbone.body.bn1.{name}"].any() for name in ("bias", "running_mean"))


def test_early_stopping_counts_validations_without_improvement(shapes, tmp_path, monkeypatch):
    fitnesses = iter([1, 3, 2, 3])
    monkeypatch.setattr(trainer, "_compute_fitness", lambda scores: next(fitnesses))
    train_run(shapes, tmp_path, epochs=50, patience=2)
    assert read_metadata(tmp_path).finished and next(fitnesses, None) is None


@pytest.mark.parametrize(("name", "kind"), [("adamw", torch.optim.AdamW), ("muon", Muon)])
def test_non_finite_gradients_never_reach_a_checkpoint(name, kind, shapes, tmp_path, monkeypatch):
    step_indices, take_step = iter(range(9)), kind.step

    def take_step_with_nan(optimizer):
        group = next(g for g in optimizer.param_groups if g["uses_muon"] == (kind is Muon))
        group["params"][0].grad.mul_(torch.nan if next(step_indices) == 2 else 1)
        take_step(optimizer)

    monkeypatch.setattr(kind, "step", take_step_with_nan)
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(UserError, match="no longer finite"):
        train_run(shapes, tmp_path, validations=1, optimizer=name)
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / LAST_FILE).values())


@pytest.mark.parametrize(("rpn_loss", "expected"), [("dense", 0.35), ("sampled", 0.5)])
def test_threshold_without_validation_follows_the_score_scale(rpn_loss, expected, shapes, tmp_path):
    detector = train_run(shapes, tmp_path, steps=1, train_split="trainval", rpn_loss=rpn_loss)
    assert detector.threshold == expected


def test_deterministic_kernels_are_enabled_only_during_training(shapes, tmp_path):
    states = set()

    def record_state(metrics):
        states.add(torch.are_deterministic_algorithms_enabled())

    train_run(shapes, tmp_path, deterministic=True, steps=1, callback=record_state)
    assert states == {True} and not torch.are_deterministic_algorithms_enabled()


def test_divergence_is_reported_with_a_remedy(shapes, tmp_path):
    with pytest.raises(UserError, match="learning-rate"):
        train_run(shapes, tmp_path, optimizer="sgd", learning_rate=1e9, steps=20, validations=1)


def test_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def fail_with_full_disk(descriptor):
        raise OSError("No space left on device")

    write_tensors(tmp_path / "weights", {"a": torch.ones(2)})
    before = read_tree(tmp_path)
    monkeypatch.setattr("os.fsync", fail_with_full_disk)
    with pytest.raises(OSError, match="No space"):
        write_tensors(tmp_path / "weights", {"a": torch.zeros(2)})
    assert read_tree(tmp_path) == before


@pytest.mark.parametrize(
    ("file_name", "damage", "message"),
    [
        ("run.json", lambda b: b.replace(b'_version": 2', b'_version": 3'), "Upgrade"),
        ("run.json", lambda b: b.replace(b'"disc",', b""), "does not fit"),
        ("run.json", lambda b: b[:50], "not a run's metadata"),
        ("run.json", lambda b: b"{}", "not a run's metadata"),
        (BEST_FILE, lambda b: b[:-50], "damaged.*delete it"),
    ],
)
def test_damaged_run_is_reported_with_its_cause(run_copy, file_name, damage, message):
    (run_copy / file_name).write_bytes(damage((run_copy / file_name).read_bytes()))
    with pytest.raises(UserError, match=message):
        rcnn_family.load(run_copy)


def test_finished_run_without_best_weights_loads_its_last_weights(run_copy):
    (run_copy / BEST_FILE).unlink()
    weights = rcnn_family.load(run_copy, device="cpu", precision="float32").model.state_dict()
    torch.testing.assert_close(dict(weights), load_file(run_copy / LAST_FILE), check_stride=False)


def test_truncated_last_checkpoint_can_be_deleted_to_train_again(run_copy, shapes):
    metadata = (run_copy / "run.json").read_text()
    (run_copy / "run.json").write_text(metadata.replace('"finished": true', '"finished": false'))
    (run_copy / LAST_FILE).write_bytes(b"truncated")
    with pytest.raises(UserError, match="delete it"):
        train_run(shapes, run_copy)
    (run_copy / LAST_FILE).unlink()
    assert train_run(shapes, run_copy).metadata.finished


def test_linear_schedule_warms_up_then_decays():
    config = Config(warmup=0.1, decay_start=0.5)
    assert [get_lr_multiplier(step, 100, config) for step in (0, 9, 50, 75)] == [0.1, 1, 1, 0.5]


def test_step_schedule_of_fast_rcnn_drops_at_30000():
    config = MODELS["fast-rcnn"].get_config("paper")
    assert [get_lr_multiplier(step, 40_000, config) for step in (0, 29_999, 30_000)] == [1, 1, 0.1]


@pytest.mark.parametrize(
    ("image_count", "long_edge", "object_size", "expected"),
    [
        (50, 4000, 1000, (384, 30 * 25)),
        (200, 1000, 40, (512, 4 * 100)),
        (50_000, 4000, 130, (640, 4 * 25_000)),
        (50, 1920, 13, (1280, 30 * 25)),
        (50, 150, 10, (160, 30 * 25)),
    ],
)
def test_image_size_and_step_count_follow_the_data(image_count, long_edge, object_size, expected):
    sample = replace(
        create_sample([0, 0, object_size, object_size]), size=(long_edge // 2, long_edge)
    )
    data = TrainingData(Dataset("a", None, ["a"], {}), "train", [sample] * image_count, [], "")
    config = Config(images_per_class=2000 if image_count == 50 else 600)
    config = fit_config(ModelSpec("a", "A", {}, object), config, data)
    assert (config.image_size, config.steps) == expected
