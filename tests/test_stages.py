"""What each stage of multi-stage training changes."""

import numpy as np
import pytest
import torch
from helpers import get_tiny_settings

import rcnn_family
from common.networks.backbone_factory import skip_pretrained_weights
from common.training import trainer
from rcnn.linear import MinedSVM, Reservoir


def record_stages(name, data, run_directory, **settings):
    """The parameters at the start and after each stage, and each stage's cached proposal count."""
    settings, save_checkpoint = get_tiny_settings(name, **settings), trainer.Trainer.save_checkpoint
    torch.manual_seed(0)
    states = [dict(rcnn_family.create_model(name, 3, **settings).named_parameters())]
    proposal_counts = []

    def record_state(self, stage_state):
        if self.progress.step == 0:  # A stage has ended.
            states.append({name: p.cpu().clone() for name, p in self.model.named_parameters()})
            proposal_counts.append(len(self.proposals))
        save_checkpoint(self, stage_state)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer.Trainer, "save_checkpoint", record_state)
        rcnn_family.train(name, data, run_directory, **settings)
    return states, proposal_counts


def find_changed_modules(before, after, depth=1):
    names = [name for name in before if not torch.equal(before[name], after[name])]
    return {".".join(name.split(".")[:depth]) for name in names}


def test_four_step_training_updates_the_modules_of_the_paper(shapes, tmp_path):
    (initial, *states), proposal_counts = record_stages(
        "faster-rcnn", shapes, tmp_path, training="four-step"
    )
    assert find_changed_modules(initial, states[0]) == {"backbone", "neck", "rpn"}
    assert find_changed_modules(initial, states[1]) == {"rpn"}  # The backbone has been reset.
    changes = list(map(find_changed_modules, states[1:], states[2:]))
    assert changes == [{"backbone", "neck", "roi_head"}, {"rpn"}, {"roi_head"}]
    assert proposal_counts == [0, 4, 0, 0, 0]


def test_stage_wise_box_loss_does_not_update_features(shapes, tmp_path):
    (initial, first, second), _ = record_stages(
        "fast-rcnn", shapes, tmp_path / "a", deterministic=True, stage_wise=True
    )
    (_, first_reweighted, _), _ = record_stages(
        "fast-rcnn",
        shapes,
        tmp_path / "b",
        deterministic=True,
        stage_wise=True,
        box_loss_weight=9.0,
    )
    assert find_changed_modules(initial, first) == {"backbone", "neck", "roi_head"}
    assert find_changed_modules(first, first_reweighted) == set()
    assert find_changed_modules(first, second, depth=2) == {"roi_head.regressor"}


def test_sppnet_fine_tunes_only_its_fully_connected_layers():
    model = rcnn_family.create_model("sppnet", 2, recipe="fast")
    trained = {name.split(".")[0] for name, p in model.named_parameters() if p.requires_grad}
    assert trained == {"fc", "classifier"}


def test_sppnet_default_freezes_its_vit_and_trains_the_projection():
    with skip_pretrained_weights():
        model = rcnn_family.create_model("sppnet", 2)
    trained = {name for name, p in model.named_parameters() if p.requires_grad}
    projection = {f"backbone.pyramid.projections.0.{name}" for name in ("weight", "bias")}
    assert {name for name in trained if name.startswith("backbone")} == projection


def test_mining_images_limits_every_pass_but_that_over_positives(shapes, tmp_path, monkeypatch):
    image_counts = {}

    def count_images(results, title, total, done):
        results = list(results)
        image_counts[title] = len(results)
        return results

    monkeypatch.setattr(trainer, "track_progress", count_images)
    rcnn_family.train("sppnet", shapes, tmp_path, **get_tiny_settings("sppnet", mining_images=3))
    assert image_counts == {"Positives": 4, "Mining hard negatives": 3, "Box regression": 3}


def test_mining_approximates_the_full_svm_in_bounded_memory():
    rng = np.random.default_rng(0)
    positives, negatives = rng.normal(1.5, 1, (200, 8)), rng.normal(0, 1, (20_000, 8))
    mined, full = (MinedSVM(list(positives), 1.0, 0.1, capacity) for capacity in (500, 20_000))
    full.mine_negatives(negatives)
    for image_negatives in np.split(negatives, 200):
        mined.mine_negatives(image_negatives)
        assert len(mined.negatives) <= 1000
    mined.fit()
    assert np.linalg.norm(mined.weight - full.weight) < 0.15 * np.linalg.norm(full.weight)


def test_reservoir_samples_the_whole_stream():
    reservoir = Reservoir(500)
    for vector in np.arange(10_000).reshape(-1, 1):
        reservoir.add(vector)
    assert len(reservoir.vectors) == 500 and 4500 < np.mean(reservoir.vectors) < 5500
