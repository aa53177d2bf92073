"""The result of a two-sample test: its significance, and where the samples differ."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kf_keras.kernels import Kernel
from kf_keras.solvers.matrix import NumpyMatrix
from kf_keras.tables.schema import Columns
from kf_keras.two_sample.nuisances import Pull
from kf_keras.two_sample.plotting import create_axes, draw_null, draw_ratio
from kf_keras.two_sample.reference.encoding import ClippedEncoder
from kf_keras.two_sample.reference.inputs import ReferenceInputs
from kf_keras.two_sample.significance import N_SCANS, ChiSquareFit, Null
from kf_keras.two_sample.statistics.column_statistics import TIE_FAMILY, WINDOW_FAMILY
from kf_keras.two_sample.statistics.evaluator import SampleStatistics
from kf_keras.two_sample.statistics.finding import Finding

_FINDING_LEVEL = 0.05
_MAX_PRINTED_FINDINGS = 3


class UnstableFitWarning(RuntimeWarning):
    """A density ratio fit diverged or did not converge. Its statistic counts as no evidence."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result:
    """The outcome of `NPLM.test`.

    Attributes:
        p_value: The fraction of the toys with at least as much evidence as the data, which counts
            as one of them. If the data exceeds every toy, it is extrapolated conservatively from
            their tail.
        z_score: Φ⁻¹(1 - `p_value`).
        z_error: The standard error of `z_score` from the tail fit, or 0 without extrapolation.
        is_lower_bound: Whether the data exceeds every toy and the tail fit cannot extrapolate
            further, so that the true Z may be higher. More toys raise the bound.
        empirical_p_value: The p-value without extrapolation.
        best: The index of the kernel with the strongest evidence. The scores and plots use it.
        is_joint: Whether the strongest evidence is that kernel's t, rather than a per-column test.
        null: The null distribution.
    """

    p_value: float
    z_score: float
    z_error: float
    is_lower_bound: bool
    empirical_p_value: float
    best: int
    is_joint: bool
    null: Null
    _statistics: SampleStatistics
    _data: Columns
    _data_points: np.ndarray
    _data_weights: np.ndarray | None
    _expected: float
    _is_poisson: bool
    _reference: ReferenceInputs
    _encoder: ClippedEncoder

    @cached_property
    def statistics(self) -> np.ndarray:
        """t for each kernel, shape (n_kernels,), with NaN where the fit was unstable."""
        return self._statistics.kernel_statistics

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        """The columns that differ at the 5% level and their regions, most significant first.

        The row count and the distance to the nearest center may be included, with `column=None`.
        """
        if self.null.scans is None:
            return ()
        columns = self._statistics.columns
        statistics = columns.single_column_statistics
        p_values = self._compute_column_p_values(statistics)
        min_p_values = p_values.min(axis=0)
        order = np.lexsort([-statistics.max(axis=0), min_p_values])
        column_indices = order[min_p_values[order] <= _FINDING_LEVEL].tolist()
        if not column_indices:
            return ()
        # A tie test is more specific than a window, so prefer it unless it is far weaker.
        is_significant = p_values <= _FINDING_LEVEL
        is_comparable = 2 * statistics[TIE_FAMILY] > statistics[WINDOW_FAMILY]
        uses_ties = is_significant[TIE_FAMILY] & (~is_significant[WINDOW_FAMILY] | is_comparable)
        entries = [
            (TIE_FAMILY if uses_ties[index] else WINDOW_FAMILY, index) for index in column_indices
        ]
        findings = columns.describe_entries(entries, self._data)
        return tuple(
            finding._replace(p_value=float(min_p_values[index]))
            for finding, index in zip(findings, column_indices, strict=True)
        )

    def _compute_column_p_values(self, statistics: np.ndarray) -> np.ndarray:
        """Return the p-value of each entry of `statistics` (2, d + 2) as the only evidence.

        Within a family, the entries below the first insignificant one are skipped and get 1.
        """
        p_values, zero_statistics = np.ones(statistics.shape), np.zeros(len(self.statistics))
        for family, family_statistics in enumerate(statistics):
            for index in np.argsort(-family_statistics):
                scans = family_statistics[index] * np.eye(N_SCANS)[family]
                p_values[family, index] = self.null.significance(zero_statistics, scans).p_value
                if p_values[family, index] > _FINDING_LEVEL:
                    break
        return p_values

    @property
    def moved(self) -> list[str | int]:
        """The names or indices of the columns in `findings`."""
        return [finding.column for finding in self.findings if finding.column is not None]

    @property
    def pulls(self) -> dict[str, Pull]:
        """The fit of each nuisance under the null, by name."""
        fit, variations = self._statistics.nuisance_fit, self._reference.variations
        if not (fit and variations):
            return {}
        pulls = map(Pull, fit.values.tolist(), np.sqrt(fit.covariance.diagonal()).tolist())
        return dict(zip(variations.names, pulls, strict=True))

    @property
    def inflation(self) -> float:
        """The design effect of duplicate, autocorrelated or weighted rows, which divides t."""
        return self._statistics.inflation

    @property
    def statistic(self) -> float:
        """t for the kernel `best`."""
        return float(self.statistics[self.best])

    @property
    def kernel(self) -> Kernel:
        """The kernel with the index `best`."""
        return self._statistics.kernel_fits[self.best].basis.kernel

    @property
    def chi2(self) -> ChiSquareFit:
        """The χ² fit to the toys for the kernel `best`."""
        return self.null.chi2[self.best]

    @property
    def is_stable(self) -> bool:
        """Whether the fit of every kernel converged and gave t ≥ 0."""
        return not np.isnan(self.statistics).any()

    @cached_property
    def scores(self) -> np.ndarray:
        """f at each data row, shape (n,). It is positive where the data is denser than expected."""
        return self._evaluate_points(self._data_points)

    def log_ratio(self, rows: Any) -> np.ndarray:
        """Evaluate the fitted log density ratio f of data to reference.

        Args:
            rows: A table of n rows with the reference's columns.

        Returns:
            f at each row, shape (n,).

        Raises:
            ValueError: `rows` does not match the reference's columns.
        """
        return self._evaluate_rows(self._reference.columns.align_table(rows, "rows").values)

    def _evaluate_rows(self, rows: np.ndarray) -> np.ndarray:
        return self._evaluate_points(self._encoder(rows))

    def _evaluate_points(self, points: np.ndarray) -> np.ndarray:
        fit = self._statistics.kernel_fits[self.best]
        return NumpyMatrix(points, fit.basis, np.float64).matmul(fit.coefficients[:, None])[:, 0]

    def __repr__(self) -> str:
        notes = [f"{len(self.null.statistics):,} toys"]
        if self.null.n_blocks < math.inf:
            notes.append("in blocks")
        if self.p_value < self.empirical_p_value:
            notes.append("fitted tail")
        if self.inflation > 1 and self._data_weights is None:
            notes.append(f"{self.inflation:.2f} dependent rows count as one")
        if not self.is_stable:
            notes.append("unstable fit")
        p_relation, z_relation = ("≤", "≥") if self.is_lower_bound else ("=", "=")
        prefix = f"t = {self.statistic:.1f} at {self._kernel_label}, " if self.is_joint else ""
        error = f" ± {self.z_error:.2f}" if self.z_error > 0 else ""
        lines = [
            f"{prefix}p {p_relation} {self.p_value:.2g}, Z {z_relation} {self.z_score:.2f}{error} "
            f"({', '.join(notes)})",
            *map(str, self.findings[:_MAX_PRINTED_FINDINGS]),
        ]
        if len(self.findings) > _MAX_PRINTED_FINDINGS:
            lines.append(f"and {len(self.findings) - _MAX_PRINTED_FINDINGS:,} more")
        if self.pulls:
            pulls = ", ".join(f"{name} {pull}" for name, pull in self.pulls.items())
            lines.append(f"pulls: {pulls}")
        return "\n  ".join(lines)

    @property
    def _kernel_label(self) -> str:
        sigma = self.kernel.sigma
        return f"σ = {sigma:.3g}" if isinstance(sigma, float) else f"kernel {self.best}"

    def plot_null(self, ax: Any = None) -> Any:
        """Plot the toys of the kernel `best`, their χ² fit and the observed t.

        Args:
            ax: The Matplotlib axes to draw on. `None` creates a figure.

        Returns:
            The axes.
        """
        ax = ax or create_axes()
        source = "this t" if self.is_joint else "single columns"
        draw_null(
            ax,
            self.null.statistics[:, self.best],
            dof=self.chi2.dof,
            statistic=self.statistic,
            xlabel=f"t at {self._kernel_label}",
            title=f"Z {'≥' if self.is_lower_bound else '='} {self.z_score:.2f}, from {source}",
        )
        return ax

    def plot_ratio(
        self, feature: int | str | Callable[[np.ndarray], Any] = 0, bins: Any = 25, ax: Any = None
    ) -> Any:
        """Plot the observed and the learned ratio of data to reference along one feature.

        With nuisances, the denominator is the fitted reference, and a band shows its uncertainty.

        Args:
            feature: A column's index or name, or a function from rows of shape (n, d) to values of
                shape (n,), such as an invariant mass.
            bins: The number of bins, or their edges.
            ax: The Matplotlib axes to draw on. `None` creates a figure.

        Returns:
            The axes.

        Raises:
            ValueError: `feature` is not a function or a column of the data.
        """
        ax = ax or create_axes()
        draw_ratio(
            ax,
            feature,
            bins,
            data=self._data,
            data_weights=self._data_weights,
            reference=self._reference,
            expected=self._expected,
            is_poisson=self._is_poisson,
            nuisance_fit=self._statistics.nuisance_fit,
            compute_log_ratio=self._evaluate_rows,
        )
        return ax
