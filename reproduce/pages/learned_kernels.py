"""The generated blocks of docs/results/learned-kernels.md."""

from collections.abc import Sequence
from typing import Any

from reproduce.common.provenance import read_result
from reproduce.common.report import ReportTable, describe_result_hardware
from reproduce.kernels.problems import DEVELOPMENT_TABLES, HELD_OUT_TABLES, KF_METHOD_NAME, TABLES

import numpy as np
from scipy import stats


def read_table_results(part: str) -> dict[str, Any]:
    """Read the committed results of `benchmarks/table_peers.py`.

    Args:
        part: "small" or "all".

    Returns:
        The content of each result file, by table name.
    """
    return {name: read_result(f"learned_kernels/{part}/{name}") for name in TABLES}


def _compute_mean_score(record: Any, method: str, score_name: str) -> float:
    """Return the mean over the splits in `record`, or NaN if the score is absent."""
    return float(np.mean([run.get(score_name, np.nan) for run in record["methods"][method]]))


def compute_score_ratios(
    records: Sequence[Any], score_name: str, baseline: str = "CatBoost"
) -> np.ndarray:
    """Divide the mean score of the KF estimator by that of a baseline, on each table.

    Args:
        records: The content of one result file per table.
        score_name: "error", "log_loss" or "seconds".
        baseline: The name of the method in the denominator.

    Returns:
        A 1D array with one ratio for each table that has the score.
    """
    kf_scores, baseline_scores = (
        np.array([_compute_mean_score(record, method, score_name) for record in records])
        for method in (KF_METHOD_NAME, baseline)
    )
    score_ratios = kf_scores / baseline_scores
    return score_ratios[~np.isnan(score_ratios)]


def _format_summary_metrics(records: Sequence[Any]) -> dict[str, str]:
    """Return the formatted metrics of one group of tables, by row title."""
    methods = list(records[0]["methods"])  # The KF estimator comes first.
    errors = [
        [_compute_mean_score(record, method, "error") for method in methods] for record in records
    ]
    ranks = stats.rankdata(errors, axis=1)
    mean_ranks = ranks.mean(axis=0)
    best_baseline_index = 1 + mean_ranks[1:].argmin()
    coverages = 100 * np.array(
        [_compute_mean_score(record, KF_METHOD_NAME, "coverage") for record in records]
    )
    coverages = coverages[~np.isnan(coverages)]
    error_ratios, log_loss_ratios = (
        compute_score_ratios(records, "error"),
        compute_score_ratios(records, "log_loss"),
    )
    metrics = {
        "Error relative to CatBoost, median": f"{np.median(error_ratios):.2f}",
        "Error relative to CatBoost, geometric mean": f"{stats.gmean(error_ratios):.2f}",
        f"Mean rank among {len(methods)} methods; best baseline": (
            f"{mean_ranks[0]:.1f}; {methods[best_baseline_index]} "
            f"{mean_ranks[best_baseline_index]:.1f}"
        ),
        "Datasets with the lowest error": f"{np.sum(ranks[:, 0] == 1)} of {len(records)}",
        "Log-loss relative to CatBoost, median": f"{np.median(log_loss_ratios):.2f}",
        "Coverage of 90% intervals, mean (range)": (
            f"{coverages.mean():.1f} ({coverages.min():.1f} to {coverages.max():.1f})"
        ),
    }
    for baseline in ("CatBoost", "RealMLP"):
        if baseline in methods:
            time_ratios = compute_score_ratios(records, "seconds", baseline)
            metrics[f"Time relative to {baseline}, median (maximum)"] = (
                f"{np.median(time_ratios):.2f} ({time_ratios.max():.2f})"
            )
    return metrics


def _make_summary_table(part: str) -> ReportTable:
    records = read_table_results(part)
    groups = {
        "All datasets": TABLES,
        "Development": DEVELOPMENT_TABLES,
        "Held out": HELD_OUT_TABLES,
    }
    columns = [
        _format_summary_metrics([records[name] for name in table_names])
        for table_names in groups.values()
    ]
    rows = [[metric, *(column[metric] for column in columns)] for metric in columns[0]]
    table = ReportTable(
        "", ["Metric", *groups], rows, [f"{describe_result_hardware(*records.values())}."]
    )
    if part == "small":
        max_compile_seconds = max(
            record["first_seconds"] - record["methods"][KF_METHOD_NAME][0]["seconds"]
            for record in records.values()
        )
        table.notes.append(f"Compilation adds at most {max_compile_seconds:.1f} s to a first fit.")
    return table


def _make_error_table(part: str) -> ReportTable:
    records = read_table_results(part)
    methods = list(records[TABLES[0]]["methods"])
    table = ReportTable("", ["Dataset", "Rows x columns", *methods, "KF, s", "CatBoost, s"])
    for name, record in records.items():
        errors = [_compute_mean_score(record, method, "error") for method in methods]
        error_entries = [f"{error:.2f}{' ✓' if error == min(errors) else ''}" for error in errors]
        time_entries = [
            f"{_compute_mean_score(record, method, 'seconds'):.1f}"
            for method in (KF_METHOD_NAME, "CatBoost")
        ]
        title = f"{name} (held out)" if name in HELD_OUT_TABLES else name
        shape_entry = "{:,} x {}".format(*record["shape"])
        table.rows.append([title, shape_entry, *error_entries, *time_entries])
    return table


def _make_scaling_table() -> ReportTable:
    record = read_result("learned_kernels/scale")
    column_formats = {
        "Rows": "{rows:,}",
        "Seconds": "{seconds:.0f}",
        "Test MSE": "{test_mse:.4f}",
        "Increase in peak memory, GB": "{gb:.2f}",
    }
    rows = [
        [column_format.format(**run) for column_format in column_formats.values()]
        for run in record["runs"]
    ]
    hardware = describe_result_hardware(record)
    note = f"{hardware}, one run per size, with memory_gb={record['memory_gb']:g}."
    return ReportTable("", list(column_formats), rows, [note])


def make_blocks() -> dict[str, ReportTable]:
    """Return the content of each generated block of the page, by block name."""
    tables = {"scale": _make_scaling_table()}
    for part in ("small", "all"):
        tables |= {part: _make_summary_table(part), f"{part}-tables": _make_error_table(part)}
    return tables
