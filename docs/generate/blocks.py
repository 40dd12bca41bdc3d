"""Each generated block of the manual: its page, its name there, and the function for its text."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import table
from benchmarks.claims.measure import format_all_markdown
from benchmarks.suite.table import format_tables
from benchmarks.voc2007 import page
from benchmarks.voc2007.published import PUBLISHED
from docs.generate import speed
from docs.generate.settings import format_settings

ROOT = Path(__file__).parents[2]
PEER_CASES = ("search", "nms", "pooling", "resnet50", "masks", "sppnet", "mobilenet", "training")
HEADLINE_WORKS = (
    *("Selective Search, fast", "NMS, 6,000", "RoIAlign, forward,"),
    *("Detection, ResNet-50", "Training step"),
)


def read_record(name: str) -> Any:
    return json.loads((ROOT / f"benchmarks/results/{name}.json").read_text(encoding="utf-8"))


def format_speed_headlines() -> str:
    """For each work, the peer that comes closest."""
    record, cases = read_record("peers"), PEER_CASES[:4]
    for case in cases:
        rows = sorted(record[case]["rows"], key=lambda row: -row["ratio"])
        record[case]["rows"] = list({row["work"]: row for row in rows}.values())
    return speed.format_ratios(record, cases, HEADLINE_WORKS)


def format_voc2007_headlines() -> str:
    lines = []
    for row in read_record("voc2007")["rows"]:
        entries = [entry for entry in PUBLISHED if entry.title == row["title"]]
        published = next((entry for entry in entries if entry.backbone == "VGG16"), entries[0])
        figures = f"{100 * row['voc07_map']:.1f}", f"{row['train_seconds'] / 60:.0f}"
        lines.append([row["title"], *figures, f"{published.map:.1f} on {published.data}"])
    return table.format_markdown_table(("", "Test mAP", "Minutes", "Published mAP"), lines)


def format_suite_headlines() -> str:
    rows = read_record("suite")["suite"]
    return format_tables(
        [r for r in rows if (r["model"], r["recipe"]) == ("faster-rcnn", "default")]
    )


def format_label_errors() -> str:
    record = read_record("label-errors")
    lines = [
        [str(draw[key]) for key in ("seed", "changed_count", "listed_count", "found_count")]
        for draw in record["draws"]
    ]
    header = "Seed", "Labels changed, N", "Entries, at most 3N", "Changed labels among them"
    caption = f"{record['model']} on {record['data']}, with an mAP of {record['voc_map']:.3f}."
    return f"{table.format_markdown_table(header, lines)}\n{caption}\n"


BLOCKS: dict[tuple[str, str], Callable[[], str]] = {
    ("README.md", "suite"): format_suite_headlines,
    ("README.md", "bccd"): lambda: table.format_markdown(read_record("bccd")),
    ("README.md", "voc2007"): format_voc2007_headlines,
    ("README.md", "speed"): format_speed_headlines,
    ("docs/evaluation.md", "label errors"): format_label_errors,
    ("docs/models.md", "bccd"): lambda: table.format_markdown(read_record("bccd-others")),
    ("docs/recipes.md", "table"): lambda: format_tables(read_record("suite")["suite"]),
    ("docs/results.md", "table"): lambda: page.format_markdown(read_record("voc2007")),
    ("docs/results.md", "claims"): lambda: format_all_markdown(read_record("claims")),
    ("docs/settings.md", "settings"): format_settings,
    ("docs/speed.md", "yolo11"): lambda: speed.format_ratios(read_record("peers"), ["yolo11"]),
    ("docs/speed.md", "peers"): lambda: speed.format_ratios(
        read_record("peers"), [*PEER_CASES, "evaluation"]
    ),
    ("docs/speed.md", "schedules"): lambda: speed.format_ratios(
        read_record("peers"), ["schedules"]
    ),
    ("docs/speed.md", "batches"): lambda: speed.format_ratios(read_record("peers"), ["batches"]),
    ("docs/speed.md", "commands"): lambda: speed.format_ratios(read_record("peers"), ["commands"]),
    ("docs/speed.md", "recall"): lambda: speed.format_recall(read_record("peers")),
    ("docs/speed.md", "options"): lambda: speed.format_options(read_record("peers")),
    ("docs/speed.md", "scaling"): lambda: speed.format_scaling(read_record("scaling")),
}
