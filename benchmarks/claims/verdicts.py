"""Whether our scores support a paper's claim. Both rules are one-sided rank tests at 5%."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any, Literal, NamedTuple

Verdict = Literal["reproduced", "not reproduced", "inconclusive"]
Scores = Mapping[str, Any]
MIN_SEED_COUNT = 3  # By chance, three runs are all above three others in 1 of 20 cases.
SUBSET_COUNT = 5  # By chance, one variant is ahead on all five subsets in 1 of 32 cases.


class Claim(NamedTuple):
    """The `metric` of `variant` is above that of `baseline`, less `tolerance`."""

    variant: str
    baseline: str
    metric: str = "voc07_map"
    tolerance: float = 0.0


VerdictRule = Callable[[Claim, Mapping[str, Sequence[Scores]]], Verdict]


def judge_across_seeds(claim: Claim, runs: Mapping[str, Sequence[Scores]]) -> Verdict:
    """Trainings are independent, so each of the variant's is compared with all the baseline's."""
    if len(runs[claim.variant]) < MIN_SEED_COUNT:
        return "inconclusive"
    return _judge_pairs(claim, list(product(runs[claim.variant], runs[claim.baseline])))


def judge_across_subsets(claim: Claim, runs: Mapping[str, Sequence[Scores]]) -> Verdict:
    """Both variants have the same weights, so their scores are paired by subset of the images."""
    (run,), (baseline_run,) = runs[claim.variant], runs[claim.baseline]
    pairs = list(zip(run["subsets"], baseline_run["subsets"], strict=True))
    return _judge_pairs(claim, pairs) if len(pairs) == SUBSET_COUNT else "inconclusive"


def _judge_pairs(claim: Claim, pairs: Sequence[tuple[Scores, Scores]]) -> Verdict:
    margins = [a[claim.metric] - b[claim.metric] + claim.tolerance for a, b in pairs]
    if min(margins) > 0:
        return "reproduced"
    return "not reproduced" if max(margins) < 0 else "inconclusive"
