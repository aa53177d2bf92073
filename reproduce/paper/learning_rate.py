"""Whether KF's margin over batch norm depends on the learning rate: the text's, or the code's."""

from collections.abc import Iterable

from reproduce.common.report import ReportTable, describe_run_hardware, get_scores
from reproduce.paper.claims import summarize_differences
from reproduce.paper.table2 import TABLE
from reproduce.paper.tables import RunsBySettings, select_runs

import numpy as np

_HEADER = ["Rate", "BN only", "BN+KF 6", "Margin, with 95% interval", "Pairs", "Margin above 0"]


def make_learning_rate_table(recipes: Iterable[RunsBySettings]) -> ReportTable:
    """Compare the margin, BN's test error minus KF 6's, between the two learning rates.

    Args:
        recipes: One recipe for each rate, on the original MNIST. Only the seeds that all four
            configurations have are used.

    Returns:
        A row for each rate, and a row for their difference.
    """
    recipes_by_rate = {next(iter(recipe)).schedule: recipe for recipe in recipes}
    run_groups = [
        {run.seed: run for run in select_runs(recipes_by_rate[rate], method, TABLE.columns[0])}
        for rate in ("text", "code")
        for method in ("bn", "kf6")
    ]
    seeds = sorted(set.intersection(*map(set, run_groups)))
    runs = [runs_by_seed[seed] for runs_by_seed in run_groups for seed in seeds]
    text_errors, code_errors = np.reshape(get_scores(runs, "test_error"), (2, 2, len(seeds)))
    table = ReportTable(f"Mean test error in %; {describe_run_hardware(runs)}.", _HEADER)
    for title, errors, number_format in (
        ("text", text_errors, ".3f"),
        ("code", code_errors, ".3f"),
        ("text - code", text_errors - code_errors, "+.3f"),
    ):
        means = (format(mean, number_format) for mean in errors.mean(axis=1))
        summary = summarize_differences(list(errors[0] - errors[1]), expects_increase=True)
        table.rows.append([title, *means, *summary])
    return table
