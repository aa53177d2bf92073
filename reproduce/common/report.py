"""Tables for the terminal, Markdown and CSV, and the summary statistics that they show."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reproduce.common.results import StoredRun

import numpy as np
import rich.box
import rich.console
import rich.table

from kf_keras.comparison.result import compute_interval_half_width

NOT_RUN = "not run"


@dataclass
class ReportTable:
    """A table of plain text. `str` converts it to Markdown."""

    title: str
    header: list[str]
    rows: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        body = "\n".join(f"| {' | '.join(map(_escape_markdown, line))} |" for line in lines)
        title = [f"**{_escape_markdown(self.title)}**"] if self.title else []
        return "\n\n".join([*title, body, *map(_escape_markdown, self.notes)]) + "\n"

    def show(self) -> None:
        """Print the table to the terminal."""
        table = rich.table.Table(*self.header, box=rich.box.SIMPLE_HEAD)
        for row in self.rows:
            table.add_row(*row)
        console = rich.console.Console(markup=False, highlight=False, emoji=False)
        console.width = console.width if console.is_terminal else 140
        console.print(f"\n{self.title}", table, *self.notes, sep="\n")


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\|*`<\[])", r"\\\1", " ".join(text.split()))


def _escape_formula(value: Any) -> Any:
    """Prefix a quote to text that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value[:1] in tuple("=+-@") else value


def write_csv(path: Path, records: Sequence[dict[str, Any]]) -> None:
    """Write one row for each of the `records`. The keys of the first are the header."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(records[0]), lineterminator="\n")
        writer.writeheader()
        for record in records:
            writer.writerow({column: _escape_formula(value) for column, value in record.items()})


def get_scores(runs: Iterable[StoredRun], name: str) -> list[float]:
    """Return the score `name` of those `runs` that have it."""
    return [run.scores[name] for run in runs if name in run.scores]


def describe_result_hardware(*records: Mapping[str, Any]) -> str:
    """Return the distinct pairs of hardware and backend of the result files `records`."""
    descriptions = {"{hardware} ({backend})".format(**record["environment"]) for record in records}
    return "; ".join(sorted(descriptions))


def describe_run_hardware(runs: Iterable[StoredRun]) -> str:
    """Return the distinct pairs of hardware and backend of `runs`."""
    return describe_result_hardware(*(run.record for run in runs))


def format_mean_and_std(values: Sequence[float], digits: int = 3) -> str:
    """Return "mean ± sample standard deviation (n=count)", or `NOT_RUN` without `values`."""
    if not values:
        return NOT_RUN
    deviation = f" ± {np.std(values, ddof=1):.{digits}f}" if len(values) > 1 else ""
    return f"{np.mean(values):.{digits}f}{deviation} (n={len(values)})"


def compute_mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Return Student's 95% confidence interval for the mean, or `None` for under two `values`."""
    if len(values) < 2:
        return None
    mean = float(np.mean(values))
    half_width = compute_interval_half_width(np.asarray(values), tail_probability=0.025)
    return mean - half_width, mean + half_width
