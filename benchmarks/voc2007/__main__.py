"""`python -m benchmarks.voc2007`: train and score the table's rows, and record each as it ends."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

import tyro

from benchmarks.record import read_record, replace_marked_text, update_record
from benchmarks.voc2007.rows import ROWS
from common.utils.command_line import HardwareFlags, handle_user_errors
from common.utils.errors import UserError


@dataclass(frozen=True, kw_only=True)
class VOC2007Table(HardwareFlags):
    """Reproduce the VOC2007 table. The same command resumes one that was interrupted."""

    data: str = "voc2007"
    """The name downloads it. The path of a copy also works."""
    models: tuple[str, ...] = tuple(ROWS)
    """With none, the table and the plot are only drawn again from the record."""
    out: Path = Path("runs/voc2007")
    """Gets a run directory for each model."""
    record: Path = Path("runs/voc2007/voc2007.json")
    """Each model replaces its own row in this file. The plot goes beside it."""
    page: Path | None = None
    """A Markdown page whose marked table is rewritten, such as docs/results.md."""

    def main(self) -> None:
        from benchmarks.voc2007.page import MARK, format_markdown, write_plot

        if unknown_names := [name for name in self.models if name not in ROWS]:
            raise UserError(
                f"The table has no settings for {unknown_names}, only for {list(ROWS)}."
            )
        for name in self.models:
            self._record_row(name)
        if not (results := read_record(self.record)):
            raise UserError(f"There is no record at {self.record} to draw.")
        write_plot(results, self.record.with_suffix(".svg"))
        if self.page:
            replace_marked_text(self.page, MARK, format_markdown(results))
        print(format_markdown(results))

    def _record_row(self, name: str) -> None:
        from benchmarks.compare import ComparisonData
        from benchmarks.measure import measure_runs
        from common.utils.hardware import Hardware

        request, commit = ROWS[name], _get_commit()
        hardware = Hardware.select(self.device, self.precision)
        data = ComparisonData.load(self.data, request.config, "test")
        run = data.train_missing_run(request, self.out, name, self.device, self.precision)
        dataset = data.training.dataset
        (row,), _ = measure_runs([[run]], data.samples, dataset.classes, hardware)
        row["command"] = f"python -m benchmarks.voc2007 --models {name}"
        row |= {"commit": commit, "hardware": hardware.get_description()}
        rows = {r["model"]: r for r in [*read_record(self.record).get("rows", []), row]}
        results = {"data": dataset.title, **data.describe_training(), "split": data.split}
        results |= {"images": len(data.samples), "hardware": row["hardware"]}
        update_record(self.record, results | {"rows": list(rows.values())})


def _get_commit() -> str | None:
    """None outside a clone."""
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None


if __name__ == "__main__":
    with handle_user_errors():
        tyro.cli(VOC2007Table, prog="python -m benchmarks.voc2007").main()
