"""Our figures for each ablation, and their table."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

import numpy as np

from benchmarks.claims.experiments import (
    DETECTION_ABLATIONS,
    NO_VOTING,
    TRAINING_ABLATIONS,
    Ablation,
)
from benchmarks.claims.verdicts import (
    SUBSET_COUNT,
    Claim,
    VerdictRule,
    judge_across_seeds,
    judge_across_subsets,
)
from benchmarks.compare import ComparisonData, iterate_run_directories
from benchmarks.table import Record, format_hardware, format_markdown_table
from common.config import Config
from common.data.checks import check_split
from common.data.dataset import Dataset, Sample
from common.data.splits import has_objects, subsample_evenly
from common.inference.detector import Detector
from common.inference.result import DetectionResult
from common.training.model_factory import create_detector, load_checkpoint
from common.training.request import TrainingRequest
from common.training.spec import ModelSpec
from common.utils.hardware import Hardware
from common.utils.logging import log_info

MARK = "<!-- claims -->"
FIGURES = {"voc07_map": "VOC07 mAP", "coco_ap": "COCO AP", "proposal_recall": "Proposal recall"}


def run_detection_ablations(
    ablations: Sequence[Ablation],
    dataset: Dataset,
    runs: Path,
    image_count: int,
    hardware: Hardware,
) -> Iterator[Record]:
    """Each variant of the runs in the directory `runs`, on evenly spaced test images."""
    samples = subsample_evenly(check_split(dataset, "test"), image_count)
    scores_by_config: dict[Config, Record] = {}  # Ablations share some variants.
    for ablation in ablations:
        if not (
            directories := list(
                takewhile(Path.is_dir, iterate_run_directories(runs, ablation.spec.name))
            )
        ):
            log_info(f"Skipped {ablation.title!r}: {runs} has no run of {ablation.spec.title}.")
            continue
        checkpoint, scores = load_checkpoint(ablation.spec, directories[-1]), []
        for variant in ablation.variants:
            detector = create_detector(ablation.spec, checkpoint, hardware, **variant.settings)
            if (config := detector.model.config) not in scores_by_config:
                scores_by_config[config] = _score_with_subsets(detector, samples, dataset)
            scores.append([scores_by_config[config]])
        images = f"{len(samples)} test images of {dataset.name}"
        yield _build_record(ablation, scores, judge_across_subsets, images, hardware)


def run_training_ablations(
    ablations: Sequence[Ablation], data: ComparisonData, out: Path, seeds: int, hardware: Hardware
) -> Iterator[Record]:
    """Each variant is trained once for each seed. Variants that are the same share their runs.

    As in the papers, there is no box voting, which would hide differences in localization.
    """
    dataset = data.training.dataset
    images = f"{len(data.samples)} {data.split} images of {dataset.name}"
    scores_by_config: dict[Config, Record] = {}

    def train_and_score(spec: ModelSpec, settings: Record) -> Record:
        request = TrainingRequest(spec, "fast", dict(settings))
        config = request.config
        if config not in scores_by_config:
            device, precision = str(hardware.device), hardware.precision
            directory = out / f"seed-{config.seed}"
            run = data.train_missing_run(request, directory, spec.name, device, precision)
            detector = run.load_detector(hardware)
            results = detector.detect_samples(data.samples)
            scores_by_config[config] = _score_results(detector, results, data.samples, dataset)
        return scores_by_config[config]

    for ablation in ablations:
        spec = ablation.spec
        scores = [
            [train_and_score(spec, {"seed": seed} | settings) for seed in range(seeds)]
            for settings in (NO_VOTING | variant.settings for variant in ablation.variants)
        ]
        yield _build_record(ablation, scores, judge_across_seeds, images, hardware)


def format_all_markdown(rows: Record) -> str:
    titles = [ablation.title for ablation in DETECTION_ABLATIONS + TRAINING_ABLATIONS]
    return "\n".join(format_markdown(rows[title]) for title in titles if title in rows)


def format_markdown(row: Record) -> str:
    lines = [
        [
            variant["name"],
            str(variant["paper"] or "-"),
            *(_format_mean_and_range([run[key] for run in variant["runs"]]) for key in FIGURES),
        ]
        for variant in row["variants"]
    ]
    runs = len(row["variants"][0]["runs"])
    seeds = f", mean (least to most) of {runs} seeds" if runs > 1 else ""
    verdict = f"\n{row['statement']}: **{row['verdict']}**." if "verdict" in row else ""
    return (
        format_markdown_table([row["claim"], "Paper", *FIGURES.values()], lines)
        + verdict
        + f"\nPaper: {row['source']}. Ours: {row['model']} on {row['images']}{seeds}.\n"
        + f"{format_hardware(row['hardware'])}.\n"
    )


def _score_results(
    detector: Detector,
    results: Sequence[DetectionResult],
    samples: Sequence[Sample],
    dataset: Dataset,
) -> Record:
    scores = detector.score(results, samples, dataset.classes)
    return {key: scores[key] for key in (*FIGURES, "proposals_per_image")}


def _score_with_subsets(detector: Detector, samples: Sequence[Sample], dataset: Dataset) -> Record:
    """The scores of all `samples`, and under "subsets" those of disjoint parts of them."""
    results = detector.detect_samples(samples)
    subsets = [slice(start, None, SUBSET_COUNT) for start in range(SUBSET_COUNT)]
    subset_scores = [
        _score_results(detector, results[subset], samples[subset], dataset)
        for subset in subsets
        if has_objects(samples[subset])
    ]
    return {**_score_results(detector, results, samples, dataset), "subsets": subset_scores}


def _build_record(
    ablation: Ablation,
    scores: Sequence[Sequence[Record]],
    judge_claim: VerdictRule,
    images: str,
    hardware: Hardware,
) -> Record:
    variants = list(zip(ablation.variants, scores, strict=True))
    record = {
        "claim": ablation.title,
        "model": ablation.spec.title,
        "source": ablation.source,
        "images": images,
        "hardware": hardware.get_description(),
        "variants": [variant._asdict() | {"runs": runs} for variant, runs in variants],
    }
    if claim := ablation.claim:
        verdict = judge_claim(claim, {variant.name: runs for variant, runs in variants})
        return record | {"statement": _format_claim(claim), "verdict": verdict}
    return record


def _format_claim(claim: Claim) -> str:
    relation = f"less than {100 * claim.tolerance:.1f} below" if claim.tolerance else "above"
    return f'In {FIGURES[claim.metric]}, "{claim.variant}" is {relation} "{claim.baseline}"'


def _format_mean_and_range(fractions: Sequence[float]) -> str:
    values = 100 * np.array(fractions)
    spread = f" ({values.min():.1f} to {values.max():.1f})" if len(values) > 1 else ""
    return f"{values.mean():.1f}{spread}"
