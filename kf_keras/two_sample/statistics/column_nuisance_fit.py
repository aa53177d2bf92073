"""Separate fits of the nuisances to the histogram of each column, and to the row count."""

import functools

import numpy as np
from scipy import sparse

from kf_keras.two_sample.reference.segments import compute_jacobian, compute_segment_lengths
from kf_keras.two_sample.statistics.nuisance_fit import (
    NuisanceFitter,
    NuisanceSlopes,
    compute_count_terms,
)
from kf_keras.two_sample.statistics.sample import TestSample
from kf_keras.two_sample.statistics.window_scan import BinCounts, WindowScan

# A column's bins are merged into this many groups, since single bins would fit the pool's noise.
_N_BIN_GROUPS = 16
_MAX_ABSORBED_FRACTION = 0.7


class ColumnNuisanceFitter:
    """Shifts each column's reference histogram to the nuisance values that fit that column best.

    Args:
        scan: The scan that defines the bins.
        slopes: The slopes of the fraction of the pool in each bin.
        log_rate_slopes: The slopes of log(expected count), shape (k · n_segments,).
        effective_size: Kish's effective sample size of the pool.
    """

    def __init__(
        self,
        scan: WindowScan,
        slopes: NuisanceSlopes,
        log_rate_slopes: np.ndarray,
        effective_size: float,
    ) -> None:
        self._scan, self._slopes = scan, slopes
        self._log_rate_slopes, self._effective_size = log_rate_slopes, effective_size
        offsets = scan.bin_offsets
        fractions = scan.pool_histogram / scan.pool_histogram[: offsets[1]].sum()
        bin_columns = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        mid_ranks = np.cumsum(fractions) - fractions / 2 - bin_columns
        local_groups = (_N_BIN_GROUPS * mid_ranks).astype(int).clip(0, _N_BIN_GROUPS - 1)
        group_indices, n_bins = _N_BIN_GROUPS * bin_columns + local_groups, len(fractions)
        # The row count is an extra column, which uses only its first group.
        self._group_indicators = sparse.csr_array(
            (np.ones(n_bins), (group_indices, np.arange(n_bins))),
            (_N_BIN_GROUPS * len(offsets), n_bins),
        )
        self._group_fractions = self._sum_by_group(fractions)
        self._data_fitter = self._make_fitter(slopes.data)
        self._toy_fitter = self._make_fitter(slopes.toy)
        self._window_slopes = scan.sum_by_window(compute_jacobian(slopes.toy)).T
        self._window_fractions = scan.sum_by_window(fractions)

    def _sum_by_group(self, bin_values: np.ndarray) -> np.ndarray:
        """Sum `bin_values`, shape (n_bins, ...), to shape (c + 1, n_groups, ...)."""
        sums = self._group_indicators @ bin_values
        return sums.reshape(-1, _N_BIN_GROUPS, *bin_values.shape[1:])

    def _make_fitter(self, bin_slopes: np.ndarray) -> NuisanceFitter:
        group_slopes = self._sum_by_group(bin_slopes.T).mT.copy()
        group_slopes[-1, :, 0] = self._log_rate_slopes
        return NuisanceFitter(group_slopes)

    def _compute_absorbed_fractions(
        self,
        covariances: np.ndarray,
        variance_scale: float,
        data_total: float,
        window_indices: np.ndarray,
    ) -> np.ndarray:
        """Return the fraction of each window's variance that the fit to its column absorbs."""
        slopes, fractions = (
            self._window_slopes[window_indices],
            self._window_fractions[window_indices],
        )
        window_covariances = covariances[self._scan.window_columns[window_indices]]
        absorbed_variances = np.einsum("ij,ijk,ik->i", slopes, window_covariances, slopes)
        variances = variance_scale * (fractions * (1 - fractions) + 1 / data_total)
        return (absorbed_variances / variances).clip(max=_MAX_ABSORBED_FRACTION)

    def fit_counts(self, counts: BinCounts, sample: TestSample) -> BinCounts:
        """Fit the nuisances to each column and to the row count.

        Args:
            counts: The histograms of `sample` and of its nominal reference.
            sample: The sample, which provides the design effect and a toy's nuisance values.

        Returns:
            `counts` with the fitted reference, the fitted expected count and the nuisance fields.
        """
        data_total, design_effect = max(counts.data_total, 1e-9), sample.design_effect
        fractions = counts.reference / counts.reference_total
        fitter, slopes = self._data_fitter, self._slopes.data
        if sample.nuisance_values is not None:
            fitter, slopes = self._toy_fitter, self._slopes.toy
            removed_odds = self._scan.weights.total / counts.reference_total - 1
            excluded_shift = compute_segment_lengths(sample.nuisance_values) @ self._slopes.excluded
            fractions = fractions + removed_odds * excluded_shift
        variance_scale = (
            design_effect.data / data_total + design_effect.reference / self._effective_size
        )
        residuals = self._sum_by_group(counts.data / data_total - fractions)
        precisions = 1 / (variance_scale * (self._group_fractions + 1 / data_total))
        residuals[-1, 0], precisions[-1, 0] = compute_count_terms(
            data_total, sample.expected, design_effect.data
        )
        values, covariances = fitter.fit(residuals, precisions)

        lengths, offsets = compute_segment_lengths(values), self._scan.bin_offsets
        fractions = fractions + np.concatenate(
            [
                column_lengths @ slopes[:, start:stop]
                for column_lengths, start, stop in zip(lengths, offsets, offsets[1:], strict=False)
            ]
        )
        effective_dof = values.shape[1] - np.trace(covariances, axis1=1, axis2=2)
        return counts._replace(
            reference=fractions * counts.reference_total,
            expected=counts.expected * np.exp(lengths[-1] @ self._log_rate_slopes),
            constraint_penalties=np.sum(values**2, axis=1) - effective_dof,
            # Unlike a closure, a `partial` can be pickled with the result that holds it.
            compute_absorbed_fractions=functools.partial(
                self._compute_absorbed_fractions, covariances, variance_scale, data_total
            ),
        )
