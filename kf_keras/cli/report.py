"""The command's outputs: a summary line for each file, a JSON file and a page of plots."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kf_keras.two_sample import Finding, Result
from kf_keras.utils.atomic_write import write_atomically

_MAX_PLOTTED_FILES = 8
_MAX_PLOTTED_COLUMNS = 3


def is_significant(result: Result, level: float) -> bool:
    """Return whether `result` rejects the null hypothesis at the significance level `level`."""
    return result.p_value <= level


def format_summary(file_name: str, result: Result, level: float) -> str:
    """Format the result of one data file.

    Args:
        file_name: The name of the data file.
        result: Its test result.
        level: The significance level.

    Returns:
        One line with the decision, the p-value, the Z-score, the changed columns and the pulls.
    """
    has_changed = is_significant(result, level)
    parts = [
        f"{file_name}: {'CHANGED' if has_changed else 'ok'}",
        f"p {'≤' if result.is_lower_bound else '='} {result.p_value:.2g}",
        f"Z {'≥' if result.is_lower_bound else '='} {result.z_score:z.1f}",
    ]
    if has_changed:
        locations = [
            repr(finding.column) if finding.column is not None else finding.where
            for finding in result.findings
        ]
        parts.append(f"moved: {', '.join(locations) or 'only the columns together'}")
    parts += [f"{nuisance_name!r} {pull}" for nuisance_name, pull in result.pulls.items()]
    return "; ".join(parts)


def _serialize_finding(finding: Finding) -> dict[str, Any]:
    """Return the fields of `finding`, with `None` for an infinite bound, which JSON lacks."""
    bounds = finding.interval and [
        bound if math.isfinite(bound) else None for bound in finding.interval
    ]
    return finding._asdict() | {"interval": bounds}


def _serialize_outcome(outcome: Result | str, level: float) -> dict[str, Any]:
    if isinstance(outcome, str):
        return {"error": outcome}
    return {
        "changed": is_significant(outcome, level),
        "p_value": outcome.p_value,
        "z_score": outcome.z_score,
        "is_lower_bound": outcome.is_lower_bound,
        "findings": list(map(_serialize_finding, outcome.findings)),
        "pulls": {nuisance_name: pull._asdict() for nuisance_name, pull in outcome.pulls.items()},
    }


def write_json(
    path: Path,
    outcomes: Mapping[str, Result | str],
    level: float,
    column_types: Mapping[Any, str],
    notes: Mapping[str, list[str]],
) -> None:
    """Write the outcomes of all data files atomically, as JSON.

    Args:
        path: The output file.
        outcomes: The test result or the error message of each data file, by file name.
        level: The significance level.
        column_types: The type of each tested column.
        notes: What was skipped or assumed in each input file, by file name.
    """
    files = {name: _serialize_outcome(outcome, level) for name, outcome in outcomes.items()}
    content = {
        "level": level,
        "files": files,
        "column_types": column_types,
        "notes": {name: file_notes for name, file_notes in notes.items() if file_notes},
    }
    with write_atomically(path) as file:
        file.write(json.dumps(content, indent=1).encode() + b"\n")


def write_plots(path: Path, results: Mapping[str, Result], columns: list[Any]) -> None:
    """Write a figure with one row of plots for each of the most significant files.

    A row shows the null distribution, and then the density ratios, with the changed columns first.

    Args:
        path: The output file, whose suffix selects the format.
        results: The test result of each data file, by file name.
        columns: The names of the tested columns.
    """
    from matplotlib.figure import Figure

    file_names = sorted(results, key=lambda name: results[name].p_value)[:_MAX_PLOTTED_FILES]
    plots_per_row = 1 + min(len(columns), _MAX_PLOTTED_COLUMNS)
    figure = Figure(figsize=(4 * plots_per_row, 3.3 * len(file_names)), layout="constrained")
    subfigures = figure.subfigures(len(file_names), squeeze=False).flat
    for file_name, subfigure in zip(file_names, subfigures, strict=True):
        result = results[file_name]
        null_axes, *ratio_axes = subfigure.subplots(1, plots_per_row)
        subfigure.suptitle(file_name, parse_math=False)
        result.plot_null(null_axes)
        for axes, column in zip(ratio_axes, dict.fromkeys(result.moved + columns), strict=False):
            result.plot_ratio(column, ax=axes)
    with write_atomically(path) as file:
        figure.savefig(file, format=path.suffix[1:])
