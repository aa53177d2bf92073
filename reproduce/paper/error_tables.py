"""The test errors of one recipe, formatted as tables next to the paper's values."""

from collections.abc import Sequence
from typing import Any

from reproduce.common.method import CURRENT_LOSS_CONSTANTS, OUTDATED_LOSS_MARK
from reproduce.common.report import (
    NOT_RUN,
    ReportTable,
    describe_run_hardware,
    format_mean_and_std,
    get_scores,
)
from reproduce.common.results import StoredRun
from reproduce.paper.settings import PaperMethod, Settings
from reproduce.paper.tables import (
    Column,
    PaperTable,
    RunsBySettings,
    list_runs,
    select_runs,
)

import numpy as np

from kf_keras import data

_EXTRA_TEST_SET_TITLES = {"usps": "USPS"} | {name: name.capitalize() for name in data.CORRUPTIONS}


def make_error_table(
    paper_table: PaperTable, recipe: RunsBySettings
) -> tuple[ReportTable, list[dict[str, Any]]]:
    """Return the table of `recipe`, and a CSV record for each of its rows and columns."""
    header, description = ["Method"], describe_recipe(recipe)
    for column in paper_table.columns:
        header += [column.title, "Paper"] if paper_table.published else [column.title]
    table, records = ReportTable(f"{paper_table.title}. {description}", header), []
    for method_key in paper_table.list_method_keys(recipe):
        row = [paper_table.row_titles[method_key]]
        published_values = paper_table.published.get(method_key, [""] * len(paper_table.columns))
        for column, published in zip(paper_table.columns, published_values, strict=True):
            runs = select_runs(recipe, method_key, column)
            errors = get_scores(runs, f"{column.test_set}_error")
            if errors:
                note = _describe_outdated_loss(runs[0].settings.method)
            else:
                note = _describe_skip_reason(runs, column)
            text = _format_errors(errors, paper_table.uses_median)
            row.append(f"{text} {OUTDATED_LOSS_MARK}" if errors and note else text)
            row += [published] if paper_table.published else []
            if note and note not in table.notes:
                table.notes.append(note)
            records.append(
                {
                    "recipe": description,
                    "method": row[0],
                    "column": column.title,
                    "mean": round(np.mean(errors), 4) if errors else "",
                    "std": round(np.std(errors, ddof=1), 4) if len(errors) > 1 else "",
                    "median": round(np.median(errors), 4) if errors else "",
                    "runs": len(errors),
                    "paper": published,
                    "note": note,
                }
            )
        table.rows.append(row)
    return table, records


def make_shift_table(paper_table: PaperTable, recipe: RunsBySettings) -> ReportTable:
    """Return the errors on USPS and on the corrupted test sets. It has no rows without any."""
    score_names = {name for run in list_runs(recipe) for name in run.scores}
    titles = {
        f"{name}_error": title
        for name, title in _EXTRA_TEST_SET_TITLES.items()
        if f"{name}_error" in score_names
    }
    title = "Error in % on shifted test sets, which the paper does not use."
    table = ReportTable(title, ["Training", "Method", *titles.values()])
    for method_key, column, runs in paper_table.iterate_trained(recipe) if titles else ():
        errors = (format_mean_and_std(get_scores(runs, name), 2) for name in titles)
        table.rows.append([column.title, paper_table.get_row_title(recipe, method_key), *errors])
    return table


def describe_recipe(recipe: RunsBySettings) -> str:
    """Return a sentence with the settings that can differ between recipes, and the hardware."""
    settings = next(iter(recipe))
    network_format = "CNN with {}/{} filters" if settings.network == "cnn" else "WRN-{}-{}"
    duration = f"{settings.epochs} epochs"
    if settings.batch_size != Settings.batch_size:
        duration += f" in batches of {settings.batch_size}"
    train_sizes = dict.fromkeys(
        f"{key.train_size:,} of {key.get_full_size('train'):,} {key.dataset}" for key in recipe
    )
    split_name = "validation" if settings.validation else "test"
    return (
        f"Preset {settings.preset}: {network_format.format(*settings.size)}, {duration}, "
        f"{settings.schedule} rate, {settings.precision}; trained on {', '.join(train_sizes)} "
        f"images, with {settings.test_size:,} {split_name} images; "
        f"{describe_run_hardware(list_runs(recipe))}."
    )


def _format_errors(errors: Sequence[float], uses_median: bool) -> str:
    if uses_median and errors:
        return f"{np.median(errors):.2f} (n={len(errors)})"
    return format_mean_and_std(errors)


def _describe_outdated_loss(method: PaperMethod) -> str:
    """Return the footnote for a `method` with an outdated KF loss, and "" for the current loss."""
    if not method.has_outdated_loss:
        return ""
    differences = ", ".join(
        f"{name} {value}"
        for name, value in method.loss_constants
        if (name, value) not in CURRENT_LOSS_CONSTANTS
    )
    return (
        f"{OUTDATED_LOSS_MARK} Trained with another KF loss ({differences}), "
        "and never pooled with other runs."
    )


def _describe_skip_reason(runs: Sequence[StoredRun], column: Column) -> str:
    """Return the footnote for a `column` in which `runs`, if there are any, have no error."""
    reason = "the result directory has no run of this configuration"
    if runs:
        cause = runs[0].record["not_run"].get(column.test_set, "it was not evaluated")
        reason = f"{column.title}, as {cause}"
    return f"{NOT_RUN.capitalize()}: {reason}."
