"""The suite's record as Markdown, beside a peer's published figures."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from benchmarks.table import format_hardware, format_markdown_table

# AP50 on val after the last of 100 epochs at 640 px, from COCO-trained weights. The source is
# roboflow/roboflow-100-benchmark at 6ed0d9000b0c.
YOLO11S_AP50 = {"aquarium": 0.746, "chess": 0.986, "masks": 0.850, "thermal": 0.977, "weeds": 0.761}
SCORE_COLUMNS = {
    "Val AP50": ("val", "coco_ap50"),
    "Val AP": ("val", "coco_ap"),
    "Val mask AP": ("val", "mask_ap"),
    "Test AP50": ("test", "coco_ap50"),
    "Test AP": ("test", "coco_ap"),
    "Test mask AP": ("test", "mask_ap"),
}
HEADER = ("Data set", "YOLO11s val AP50", *SCORE_COLUMNS, "Minutes")


def format_tables(rows: Sequence[Mapping[str, Any]]) -> str:
    """One table for each model and recipe."""
    groups = groupby(rows, lambda row: f"`{row['model']} --recipe {row['recipe']}`")
    return "\n".join(_format_table(title, list(group)) for title, group in groups)


def _format_table(title: str, rows: Sequence[Mapping[str, Any]]) -> str:
    values = {row["data"]: _get_values(row) for row in rows}
    hardware_names = sorted({format_hardware(row["hardware"]) for row in rows})
    if YOLO11S_AP50.keys() <= values.keys():
        columns = zip(*(values[name] for name in YOLO11S_AP50), strict=True)
        means = [None if None in column else sum(column) / len(column) for column in columns]
        if len(hardware_names) > 1:
            means[-1] = None  # The minutes of different devices have no meaningful mean.
        values["Mean of YOLO11s's five"] = means
    lines = [
        [name, *(_format_value(score, 3) for score in scores), _format_value(minutes, 1)]
        for name, (*scores, minutes) in values.items()
    ]
    filled_columns = [column for column in zip(HEADER, *lines, strict=True) if any(column[1:])]
    header, *filled_lines = zip(*filled_columns, strict=True)
    hardware = "; ".join(hardware_names)
    return f"{title}, on {hardware}:\n\n{format_markdown_table(header, filled_lines)}"


def _format_value(value: float | None, decimal_count: int) -> str:
    return "" if value is None else f"{value:.{decimal_count}f}"


def _get_values(row: Mapping[str, Any]) -> list[Any]:
    scores = [row["scores"].get(split, {}).get(metric) for split, metric in SCORE_COLUMNS.values()]
    return [YOLO11S_AP50.get(row["data"]), *scores, row["train_seconds"] / 60]
