"""The design effect of rows that are not independent draws: duplicates and autocorrelated rows.

Both give a sample more variance than its size implies, which would cause false discoveries. Rows
that are only discrete, or only sorted, must not be classified as dependent.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from kf_keras.tables.schema import compute_row_keys, find_unique_rows
from kf_keras.two_sample.reference.serial_dependence import (
    FALSE_POSITIVE_RATE,
    MIN_ROW_PAIRS,
    SerialDependence,
)

# A row that makes up a larger fraction of a sample is a point mass, not a duplicate.
_MAX_DUPLICATE_FRACTION = 0.02
# With few distinct rows, the fit's Hessian is also poorly estimated, which increases t further.
_DESIGN_EFFECT_MARGIN = 1.25
# With this many combinations of values for each row, rows are rarely equal by coincidence.
_MIN_COMBINATIONS_PER_ROW = 100


class DesignEffect(NamedTuple):
    """Kish's design effect: the number of rows that are equivalent to one independent row.

    Attributes:
        data: The design effect of the tested sample.
        reference: The design effect of the reference.
    """

    data: float = 1.0
    reference: float = 1.0

    def combine(self, size_ratio: float) -> float:
        """Return the design effect of the difference between the two samples.

        Args:
            size_ratio: The data's row count divided by the reference's.
        """
        return (self.data + size_ratio * self.reference) / (1 + size_ratio)


def _is_continuous(column: np.ndarray) -> bool:
    """Return whether the gaps between the distinct values vary like those of random points."""
    gaps = np.diff(np.unique(column[~np.isnan(column)]))
    if len(gaps) < MIN_ROW_PAIRS:
        return False
    smaller_gaps, larger_gaps = np.sort([gaps[1:], gaps[:-1]], axis=0)
    return bool(np.mean(larger_gaps > 3 * smaller_gaps) > 0.25)  # 0.5 for random points.


def _is_collision_unlikely(distinct_rows: np.ndarray) -> bool:
    """Return whether neither coincidence nor rounding would repeat any of `distinct_rows`.

    That holds if two columns are each nearly unique, or if the rows cover very few of the possible
    combinations of values.
    """
    n_rows = len(distinct_rows)
    column_counts = [np.unique(column, return_counts=True)[1] for column in distinct_rows.T]
    if sum(len(counts) > 0.9 * n_rows for counts in column_counts) > 1:
        return True
    entropy = sum(special.entr(counts / n_rows).sum() for counts in column_counts)
    return entropy > math.log(_MIN_COMBINATIONS_PER_ROW * n_rows)


def _match_rows(rows: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    """Return whether the key of each row, from `compute_row_keys`, is in `sorted_keys`."""
    if not len(sorted_keys):
        return np.zeros(len(rows), bool)
    query_keys = compute_row_keys(rows)
    return sorted_keys[sorted_keys.searchsorted(query_keys) % len(sorted_keys)] == query_keys


class DesignEffectEstimator:
    """Estimates the design effects of samples that are tested against one reference.

    Args:
        rows: The reference's rows, shape (N, d).
        weights: Their absolute weights, shape (N,).
        serial_dependence: The dependence in the order of `rows`.
    """

    def __init__(
        self, rows: np.ndarray, weights: np.ndarray, serial_dependence: SerialDependence
    ) -> None:
        first_indices, inverse = find_unique_rows(rows)
        distinct_rows, counts = rows[first_indices], np.bincount(inverse)
        normalized_weights = weights / weights.sum()
        self._serial_dependence = serial_dependence
        self._repeated_keys = np.sort(compute_row_keys(distinct_rows[counts > 1]))
        # The Good-Turing probability that two new rows are equal, and not in `_repeated_keys`.
        self._collision_probability = (2 * np.sum(counts == 2) + 6 * np.sum(counts == 3)) / len(
            rows
        ) ** 2

        totals = np.bincount(inverse, normalized_weights)
        is_rare = counts <= max(_MAX_DUPLICATE_FRACTION * len(rows), 1)
        self._duplicate_fraction = float(totals[is_rare & (counts > 1)].sum())
        self._reference_effect, self._rare_keys = 1.0, self._repeated_keys[:0]
        if self._duplicate_fraction and (
            any(map(_is_continuous, distinct_rows.T)) or _is_collision_unlikely(distinct_rows)
        ):
            merged_squares = np.where(
                is_rare, totals**2, np.bincount(inverse, normalized_weights**2)
            )
            variance_ratio = merged_squares.sum() / (normalized_weights @ normalized_weights)
            self._reference_effect += _DESIGN_EFFECT_MARGIN * float(variance_ratio - 1)
            self._rare_keys = np.sort(compute_row_keys(distinct_rows[is_rare]))

    def estimate_design_effect(self, rows: np.ndarray) -> tuple[DesignEffect, np.ndarray]:
        """Estimate the part of a sample's design effect that the toys do not reproduce.

        Args:
            rows: The sample, shape (n, d).

        Returns:
            The design effect, and the indices of the rows that remain after removing duplicates.
            Rows that repeat by coincidence are not removed.
        """
        first_indices, inverse = find_unique_rows(rows)
        duplicate_effect = self._estimate_duplicate_effect(
            rows[first_indices], np.bincount(inverse)
        )
        keep_indices = first_indices if duplicate_effect > 1 else np.arange(len(rows))
        serial_effect = 1.0
        if not (self._serial_dependence.is_autocorrelated or self._serial_dependence.is_sorted):
            serial_effect = SerialDependence.from_rows(rows[keep_indices]).autocorrelation_time
            # The autocorrelation time of a short series is underestimated.
            serial_effect *= 1 + 4 * math.sqrt((serial_effect - 1) / max(len(keep_indices), 1))
        data_effect = duplicate_effect * serial_effect
        return DesignEffect(data_effect, self._estimate_reference_effect(rows)), keep_indices

    def _estimate_reference_effect(self, rows: np.ndarray) -> float:
        """Return the design effect of the reference's repeated rows, or 1 if `rows` has them too.

        The values of a discrete distribution also occur in the data, whereas duplicates do not.
        """
        n_matches = _match_rows(rows, self._rare_keys).sum()
        has_few_matches = n_matches < self._duplicate_fraction * len(rows) / 2
        p_value = special.bdtr(n_matches, len(rows), min(self._duplicate_fraction, 1))
        return self._reference_effect if has_few_matches and p_value < FALSE_POSITIVE_RATE else 1.0

    def _estimate_duplicate_effect(self, distinct_rows: np.ndarray, counts: np.ndarray) -> float:
        """Return the design effect of a sample that has each of `distinct_rows` `counts` times."""
        n_rows = counts.sum()
        if n_rows <= len(counts):
            return 1.0
        new_counts = counts[~_match_rows(distinct_rows, self._repeated_keys)]
        # A row that is far more frequent than the others is an anomaly for the test to detect.
        max_count = min(
            max(_MAX_DUPLICATE_FRACTION * n_rows, 5 * np.median(counts)), max(n_rows / 10, 2)
        )
        new_counts = new_counts[new_counts <= max_count]
        n_pairs = np.sum(new_counts * (new_counts - 1)) // 2
        expected_pairs = self._collision_probability * n_rows**2 / 2
        if not n_pairs or special.pdtrc(n_pairs - 1, expected_pairs) > FALSE_POSITIVE_RATE:
            return 1.0
        return float(1 + 2 * n_pairs / n_rows) if _is_collision_unlikely(distinct_rows) else 1.0
