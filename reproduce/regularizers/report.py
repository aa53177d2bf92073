"""The tables and the figure of the study."""

import math
from pathlib import Path

from reproduce.common import style
from reproduce.common.method import OUTDATED_LOSS_MARK
from reproduce.common.report import ReportTable
from reproduce.regularizers.study import Study

from matplotlib.figure import Figure

from kf_keras.comparison import Comparison

# The column title and the number of decimals of each score.
_SCORE_FORMATS = {
    "error": ("Error, %", 2),
    "log_loss": ("Log-loss", 3),
    "calibration": ("Calibration error, %", 1),
    "validation_error": ("Validation error, %", 2),
}
_MAX_PANEL_COLUMNS = 2
_OUTDATED_LOSS_NOTE = f"{OUTDATED_LOSS_MARK} Trained with an earlier revision of the KF loss."


def _format_score(comparison: Comparison, method: str, score_name: str, decimals: int) -> str:
    """Format the mean score of the unregularized method, or another's paired difference from it.

    An arrow marks a confidence interval that excludes 0.
    """
    if score_name not in comparison.runs[method][0].scores.values:
        return ""
    if method == comparison.baseline:
        return f"{comparison.scores(method, score_name).mean():.{decimals}f}"
    mean, lower, upper = comparison.difference(method, score_name)
    arrow = " ↓" if upper < 0 else " ↑" if lower > 0 else ""
    return f"{mean:+z.{decimals}f} ± {upper - mean:.{decimals}f}{arrow}"


def make_table(study: Study, task_prefix: str = "") -> ReportTable:
    """Tabulate the scores without a regularizer, and the difference that each method makes.

    Args:
        study: The stored runs.
        task_prefix: Selects the tasks whose names start with it.

    Returns:
        A table with one row per task and method.
    """
    header = ["Task", "Method", *(title for title, _ in _SCORE_FORMATS.values())]
    rows = []
    for task_name, comparison in study.comparisons.items():
        if not task_name.startswith(task_prefix):
            continue
        for method, runs in comparison.runs.items():
            task_label = f"{task_name} (n={len(runs)})" if method == comparison.baseline else ""
            entries = (
                _format_score(comparison, method, score_name, decimals)
                for score_name, (_, decimals) in _SCORE_FORMATS.items()
            )
            rows.append([task_label, method, *entries])
    notes = [f"{study.describe_hardware(task_prefix)}."]
    if any(OUTDATED_LOSS_MARK in method for _, method, *_ in rows):
        notes.insert(0, _OUTDATED_LOSS_NOTE)
    return ReportTable("", header, rows, notes)


def draw_panels(study: Study, path: Path, preset: str) -> None:
    """Save a figure with one panel per task.

    Args:
        study: The stored runs.
        path: The image file to write.
        preset: The name of the preset, for the caption.
    """
    panel_count = len(study.comparisons)
    column_count = min(panel_count, _MAX_PANEL_COLUMNS)
    row_count = math.ceil(panel_count / column_count)
    figure = Figure(figsize=(5 * column_count, 2.2 * row_count))
    for index, (task_name, comparison) in enumerate(study.comparisons.items(), start=1):
        comparison.plot(ax=figure.add_subplot(row_count, column_count, index)).set_title(task_name)
    caption = f"{study.describe_hardware()}."
    methods = (method for comparison in study.comparisons.values() for method in comparison.runs)
    if any(OUTDATED_LOSS_MARK in method for method in methods):
        caption += f"\n{_OUTDATED_LOSS_NOTE}"
    style.save_figure(figure, path, preset, caption)
