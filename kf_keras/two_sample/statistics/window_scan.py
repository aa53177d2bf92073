"""Per-column tests of the row counts in windows of every width, and of location and spread."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from kf_keras.tables.schema import Columns
from kf_keras.two_sample.reference.dependence import DesignEffect
from kf_keras.two_sample.reference.weights import count_unique_values
from kf_keras.two_sample.statistics.bins import CategoryBins, RangeBins, concatenate_windows
from kf_keras.two_sample.statistics.evidence import (
    combine_deviances,
    compute_binomial_deviance,
    compute_prior_penalty,
)
from kf_keras.two_sample.statistics.finding import Finding
from kf_keras.two_sample.statistics.sample import EncodedSample, PoolWeights

_TREND_PRIOR_WEIGHTS = np.array([[0.1], [0.04]])  # Location and spread.
_CONSTRAINT_PRIOR_WEIGHT = 0.1
_DISTANCE_PRIOR_WEIGHT = 0.05  # Relative to all the table's columns together.
_DEFICIT_PRIOR_WEIGHT = 0.1  # Relative to an excess, as a deficit usually implies one elsewhere.
_MIN_WINDOW_CHI2 = 2.5  # Windows below this are negligible, and skip the slow logarithms.
_CACHE_BLOCK_ROWS = 2048
_DISTANCE_LABEL = "distance from the nearest centre"  # Part of the command's JSON output.


class BinCounts(NamedTuple):
    """The histograms of one sample and of its reference, over all c scanned columns.

    Attributes:
        data: The sample's row count, or sum of weights, in each bin, shape (n_bins,).
        reference: The reference's weight in each bin, shape (n_bins,).
        data_total: The sample's row count, or sum of weights.
        reference_total: The reference's total weight.
        expected: The expected value of `data_total`.
        constraint_penalties: With nuisances, |ν|² minus its mean under the null, for the fit to
            each column and then to the count, shape (c + 1,).
        compute_absorbed_fractions: With nuisances, maps window indices to the fraction of each
            window's variance that those fits absorb.
    """

    data: np.ndarray
    reference: np.ndarray
    data_total: float
    reference_total: float
    expected: float
    constraint_penalties: np.ndarray | None = None
    compute_absorbed_fractions: Callable[[np.ndarray], np.ndarray] | None = None


class WindowScan:
    """Tests the windows and the trends of c columns.

    The bins of all columns are concatenated, so the number of array operations for a sample does
    not depend on c.

    Args:
        columns: The table that provides the names and the categories of the d columns.
        pool_values: `EncodedRows.values` of the pool, shape (N, c).
        weights: The pool's weights.
        sample_size: The typical size of a sample. Larger samples get finer bins, and wider tables
            get coarser ones.
        sign_residuals: As in `FittedReference`.

    Attributes:
        bin_offsets: The index of each column's first bin, followed by n_bins, shape (c + 1,).
        pool_bin_indices: The bins of the pool's rows, shape (N, c).
        pool_histogram: The pool's weight in each bin, shape (n_bins,).
        window_columns: The column index of each window, shape (n_windows,).
    """

    def __init__(
        self,
        columns: Columns,
        pool_values: np.ndarray,
        weights: PoolWeights,
        sample_size: float,
        sign_residuals: np.ndarray | None,
    ) -> None:
        self._columns, self.weights = columns, weights
        relative_size = sample_size / 2000 / max(1, pool_values.shape[1] / 30)
        resolution = float(np.clip(np.cbrt(relative_size), 0.25, 4))
        self._column_bins: list[RangeBins | CategoryBins] = []
        for column, categories in zip(pool_values.T, (*columns.categories, None), strict=False):
            values, _, totals = count_unique_values(column, weights.values)
            self._column_bins.append(
                RangeBins(values, totals, resolution)
                if categories is None
                else CategoryBins(values, totals, categories)
            )
        self.bin_offsets = np.cumsum([0, *map(len, self._column_bins)])
        self.pool_bin_indices = self.find_bins(pool_values)
        self.pool_histogram = self._compute_histogram(self.pool_bin_indices, weights.values)
        column_histograms = np.split(self.pool_histogram, self.bin_offsets[1:-1])
        self._initialize_windows(column_histograms, sample_size)
        self._initialize_variances(column_histograms, sign_residuals)

    def _initialize_windows(self, column_histograms: list[np.ndarray], sample_size: float) -> None:
        column_windows = [
            bins.make_windows(histogram * (sample_size / self.weights.total))
            for bins, histogram in zip(self._column_bins, column_histograms, strict=True)
        ]
        window_counts = [len(windows.starts) for windows in column_windows]
        self._window_offsets = np.cumsum([0, *window_counts])
        self.window_columns = np.repeat(np.arange(len(window_counts)), window_counts)
        windows, offsets = (
            concatenate_windows(column_windows),
            self.bin_offsets[self.window_columns],
        )
        self._starts, self._stops = windows.starts + offsets, windows.stops + offsets
        self._window_penalties = compute_prior_penalty(windows.prior_weights)

        n_columns, column_weights = len(self._columns.categories), np.ones(len(self._column_bins))
        column_weights[n_columns:] = _DISTANCE_PRIOR_WEIGHT * n_columns
        self._column_penalties = compute_prior_penalty(column_weights / column_weights.sum())

    def _initialize_variances(
        self, column_histograms: list[np.ndarray], sign_residuals: np.ndarray | None
    ) -> None:
        weights, bin_indices = self.weights, self.pool_bin_indices
        squared_weights = self._compute_histogram(bin_indices, weights.values**2)
        if sign_residuals is not None:
            residuals = weights.total * sign_residuals
            squared_weights += self._compute_histogram(bin_indices, residuals**2)
        # In each window, unequal weights are equivalent to fewer rows of this weight (Kish).
        mean_weight = weights.values.mean()
        self._effective_weights = (self._count_in_windows(squared_weights) + mean_weight**2) / (
            self._count_in_windows(self.pool_histogram) + mean_weight
        )
        self._trend_scores = np.hstack(
            [
                bins.compute_trend_scores(histogram)
                for bins, histogram in zip(self._column_bins, column_histograms, strict=True)
            ]
        )
        squared_scores, total = self._trend_scores**2, weights.total
        self._data_variances = self._sum_by_column(squared_scores * self.pool_histogram) / total
        self._reference_variances = self._sum_by_column(squared_scores * squared_weights) / total**2

    def find_bins(self, values: np.ndarray, column_indices: Any = slice(None)) -> np.ndarray:
        """Find the bin of each value.

        Args:
            values: `EncodedRows.values`, shape (n, c).
            column_indices: The columns to bin, as a list or a slice.

        Returns:
            Indices into the concatenated bins, shape (n, n_selected_columns).
        """
        selected_columns = np.arange(len(self._column_bins))[column_indices]
        bin_indices = np.empty((len(values), len(selected_columns)), np.int32)
        for start in range(0, len(values), _CACHE_BLOCK_ROWS):
            block = slice(start, start + _CACHE_BLOCK_ROWS)
            columns = np.ascontiguousarray(values[block, column_indices].T)
            local_indices = [
                self._column_bins[index].find_bins(column)
                for index, column in zip(selected_columns, columns, strict=True)
            ]
            bin_indices[block] = np.transpose(local_indices) + self.bin_offsets[selected_columns]
        return bin_indices

    def _compute_histogram(self, bin_indices: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        repeated_weights = None if weights is None else np.repeat(weights, bin_indices.shape[1])
        return np.bincount(bin_indices.ravel(), repeated_weights, self.bin_offsets[-1])

    def compute_histograms(self, bin_indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Compute the histograms of n rows under j sets of weights.

        Args:
            bin_indices: The result of `find_bins`, shape (n, c).
            weights: The sets of row weights, shape (n, j).

        Returns:
            The weight in each bin, shape (j, n_bins).
        """
        row_offsets = np.arange(0, bin_indices.size + 1, bin_indices.shape[1])
        indicators = sparse.csc_array(
            (np.ones(bin_indices.size), bin_indices.ravel(), row_offsets),
            (self.bin_offsets[-1], len(bin_indices)),
        )
        return (indicators @ weights).T

    def sum_by_window(self, bin_values: np.ndarray) -> np.ndarray:
        """Sum `bin_values`, shape (..., n_bins), within each window, to shape (..., n_windows)."""
        cumulative = np.zeros((*bin_values.shape[:-1], bin_values.shape[-1] + 1))
        np.cumsum(bin_values, axis=-1, out=cumulative[..., 1:])
        return cumulative.take(self._stops, axis=-1) - cumulative.take(self._starts, axis=-1)

    def _count_in_windows(self, histogram: np.ndarray) -> np.ndarray:
        return self.sum_by_window(histogram).clip(min=0)

    def _sum_by_column(self, bin_values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(bin_values, self.bin_offsets[:-1], axis=-1)

    def count_bins(self, encoded: EncodedSample) -> BinCounts:
        """Return the histograms of a sample, and of the pool without the sample's excluded rows."""
        sample = encoded.sample
        removed_weights = sample.compute_removed_weights(self.weights.removable)
        removed_histogram = self._compute_histogram(encoded.excluded_bin_indices, removed_weights)
        data_weights = sample.data_weights
        return BinCounts(
            data=self._compute_histogram(encoded.bin_indices, data_weights),
            reference=self.pool_histogram - removed_histogram,
            data_total=len(encoded.bin_indices) if data_weights is None else data_weights.sum(),
            reference_total=self.weights.total - removed_weights.sum(),
            expected=sample.expected,
        )

    def compute_window_evidence(self, counts: BinCounts, design_effect: DesignEffect) -> np.ndarray:
        """Run a G-test on the 2 x 2 table of each window: data or reference, inside or outside.

        Args:
            counts: The histograms of a nonempty sample.
            design_effect: The sample's design effect.

        Returns:
            The penalized deviances, shape (n_windows,), with -inf for the negligible ones.
        """
        effective_weights = self._effective_weights * design_effect.reference
        data_inside = self._count_in_windows(counts.data) / design_effect.data
        data_total = counts.data_total / design_effect.data
        reference_inside = self._count_in_windows(counts.reference) / effective_weights
        reference_total = counts.reference_total / effective_weights
        total, total_inside = data_total + reference_total, data_inside + reference_inside
        probability = data_total / total
        excess = data_inside - probability * total_inside
        variance = probability * (1 - probability) * total_inside * (1 - total_inside / total)

        indices = np.flatnonzero(excess**2 > _MIN_WINDOW_CHI2 * variance + 0.25)
        data_inside, reference_inside = data_inside[indices], reference_inside[indices]
        data_outside = (data_total - data_inside).clip(min=0)
        reference_outside = (reference_total[indices] - reference_inside).clip(min=0)
        probability = probability[indices]
        deviances = compute_binomial_deviance(data_inside, reference_inside, probability)
        deviances += compute_binomial_deviance(data_outside, reference_outside, probability)
        if counts.compute_absorbed_fractions:
            # This approximates refitting the nuisances together with a signal in the window.
            deviances /= 1 - counts.compute_absorbed_fractions(indices)
        deficit_penalties = compute_prior_penalty(_DEFICIT_PRIOR_WEIGHT) * (excess[indices] < 0)
        evidence = np.full(len(excess), -np.inf)
        evidence[indices] = deviances - self._window_penalties[indices] - deficit_penalties
        return evidence

    def compute_column_evidence(self, counts: BinCounts, design_effect: DesignEffect) -> np.ndarray:
        """Combine the window, trend and nuisance constraint tests of each column.

        Args:
            counts: The histograms of a sample.
            design_effect: The sample's design effect.

        Returns:
            The evidence of each column, shape (c,). It is -inf for an empty sample.
        """
        if not counts.data_total:
            return np.full(len(self._column_bins), -np.inf)
        differences = counts.data / counts.data_total - counts.reference / counts.reference_total
        variances = self._data_variances * (design_effect.data / counts.data_total)
        variances += self._reference_variances * (
            design_effect.reference * self.weights.total / counts.reference_total
        )
        trend_chi2 = self._sum_by_column(self._trend_scores * differences) ** 2 / (
            variances + 1e-12
        )
        trend_evidence = trend_chi2 - compute_prior_penalty(_TREND_PRIOR_WEIGHTS)
        log_ratios = combine_deviances(trend_evidence, axis=0) / 2
        if counts.constraint_penalties is not None:
            prior_penalty = compute_prior_penalty(_CONSTRAINT_PRIOR_WEIGHT)
            constraint_evidence = counts.constraint_penalties[:-1] - prior_penalty
            log_ratios = np.logaddexp(log_ratios, constraint_evidence / 2)
        window_evidence = self.compute_window_evidence(counts, design_effect)
        indices = np.flatnonzero(window_evidence > -np.inf)
        np.logaddexp.at(log_ratios, self.window_columns[indices], window_evidence[indices] / 2)
        return 2 * log_ratios - self._column_penalties

    def describe_column(
        self, counts: BinCounts, window_evidence: np.ndarray, column_index: int
    ) -> Finding:
        """Describe the most significant window of one column.

        Args:
            counts: The histograms of a sample.
            window_evidence: The result of `compute_window_evidence`, shape (n_windows,).
            column_index: The column. Index d is the distance to the nearest center.

        Returns:
            The finding, without its p-value.
        """
        first_window, stop_window = self._window_offsets[column_index : column_index + 2]
        window = first_window + int(window_evidence[first_window:stop_window].argmax())
        start, stop = self._starts[window], self._stops[window]
        bins, offset = self._column_bins[column_index], self.bin_offsets[column_index]
        where, interval = bins.describe_window(start - offset, stop - offset)
        observed = round(counts.data[start:stop].sum())
        reference_weight = counts.reference[start:stop].sum()
        expected = max(0.0, float(counts.data_total * reference_weight / counts.reference_total))
        if column_index == len(self._columns.categories):
            return Finding(None, f"{_DISTANCE_LABEL} {where}", observed, expected)
        return Finding(self._columns.get_key(column_index), where, observed, expected, interval)
