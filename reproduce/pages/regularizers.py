"""The generated blocks of docs/results/regularizers.md."""

import functools
from collections import defaultdict

from reproduce.common.damping import is_undamped, read_distance_measurements
from reproduce.common.method import OUTDATED_LOSS_MARK
from reproduce.common.provenance import RESULTS, read_result
from reproduce.common.report import ReportTable, describe_result_hardware
from reproduce.regularizers import report
from reproduce.regularizers.study import Study
from reproduce.regularizers.tasks import TASK_PREFIXES

import numpy as np

from kf_keras import Comparison

_SCENARIO_TITLES = {"idle": "No effect (idle)", "planted": "Known gain (planted)"}
_TASK_PREFIXES_BY_GROUP = {"convolutional": ("cnn", "flat", "resnet"), "text": ("text",)}


@functools.cache
def load_study() -> Study:
    """Return the committed runs of the regularizer study."""
    return Study(RESULTS / "regularizers")


def _compute_relative_gain(comparison: Comparison, method: str) -> float:
    """Return the fraction of the baseline's mean error that `method` removes."""
    return 1 - comparison.scores(method).mean() / comparison.scores(comparison.baseline).mean()


def _describe_group_gains(group: str, task_prefixes: tuple[str, ...]) -> str:
    """Summarize KF's defaults and label smoothing, with the current KF loss where it was run."""
    study = load_study()
    comparisons = [
        comparison
        for task_name, comparison in study.comparisons.items()
        if task_name.startswith(task_prefixes)
    ]
    kf_methods = [
        "KF" if "KF" in comparison.runs else f"KF {OUTDATED_LOSS_MARK}"
        for comparison in comparisons
    ]
    kf_gains = list(map(_compute_relative_gain, comparisons, kf_methods))
    smoothing_gains = [
        _compute_relative_gain(comparison, "smoothing 0.1") for comparison in comparisons
    ]
    kf_summary, smoothing_summary = (
        f"{np.mean(gains):z.1%} (median {np.median(gains):z.1%})"
        for gains in (kf_gains, smoothing_gains)
    )
    seed_count = min(len(comparison.runs[comparison.baseline]) for comparison in comparisons)
    conditions = [f"{seed_count} paired seeds", study.describe_hardware(task_prefixes)]
    if outdated_count := len(kf_methods) - kf_methods.count("KF"):
        conditions.append(f"{outdated_count} of the tasks with an earlier revision of the KF loss")
    return (
        f"On {len(comparisons)} {group} tasks, the mean relative reduction of the error is "
        f"{kf_summary} with KF's defaults, and {smoothing_summary} with label smoothing "
        f"({'; '.join(conditions)}).\n"
    )


def describe_gains() -> str:
    """Return one paragraph for each group of tasks, with the gains of KF and label smoothing."""
    return "\n".join(_describe_group_gains(*item) for item in _TASK_PREFIXES_BY_GROUP.items())


def _make_damping_table() -> ReportTable:
    measurements_by_task = defaultdict(list)
    for measurement in read_distance_measurements().values():
        measurements_by_task[measurement.get("task", "")].append(measurement)
    header = ["Task", "Configurations", "Damped", "Minimum mean(D)", "Steps of seed 0, if undamped"]
    rows = []
    for task_name in sorted(measurements_by_task.keys() & load_study().comparisons.keys()):
        measurements = measurements_by_task[task_name]
        step_counts = [item["measured_steps"] for item in measurements if is_undamped(item)]
        step_range = sorted({min(step_counts), max(step_counts)}) if step_counts else []
        rows.append(
            [
                task_name,
                str(len(measurements)),
                str(len(measurements) - len(step_counts)),
                f"{min(item['min_mean_distance'] for item in measurements):.3g}",
                " to ".join(f"{step_count:,}" for step_count in step_range),
            ]
        )
    return ReportTable("", header, rows)


def _make_false_positive_table() -> ReportTable:
    result = read_result("compare/false_alarms")
    header = ["Scenario", "Trials", "Best of three has lower error", "Recommended", "Error change"]
    formats = (
        "{trials}",
        "{best_looks_better}",
        "{recommended}",
        "{mean_change:+.2f} ± {deviation:.2f}",
    )
    rows = [
        [title, *(entry_format.format(**result[scenario]) for entry_format in formats)]
        for scenario, title in _SCENARIO_TITLES.items()
    ]
    return ReportTable("", header, rows, [f"{describe_result_hardware(result)}."])


def make_blocks() -> dict[str, ReportTable | str]:
    """Return the content of each generated block of the page, by block name."""
    tables = {prefix: report.make_table(load_study(), prefix) for prefix in TASK_PREFIXES}
    return {
        **tables,
        "gains": describe_gains(),
        "damping": _make_damping_table(),
        "false-alarms": _make_false_positive_table(),
    }
