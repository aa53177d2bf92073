"""Detection of autocorrelation in the row order, as distinct from sorting or grouping."""

from typing import NamedTuple

import numpy as np
from scipy import special

FALSE_POSITIVE_RATE = 1e-4  # The probability of detecting dependence among independent rows.
MIN_ROW_PAIRS = 30

# These lags are long enough for a series to change, and too short for a trend to matter.
_LAGS = range(5, 13)
# The decay of the autocorrelation is measured at lags from n / 200 to n / 100 for n rows. A table
# of up to about 60 groups stays correlated at those lags.
_DECAY_LAG_DIVISOR = 200
_MAX_SEARCHED_VALUES = 1_000_000
_MIN_SEARCHED_ROWS, _MAX_SEARCHED_ROWS = 2000, 50_000


def _label_sort_groups(rows: np.ndarray) -> np.ndarray:
    """Label each run of rows that are equal in the table's sort keys. Unsorted rows get label 0."""
    increases, decreases = rows[1:] > rows[:-1], rows[1:] < rows[:-1]
    is_tied = np.ones(len(increases), bool)
    while len(keys := np.flatnonzero(increases[is_tied].any(0) != decreases[is_tied].any(0))):
        is_tied &= ~(increases[:, keys] | decreases[:, keys]).any(axis=1)
    return np.r_[0, np.cumsum(~is_tied)]


def _compute_average_ranks(column: np.ndarray) -> np.ndarray:
    """Return `scipy.stats.rankdata(column)`. Importing that module takes longer than a test."""
    _, inverse, counts = np.unique(column, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[inverse]


def _compute_rank_features(rows: np.ndarray, group_labels: np.ndarray) -> np.ndarray:
    """Return each column's ranks, and their distances from the median rank, which track variance.

    Each feature has mean 0 within each group and variance 1. Constant features are dropped.
    """
    ranks = np.apply_along_axis(_compute_average_ranks, 0, rows)
    features = np.c_[ranks, np.abs(ranks - (len(ranks) + 1) / 2)]
    group_starts = np.flatnonzero(np.diff(group_labels, prepend=-1))
    group_means = np.add.reduceat(features, group_starts) / np.bincount(group_labels)[:, None]
    features -= group_means[group_labels]
    features = features[:, features.any(axis=0)]
    return features / features.std(axis=0)


def _compute_autocorrelations(series: np.ndarray) -> np.ndarray:
    """Return the autocorrelation of each centered column of `series` at lags 0 to n - 1."""
    from scipy import fft  # Slow to import, and needed only if autocorrelation is suspected.

    fft_length = fft.next_fast_len(2 * len(series))
    power = np.abs(fft.rfft(series, fft_length, axis=0)) ** 2
    covariances = fft.irfft(power, fft_length, axis=0)[: len(series)]
    return covariances / covariances[0]


class SerialDependence(NamedTuple):
    """The dependence that the order of a table's rows shows.

    Attributes:
        autocorrelation_time: The largest integrated autocorrelation time of any column, in rows,
            or 1 if the rows are not autocorrelated.
        is_sorted: Whether the rows are sorted or grouped, by a column or by another quantity.
    """

    autocorrelation_time: float
    is_sorted: bool

    @property
    def is_autocorrelated(self) -> bool:
        """Whether the rows form an autocorrelated series."""
        return self.autocorrelation_time > 1

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> "SerialDependence":
        """Test the leading rows of a table for autocorrelation.

        In a series, a row is closer to the next row than to one a few rows later. Sorting by
        another quantity makes long ranges of rows similar, but leaves each range in random order.

        Args:
            rows: The table, shape (n, d). Missing values rank last.

        Returns:
            The estimated dependence.
        """
        n_searched = _MAX_SEARCHED_VALUES // rows.shape[1]
        rows = rows[: np.clip(n_searched, _MIN_SEARCHED_ROWS, _MAX_SEARCHED_ROWS)]
        max_lag = _LAGS[-1]
        if len(rows) < max_lag + MIN_ROW_PAIRS:
            return cls(1.0, False)
        rows = np.nan_to_num(rows, nan=np.inf, posinf=np.inf)
        group_labels = _label_sort_groups(rows)
        start_indices = np.flatnonzero(group_labels[:-max_lag] == group_labels[max_lag:])
        features = _compute_rank_features(rows, group_labels)
        if len(start_indices) < MIN_ROW_PAIRS or not features.size:
            return cls(1.0, True)
        z_threshold = -special.ndtri(FALSE_POSITIVE_RATE / (2 * features.shape[1]))

        def has_positive_mean(terms: np.ndarray) -> np.ndarray:
            return terms.sum(axis=0) > z_threshold * np.sqrt(np.einsum("ij,ij->j", terms, terms))

        start_features = features[start_indices]
        next_distances = (start_features - features[start_indices + 1]) ** 2
        lag_distances = [(start_features - features[start_indices + lag]) ** 2 for lag in _LAGS]
        # The mean increase detects weak autocorrelation. The sign of the increase detects slow
        # autocorrelation, where all steps are small.
        mean_increases = sum(lag_distances) / len(lag_distances) - next_distances
        increase_signs = np.sign(lag_distances[0] - next_distances)
        is_series = has_positive_mean(mean_increases) | has_positive_mean(increase_signs)
        lagged_sums = sum(features[start_indices + lag] for lag in range(1, max_lag + 1))
        is_candidate = is_series | has_positive_mean(start_features * lagged_sums)
        if not is_candidate.any():
            is_sorted = group_labels[-1] or has_positive_mean(features[1:] * features[:-1]).any()
            return cls(1.0, bool(is_sorted))

        correlations = _compute_autocorrelations(features[:, is_candidate])[1:]
        # Distinguish a slow, noisy series from grouped rows by the decay of the autocorrelation.
        decay_lag = max(len(rows) // _DECAY_LAG_DIVISOR, max_lag)
        late_correlation = correlations[decay_lag : 2 * decay_lag].mean()
        has_decayed = late_correlation < 0.55 * correlations[:max_lag].mean()
        is_confirmed = is_series[is_candidate] | (has_decayed & (decay_lag > max_lag))
        correlations = correlations[:, is_confirmed]
        if not correlations.size:
            return cls(1.0, True)
        is_initial_positive = np.logical_and.accumulate(correlations > 0, axis=0)
        return cls(float(1 + 2 * (correlations * is_initial_positive).sum(axis=0).max()), False)
