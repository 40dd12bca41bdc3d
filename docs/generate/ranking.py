"""The precision-recall plot of the guide's page on metrics."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from common.evaluation.metrics import compute_precision_envelope, compute_precision_recall
from docs.generate.svg import save_svg

RANKING = np.array([1, 1, 1, 0, 1, 0, 0, 1, 0, 1, 1, 0, 0, 0, 1, 1, 0, 1, 0], bool)
GT_COUNT = 11


def plot_ranking(path: Path) -> None:
    precision, recall = compute_precision_recall(RANKING, GT_COUNT)
    figure = Figure(figsize=(5.5, 3.4), layout="constrained")
    axes, envelope = figure.subplots(), compute_precision_envelope(precision)[:-1][RANKING]
    axes.stairs(envelope, [0, *recall[RANKING]], fill=True, color="#c9d6df", label="All-point AP")
    axes.plot(recall, precision, "o-", color="#52616b", markersize=4, label="After each detection")
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.05))
    axes.legend(loc="lower left")
    save_svg(figure, path, id_salt="ranking")
