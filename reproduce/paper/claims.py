"""The paper's claims, tested with paired differences between stored runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from reproduce.common.report import NOT_RUN, ReportTable, compute_mean_interval
from reproduce.common.results import StoredRun
from reproduce.paper import table2, table4
from reproduce.paper.settings import PaperMethod
from reproduce.paper.tables import Column, PaperTable, RunsBySettings, select_runs

import numpy as np

UNDECIDED = "not decided"
_HEADER = ["Claim", "Difference", "Paper", "Mean, with 95% interval", "Pairs", "Verdict"]
_PUBLISHED_OVERHEAD_PERCENT = 1.5


class Metric(NamedTuple):
    """A quantity of one run. `get_value` returns `None` if the run does not have it."""

    title: str
    get_value: Callable[[StoredRun], float | None]


def _make_score_metric(title: str, name: str, subtracted_name: str = "") -> Metric:
    """Return the metric of the score `name`, minus the score `subtracted_name` if there is one."""

    def get_value(run: StoredRun) -> float | None:
        return run.scores[name] - run.scores.get(subtracted_name, 0) if name in run.scores else None

    return Metric(title, get_value)


def _make_distance_ratio_metric(title: str, layer: str) -> Metric:
    return Metric(title, lambda run: run.record["curves"][f"{layer}_distance_ratio"][-1])


class Claim(NamedTuple):
    """The statement that `metric` of `method`, minus that of `baseline`, is below `bound`.

    With `expects_increase`, the statement is that it is above `bound`.
    """

    text: str
    metric: Metric
    published: str
    table: PaperTable
    column: Column
    method: str
    baseline: str = "bn"
    expects_increase: bool = False
    bound: float = 0.0


_ORIGINAL, _AUGMENTED = ((table2.TABLE, column) for column in table2.TABLE.columns[:2])
_CIFAR10 = table4.TABLE, table4.TABLE.columns[1]
_TEST_ERROR = _make_score_metric("error, %", "test_error")
_TRAIN_ERROR = _make_score_metric("training error", "train_error")
_GENERALIZATION_GAP = _make_score_metric("test - training error", "test_error", "train_error")
_SHIFT_GAP = _make_score_metric("USPS - test error", "usps_error", "test_error")
_LAYER6_RATIO = _make_distance_ratio_metric("layer 6 distance ratio", "layer6")
_BLOCK4_RATIO = _make_distance_ratio_metric("block 4 distance ratio", "block4")
_LOWER_ERROR, _BETTER_SEPARATION = "Lower test error", "Classes better separated"
CLAIMS = [
    Claim(_LOWER_ERROR, _TEST_ERROR, "-0.195", *_ORIGINAL, "kf6"),
    Claim(_LOWER_ERROR, _TEST_ERROR, "-0.076", *_AUGMENTED, "kf6"),
    Claim(_LOWER_ERROR, _TEST_ERROR, "-0.15", *_CIFAR10, "kf"),
    Claim("Better than dropout", _TEST_ERROR, "-0.090", *_ORIGINAL, "kf6", baseline="do40"),
    Claim("Smaller generalization gap", _GENERALIZATION_GAP, "smaller", *_ORIGINAL, "kf36"),
    Claim("No loss of training accuracy", _TRAIN_ERROR, "0", *_ORIGINAL, "kf36", bound=0.05),
    Claim("Robust to shift", _SHIFT_GAP, "-0.034 on QMNIST", *_AUGMENTED, "kf6"),
    Claim(_BETTER_SEPARATION, _LAYER6_RATIO, "higher", *_ORIGINAL, "kf6", expects_increase=True),
    Claim(_BETTER_SEPARATION, _BLOCK4_RATIO, "higher", *_CIFAR10, "kf", expects_increase=True),
    Claim("Dropout does the opposite", _BLOCK4_RATIO, "lower", *_CIFAR10, "do"),
]


def get_verdict(
    interval: tuple[float, float] | None, bound: float = 0.0, expects_increase: bool = False
) -> str:
    """Return "holds" or "does not hold" if `interval` excludes `bound`, and else `UNDECIDED`."""
    if interval is None or interval[0] <= bound <= interval[1]:
        return UNDECIDED
    return "holds" if (interval[0] > bound) == expects_increase else "does not hold"


def compute_paired_differences(claim: Claim, recipe: RunsBySettings) -> list[float]:
    """Return the method's metric minus the baseline's, for each seed that both have.

    A seed determines the initial weights and the batches.
    """
    method_values, baseline_values = (
        {
            run.seed: value
            for run in select_runs(recipe, method_key, claim.column)
            if (value := claim.metric.get_value(run)) is not None and np.isfinite(value)
        }
        for method_key in (claim.method, claim.baseline)
    )
    seeds = sorted(method_values.keys() & baseline_values.keys())
    return [method_values[seed] - baseline_values[seed] for seed in seeds]


def summarize_differences(
    differences: Sequence[float], bound: float = 0.0, expects_increase: bool = False
) -> list[str]:
    """Return the mean with its interval, the count and the verdict of paired `differences`."""
    interval = compute_mean_interval(differences)
    limits = " ({:+.3f} to {:+.3f})".format(*interval) if interval else ""
    estimate = f"{np.mean(differences):+.3f}{limits}" if differences else NOT_RUN
    return [estimate, str(len(differences)), get_verdict(interval, bound, expects_increase)]


def _make_row(claim: Claim, recipe: RunsBySettings, differences: Sequence[float]) -> list[str]:
    titles = (claim.table.get_row_title(recipe, key) for key in (claim.method, claim.baseline))
    description = f"{' - '.join(titles)}; {claim.column.title}; {claim.metric.title}"
    summary = summarize_differences(differences, claim.bound, claim.expects_increase)
    return [claim.text, description, claim.published, *summary]


def _list_applicable_claims(table: PaperTable, method: PaperMethod, column: Column) -> list[Claim]:
    """Return the claims for one configuration. Only the paper's own keep their published value."""
    claims = {_LOWER_ERROR: Claim(_LOWER_ERROR, _TEST_ERROR, "", table, column, method.key)}
    for claim in CLAIMS:
        is_kf_claim = claim.method.startswith("kf")
        is_applicable = claim.method == method.key or (is_kf_claim and method.overrides)
        if is_applicable and claim.table.name == table.name:
            adapted = claim._replace(published="", table=table, column=column, method=method.key)
            claims.setdefault(claim.text, adapted)
            if table.published and (claim.method, claim.column) == (method.key, column):
                claims[claim.text] = claim
    return list(claims.values())


def make_paired_table(table: PaperTable, recipe: RunsBySettings) -> ReportTable:
    """Return the interval and verdict of each claim for which `recipe` has two paired seeds."""
    rows = [
        _make_row(claim, recipe, differences)
        for method_key, column, runs in table.iterate_trained(recipe)
        if method_key != "bn" and len(runs) > 1
        for claim in _list_applicable_claims(table, runs[0].settings.method, column)
        if len(differences := compute_paired_differences(claim, recipe)) > 1
    ]
    title = "Paired differences. A claim holds if the entire interval is on the claimed side."
    return ReportTable(title, _HEADER, rows)


def make_claims_table(recipes: Mapping[str, RunsBySettings]) -> ReportTable:
    """Return a row for each of `CLAIMS` whose table's name is a key of `recipes`."""
    rows = [
        _make_row(claim, recipe, compute_paired_differences(claim, recipe))
        for claim in CLAIMS
        if (recipe := recipes.get(claim.table.name))
    ]
    return ReportTable("", _HEADER, rows)


def make_overhead_row(timings: Mapping[str, Any]) -> list[str]:
    """Return the row for KF's step time, from the "contenders" that `gpu_training.py` stores."""
    ratios = np.divide(timings["kf6"]["rounds_ms"], timings["bn"]["rounds_ms"])
    return [
        f"{_PUBLISHED_OVERHEAD_PERCENT}% overhead",
        "BN+KF 6 - BN only; the paper's CNN on a GPU; step time, %",
        f"{_PUBLISHED_OVERHEAD_PERCENT:+}",
        *summarize_differences(list(100 * (ratios - 1)), bound=_PUBLISHED_OVERHEAD_PERCENT),
    ]
