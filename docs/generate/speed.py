"""The tables of benchmarks/results/peers.json and scaling.json."""

from collections.abc import Sequence

from benchmarks.table import Record, format_hardware, format_markdown_table

QUALITY_KEYS = ("proposal_recall", "proposal_object_recall", "proposal_mabo")


def format_ratios(record: Record, cases: Sequence[str], works: Sequence[str] = ("",)) -> str:
    """The rows of `cases` that have a peer, and whose work starts with one of `works`."""
    lines = [
        [
            row["work"],
            row["peer"],
            *(_format_seconds(row[key]) for key in ("seconds", "peer_seconds")),
            f"{_format_ratio(row['ratio'])}x",
            " to ".join(map(_format_ratio, row["spread"])) if row["rounds"] > 1 else "one run",
        ]
        for case in cases
        for row in record[case]["rows"]
        if "peer" in row and row["work"].startswith(tuple(works))
    ]
    header = "Work", "Peer", "Ours", "Peer's", "Speed ratio", "Spread"
    hardware = "; ".join(sorted({format_hardware(record[case]["hardware"]) for case in cases}))
    return f"{format_markdown_table(header, lines, left_columns=(0, 1))}\n{hardware}.\n"


def format_recall(record: Record) -> str:
    lines = [
        [
            row["work"].removeprefix("Selective Search, "),
            "ours" if implementation == "ours" else row["peer"],
            f"{quality['all']['proposals_per_image']:,.0f}",
            *(f"{quality['all'][key]:.3f}" for key in QUALITY_KEYS),
            f"{quality['first 2,000']['proposal_recall']:.3f}",
        ]
        for row in record["recall"]["rows"] + record["search"]["rows"]
        for implementation, quality in row["quality"].items()
    ]
    header = "Mode and images", "Search", "Boxes", "Recall", "Per object", "MABO", "First 2,000"
    return format_markdown_table(header, lines, left_columns=(0, 1))


def format_options(record: Record) -> str:
    lines = [
        [
            row["work"],
            _format_seconds(row["seconds"]),
            *(f"{row[key]:.3f}" for key in ("voc07_map", "voc_map", "coco_ap")),
        ]
        for row in record["options"]["rows"]
    ]
    return format_markdown_table(("Work", "Time", "VOC07 mAP", "VOC mAP", "COCO AP"), lines)


def format_scaling(rows: Sequence[Record]) -> str:
    lines = [
        [row["work"], f"{row['size']:,}", f"{row['seconds']:.1f}", f"{row['megabytes']:,}"]
        for row in rows
    ]
    return format_markdown_table(("Command, and what grows", "Size", "Seconds", "Peak MB"), lines)


def _format_seconds(seconds: float) -> str:
    if seconds >= 600:
        return f"{seconds / 60:,.0f} min"
    if seconds >= 100:
        return f"{seconds:,.0f} s"
    factor, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * factor:.3g} {unit}"


def _format_ratio(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 1 else 1 if ratio < 10 else 0}f}"
