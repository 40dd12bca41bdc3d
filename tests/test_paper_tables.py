"""The commands that set our figures beside the papers', and the page that shows their records."""

import json
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import pytest
import torch
from helpers import create_random_boxes, get_tiny_settings, write_text

import rcnn_family
from benchmarks.claims import experiments, measure
from benchmarks.claims.__main__ import Claims
from benchmarks.claims.verdicts import Claim, judge_across_seeds, judge_across_subsets
from benchmarks.voc2007 import page
from benchmarks.voc2007.__main__ import VOC2007Table
from benchmarks.voc2007.rows import ROWS
from common.ops.boxes import decode_boxes
from common.ops.losses import smooth_l1_loss
from common.training.request import TrainingRequest
from common.utils.errors import UserError
from rcnn_family.catalog import MODELS

ROOT = Path(__file__).parents[1]


def get_tiny_overrides(name, **settings):
    return {
        key: value for key, value in get_tiny_settings(name, **settings).items() if key != "recipe"
    }


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def test_voc2007_rows_accumulate_in_the_record_and_the_page(shapes, tmp_path, monkeypatch, capsys):
    manual = write_text(tmp_path / "page.md", f"Above\n{page.MARK}\nstale\n{page.MARK}\nBelow")
    for name in ("yolov1", "faster-rcnn"):
        request = TrainingRequest(MODELS[name], "fast", get_tiny_overrides(name))
        monkeypatch.setitem(ROWS, name, request)
        options = {"out": tmp_path, "record": tmp_path / "record.json", "page": manual}
        VOC2007Table(data=str(shapes), models=(name,), **options).main()
    rows = read_json(tmp_path / "record.json")["rows"]
    assert [row["model"] for row in rows] == ["yolov1", "faster-rcnn"]
    assert all({"command", "commit", "seed", "settings", "hardware"} <= row.keys() for row in rows)
    scores = rcnn_family.evaluate(rcnn_family.load(tmp_path / "faster-rcnn"), shapes, "test")
    assert rows[1]["proposal_mabo"] == pytest.approx(scores["proposal_mabo"])
    above, table, below = manual.read_text().split(page.MARK)
    assert (above, below) == ("Above\n", "\nBelow") and table.count("| ours |") == 2
    assert table in capsys.readouterr().out
    assert "YOLO v1: test_resnet" in (tmp_path / "record.svg").read_text()
    with pytest.raises(UserError, match="no settings for"):
        VOC2007Table(models=("mask-rcnn",)).main()


def test_published_voc2007_record_matches_current_settings():
    results = read_json(ROOT / "benchmarks/results/voc2007.json")
    assert [row["model"] for row in results["rows"]] == list(ROWS)
    for row in results["rows"]:
        today, changes = ROWS[row["model"]].config, ROWS[row["model"]].settings
        recorded = today.from_dict(row["settings"])
        assert "steps" in changes  # So the limit on a fitted schedule has no effect.
        recorded = replace(recorded, max_megapixel_growth=today.max_megapixel_growth)
        for name, value in vars(today).items():
            follows_data = name not in changes and value in (None, (), "auto")
            assert follows_data or getattr(recorded, name) == value, (row["model"], name)


def test_published_ablations_match_current_variants():
    rows = read_json(ROOT / "benchmarks/results/claims.json")
    claims = {c.title: c for c in experiments.DETECTION_ABLATIONS + experiments.TRAINING_ABLATIONS}
    for title, row in rows.items():
        settings = json.loads(json.dumps([variant.settings for variant in claims[title].variants]))
        assert [variant["settings"] for variant in row["variants"]] == settings


def test_variants_of_each_ablation_are_valid_and_distinct():
    for claim in experiments.DETECTION_ABLATIONS + experiments.TRAINING_ABLATIONS:
        configs = {claim.spec.get_config(**variant.settings) for variant in claim.variants}
        assert len(configs) == len(claim.variants) > 1


def test_each_claim_holds_in_its_papers_figures():
    for ablation in experiments.DETECTION_ABLATIONS + experiments.TRAINING_ABLATIONS:
        if claim := ablation.claim:
            figures = {variant.name: variant.paper for variant in ablation.variants}
            figure, baseline = figures[claim.variant], figures[claim.baseline]
            assert figure is None or figure > baseline - 100 * claim.tolerance, ablation.title


def build_runs(**scores_by_variant):
    return {name: [{"voc07_map": s} for s in scores] for name, scores in scores_by_variant.items()}


@pytest.mark.parametrize(
    ("scores", "tolerance", "expected_verdict"),
    [
        ([0.73, 0.74, 0.75], 0, "reproduced"),
        ([0.715, 0.74, 0.75], 0, "inconclusive"),
        ([0.715, 0.74, 0.75], 0.01, "reproduced"),
        ([0.67, 0.68, 0.69], 0, "not reproduced"),
        ([0.9, 0.9], 0, "inconclusive"),
    ],
)
def test_verdict_across_seeds(scores, tolerance, expected_verdict):
    runs = build_runs(new=scores, old=[0.70, 0.71, 0.72][: len(scores)])
    assert judge_across_seeds(Claim("new", "old", tolerance=tolerance), runs) == expected_verdict


def test_equal_variants_are_reproduced_in_one_of_twenty_orderings():
    all_runs = [build_runs(new=ranks[:3], old=ranks[3:]) for ranks in permutations(range(6))]
    verdicts = [judge_across_seeds(Claim("new", "old"), runs) for runs in all_runs]
    assert verdicts.count("reproduced") == len(verdicts) / 20


@pytest.mark.parametrize(
    ("gains", "expected_verdict"),
    [
        ([0.01] * 5, "reproduced"),  # The ranges overlap, but the scores are paired.
        ([-0.01] * 5, "not reproduced"),
        ([0.1, 0.1, 0.1, 0.1, -0.01], "inconclusive"),
        ([0] * 5, "inconclusive"),
        ([0.1] * 4, "inconclusive"),
    ],
)
def test_verdict_across_subsets(gains, expected_verdict):
    baseline = [0.1 * index for index in range(len(gains))]
    subsets = build_runs(new=map(sum, zip(baseline, gains, strict=True)), old=baseline)
    runs = {name: [{"subsets": scores}] for name, scores in subsets.items()}
    assert judge_across_subsets(Claim("new", "old"), runs) == expected_verdict


def test_ablation_settings_give_l2_loss_and_no_regression():
    errors, boxes, l2 = 10 * torch.randn(50, 4), create_random_boxes(50), experiments.L2
    loss = l2["box_loss_weight"] * smooth_l1_loss(errors, torch.zeros(50, 4), l2["smooth_l1_beta"])
    torch.testing.assert_close(loss, errors.square().sum() / 2)
    decoded = decode_boxes(errors, boxes, experiments.NO_REGRESSION["box_weights"])
    torch.testing.assert_close(decoded, boxes, atol=1e-3, rtol=0)


def test_ablations_reuse_a_run_and_train_each_variant_once_per_seed(
    run, shapes, tmp_path, monkeypatch, capsys
):
    variants = [
        experiments.Variant(str(n), 1.5, get_tiny_overrides("yolov1", steps=n)) for n in (1, 2)
    ]
    spec, claim = MODELS["yolov1"], Claim("2", "1")
    claims = [experiments.Ablation(title, spec, "none", variants, claim) for title in "AB"]
    monkeypatch.setattr("benchmarks.claims.__main__.TRAINING_ABLATIONS", claims)
    (tmp_path / "faster-rcnn").mkdir()  # an earlier run, which is passed over
    (tmp_path / "faster-rcnn-2").symlink_to(run)
    paths = {"voc_runs": tmp_path, "out": tmp_path / "out", "record": tmp_path / "claims.json"}
    manual = write_text(tmp_path / "page.md", f"{measure.MARK}\nstale\n{measure.MARK}")
    Claims(voc=str(shapes), bccd=str(shapes), seeds=2, page=manual, **paths).main()
    assert "| Proposals from the RPN |" in manual.read_text() and "stale" not in manual.read_text()

    recorded, printed = read_json(tmp_path / "claims.json"), capsys.readouterr()
    assert (
        list(recorded) == ["Proposals from the RPN", "A", "B"]
        and "Skipped 'Scoring'" in printed.err
    )
    few, *_, many = (
        variant["runs"][0] for variant in recorded["Proposals from the RPN"]["variants"]
    )
    assert few["proposals_per_image"] == 10 and few["proposal_recall"] < many["proposal_recall"]
    assert len(few["subsets"]) == 2  # Each has one of the two test images.
    assert '"300" is less than 1.0 below "1000": **inconclusive**' in printed.out
    assert 'In VOC07 mAP, "2" is above "1": **inconclusive**.' in printed.out
    assert len(list(tmp_path.glob("out/seed-*/yolov1*"))) == 4
    assert "| 2 | 1.5 |" in printed.out and "of 2 seeds" in printed.out
