"""The plot of speed against accuracy in docs/speed.md."""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.table import Record
from docs.generate.svg import save_svg


def plot_image_sizes(rows: Sequence[Record], path: Path) -> None:
    """`rows` are those of the peer benchmark's `sizes` case."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for work, group in groupby(rows, itemgetter("work")):
        points = {row["image_size"]: (1e3 * row["seconds"], row["coco_ap50"]) for row in group}
        axes.plot(*zip(*points.values(), strict=True), "o-", label=work)
        for image_size, point in points.items():
            axes.annotate(str(image_size), point, (4, -11), textcoords="offset points", fontsize=8)
    if peer_ap50 := rows[0]["published_peer_ap50"]:
        label = "YOLO11s at 640 px, with its published AP50"
        axes.plot(1e3 * rows[0]["peer_seconds"], peer_ap50, "ks", label=label)
    axes.set(xlabel="Milliseconds from a file to boxes", ylabel=f"Val AP50 on {rows[0]['data']}")
    axes.set_xlim(left=0)
    axes.legend(loc="lower right", fontsize=8)
    save_svg(figure, path, id_salt="sizes")
