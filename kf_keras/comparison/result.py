"""The result of `compare`: paired differences, confidence intervals and a recommendation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import stats

from kf_keras.comparison.runner import Run

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

CONFIDENCE_LEVEL = 0.9
"""The simultaneous coverage of all intervals.

If no method is better than the baseline, one is recommended with a probability of at most 5%.
"""

# The color and the marker of each verdict in a plot.
_VERDICT_STYLES = {
    "better": ("#0072B2", "D"),
    "worse": ("#D55E00", "s"),
    "not significant": ("dimgray", "o"),
    "diverged": ("#D55E00", "X"),
}


class Difference(NamedTuple):
    """A method's mean score minus the baseline's, with its confidence interval."""

    mean: float
    low: float
    high: float


def compute_interval_half_width(values: np.ndarray, tail_probability: float) -> float:
    """Compute the half-width of Student's t confidence interval for a mean.

    Args:
        values: The sample (n,), with n ≥ 2.
        tail_probability: The probability that the interval excludes on each side.

    Returns:
        The distance from the sample mean to either bound.
    """
    quantile = stats.t.isf(tail_probability, len(values) - 1)
    return float(quantile * np.std(values, ddof=1) / len(values) ** 0.5)


def _estimate_row_sampling_variance(differences: np.ndarray) -> float:
    """Estimate the variance of the mean of `differences` (seeds, rows) that is due to the rows.

    This component comes from sampling the validation set, so more seeds do not reduce it.
    """
    seed_count, row_count = differences.shape
    centered_differences = differences - differences.mean(axis=1, keepdims=True)
    between_row_variance = np.var(centered_differences.mean(axis=0), ddof=1)
    within_row_variance = np.var(centered_differences, axis=0, ddof=1).sum() / (row_count - 1)
    return max(between_row_variance - within_row_variance / seed_count, 0.0) / row_count


class Comparison:
    """The result of `compare`. Printing it shows a table of scores and the recommendation.

    Args:
        runs: The runs of each method by name, all in the same order of seeds. The first method is
            the baseline.
        metric: The name of the score that determines the recommendation. By default, the first.
        notes: Sentences that are printed below the table.

    Attributes:
        runs: The runs of each method by name.
        metric: The name of the score that determines the recommendation.
    """

    def __init__(
        self,
        runs: Mapping[str, Sequence[Run]],
        metric: str | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        self.runs, self.notes = runs, notes
        self.baseline, *self.methods = runs
        self._first_scores = runs[self.baseline][0].scores
        self.metric = metric or next(iter(self._first_scores.values))

    def scores(self, name: str, metric: str | None = None) -> np.ndarray:
        """Return a method's score for each seed.

        Args:
            name: The name of the method.
            metric: The name of the score. By default, `self.metric`.

        Returns:
            An array (seeds,).

        Raises:
            KeyError: `name` or `metric` is unknown.
        """
        return np.array([run.scores.values[metric or self.metric] for run in self.runs[name]])

    def _compute_paired_differences(self, name: str, metric: str | None) -> np.ndarray:
        return self.scores(name, metric) - self.scores(self.baseline, metric)

    def difference(self, name: str, metric: str | None = None) -> Difference:
        """Estimate a method's mean score minus the baseline's, with a confidence interval.

        The interval includes the variance over seeds and, if the runs have `row_values` for the
        score, the sampling variance of the validation set. It is Bonferroni-corrected for the
        number of methods.

        Args:
            name: The name of the method.
            metric: The name of the score. By default, `self.metric`.

        Returns:
            The named tuple (mean, low, high), which is NaN if a run diverged.

        Raises:
            KeyError: `name` or `metric` is unknown.
        """
        metric = metric or self.metric
        differences = self._compute_paired_differences(name, metric)
        mean = float(differences.mean())
        if len(differences) < 2:
            return Difference(mean, -np.inf, np.inf)
        tail_probability = (1 - CONFIDENCE_LEVEL) / 2 / len(self.methods)
        half_width = compute_interval_half_width(differences, tail_probability)
        runs = [*self.runs[name], *self.runs[self.baseline]]
        if all(len(run.scores.row_values.get(metric, ())) > 1 for run in runs):
            row_scores = np.array([run.scores.row_values[metric] for run in runs])
            method_scores, baseline_scores = np.split(row_scores, 2)
            row_variance = _estimate_row_sampling_variance(method_scores - baseline_scores)
            quantile = stats.t.isf(tail_probability, row_scores.shape[1] - 1)
            half_width = np.hypot(half_width, quantile * row_variance**0.5)
        return Difference(*(float(mean + sign * half_width) for sign in (0, -1, 1)))

    def get_verdict(self, name: str, metric: str | None = None) -> str:
        """Return how a method compares with the baseline, given the direction of the score.

        Args:
            name: The name of the method.
            metric: The name of the score. By default, `self.metric`.

        Returns:
            "better" or "worse" if the interval of `difference` excludes 0, "diverged" if a score
            is not finite, and otherwise "not significant".

        Raises:
            KeyError: `name` or `metric` is unknown.
        """
        mean, low, high = self._estimate_gain(name, metric)
        if not np.isfinite(mean):
            return "diverged"
        return "better" if low > 0 else "worse" if high < 0 else "not significant"

    def _is_maximized(self, metric: str | None = None) -> bool:
        return (metric or self.metric) in self._first_scores.maximized_names

    def _estimate_gain(self, name: str, metric: str | None = None) -> Difference:
        """Return `difference`, with the sign for which a positive value is an improvement."""
        mean, low, high = difference = self.difference(name, metric)
        return difference if self._is_maximized(metric) else Difference(-mean, -high, -low)

    def cost(self, name: str) -> float:
        """Return a method's training time relative to the baseline's.

        Args:
            name: The name of the method.

        Returns:
            The median ratio over the seeds. The first seed, and the first after resuming, include
            compilation, so they are excluded unless there is no other.

        Raises:
            KeyError: `name` is unknown.
        """
        run_pairs = list(zip(self.runs[name], self.runs[self.baseline], strict=True))
        warm_pairs = [
            pair for pair in run_pairs[1:] if not any(run.includes_compilation for run in pair)
        ]
        ratios = [run.seconds / baseline.seconds for run, baseline in warm_pairs or run_pairs]
        return float(np.median(ratios))

    @property
    def recommended(self) -> str | None:
        """The name of the best method that is significantly better than the baseline, or `None`."""
        better_methods = [name for name in self.methods if self.get_verdict(name) == "better"]
        return max(better_methods, key=lambda name: self._estimate_gain(name).mean, default=None)

    def to_dataframe(self) -> "pd.DataFrame":
        """Return the table, with one row for each method and score.

        Returns:
            A pandas data frame with the columns "method", "score", "unit", "mean", "difference",
            "low", "high", "verdict", "relative_time" and "seed_count". The baseline has no
            difference, interval or verdict.
        """
        import pandas as pd  # The import is slow, and most comparisons are only printed.

        rows = []
        for metric in self._list_score_names():
            for name in self.runs:
                is_baseline = name == self.baseline
                mean, low, high = [np.nan] * 3 if is_baseline else self.difference(name, metric)
                rows.append(
                    {
                        "method": name,
                        "score": metric,
                        "unit": self._first_scores.units.get(metric),
                        "mean": self.scores(name, metric).mean(),
                        "difference": mean,
                        "low": low,
                        "high": high,
                        "verdict": None if is_baseline else self.get_verdict(name, metric),
                        "relative_time": self.cost(name),
                        "seed_count": len(self.runs[name]),
                    }
                )
        return pd.DataFrame(rows)

    def to_csv(self, path: str | Path) -> None:
        """Write the table of `to_dataframe` to the CSV file `path`."""
        self.to_dataframe().to_csv(path, index=False)

    def _list_score_names(self) -> list[str]:
        return list(dict.fromkeys([self.metric, *self._first_scores.values]))

    def _get_difference_unit(self, metric: str | None = None) -> str:
        unit = self._first_scores.units.get(metric or self.metric, "")
        return "percentage points" if unit == "%" else unit

    def _format_amount(self, amount: float) -> str:
        return f"{amount:.3g} {self._get_difference_unit()}".rstrip()

    def _format_change(self, name: str) -> str:
        """Describe the significant difference that the method `name` makes."""
        mean, *bounds = self.difference(name)
        smallest, largest = sorted(map(abs, bounds))
        return (
            f"it {'raises' if mean > 0 else 'lowers'} {self.metric} by "
            f"{self._format_amount(abs(mean))} ({smallest:.3g} to {largest:.3g})."
        )

    def _format_recommendation(self) -> str:
        if name := self.recommended:
            return f"Use '{name}': {self._format_change(name)}"
        verb = "raises" if self._is_maximized() else "lowers"
        message = f"No method {verb} {self.metric} significantly: keep '{self.baseline}'."
        gain_bounds = [self._estimate_gain(name).high for name in self.methods]
        if (max_gain := max((gain for gain in gain_bounds if gain > 0), default=0)) > 0:
            message += (
                f" The intervals allow an improvement of up to {self._format_amount(max_gain)}; "
                "more seeds or validation rows would narrow them."
            )
        return message

    def _format_table(self) -> list[str]:
        metrics, units = self._list_score_names(), self._first_scores.units
        titles = [f"{name} ({units[name]})" if name in units else name for name in metrics]
        rows = [["", titles[0], "difference (interval)", "verdict", *titles[1:], "time"]]
        for name in self.runs:
            means = [f"{self.scores(name, metric).mean():.4g}" for metric in metrics]
            mean, low, high = self.difference(name)
            difference = f"{mean:+z.3g} ({low:+z.3g} to {high:+z.3g})" if np.isfinite(mean) else ""
            columns = ["", ""] if name == self.baseline else [difference, self.get_verdict(name)]
            rows.append([name, means[0], *columns, *means[1:], f"{self.cost(name):.2f}x"])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]

    def __repr__(self) -> str:
        footnote = (
            f"Means of {len(self.runs[self.baseline])} paired seeds, with simultaneous "
            f"{CONFIDENCE_LEVEL:.0%} confidence intervals. "
            f"{'Higher' if self._is_maximized() else 'Lower'} {self.metric} is better."
        )
        worse_methods = [
            f"'{name}' is significantly worse than '{self.baseline}': {self._format_change(name)}"
            for name in self.methods
            if self.get_verdict(name) == "worse"
        ]
        lines = [*self._format_table(), footnote, *self.notes, *worse_methods]
        return "\n".join([*lines, self._format_recommendation()])

    def plot(self, metric: str | None = None, ax: "Axes | None" = None) -> "Axes":
        """Plot each method's differences from the baseline, with their mean and its interval.

        A method that is significantly better or worse, or that diverged, is labeled and colored.

        Args:
            metric: The name of the score. By default, `self.metric`.
            ax: The Matplotlib axes to draw on. By default, those of a new figure.

        Returns:
            The axes.

        Raises:
            KeyError: `metric` is unknown.
        """
        if ax is None:
            from matplotlib import pyplot

            figure_size = 6, 1.2 + 0.4 * len(self.methods)
            ax = pyplot.subplots(figsize=figure_size, layout="constrained")[1]
        ax.axvline(0, color="black", linewidth=0.7)
        for row, name in enumerate(self.methods):
            differences = self._compute_paired_differences(name, metric)
            mean, _, high = self.difference(name, metric)
            verdict = self.get_verdict(name, metric)
            color, marker = _VERDICT_STYLES[verdict]
            ax.plot(differences, np.full(len(differences), row), "|", color="gray", markersize=11)
            ax.errorbar(mean, row, xerr=high - mean, fmt=marker, color=color)
            if verdict != "not significant":
                transform = ax.get_yaxis_transform()
                ax.text(1.02, row, verdict, color=color, va="center", transform=transform)
        ax.set_yticks(range(len(self.methods)), self.methods, parse_math=False)
        ax.set_ylim(len(self.methods) - 0.5, -0.5)
        direction = f"{'higher' if self._is_maximized(metric) else 'lower'} is better"
        details = ", ".join(filter(None, [self._get_difference_unit(metric), direction]))
        label = f"{metric or self.metric}, minus that of {self.baseline}\n({details})"
        ax.set_xlabel(label, parse_math=False)
        return ax
