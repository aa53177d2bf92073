"""Encoding of a table's rows as points, which are the inputs of the kernels.

The encoding's parameters are estimated on the centers alone, which keeps toys and data
exchangeable.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from kf_keras.solvers.nearest import NearestNeighborIndex
from kf_keras.tables.schema import find_unique_rows
from kf_keras.two_sample.reference.inputs import ReferenceInputs
from kf_keras.two_sample.reference.weights import count_unique_values

MAX_ABS_VALUE = 1e100  # Its square does not overflow float64.

_KNOT_QUANTILES = np.r_[0, ndtr(np.linspace(-2.5, 2.5, 11)), 1]
_LINEAR_RANGE_SIGMAS = 4  # Beyond this many standard deviations, standardization is logarithmic.
# The distances of the outer knots from the extreme centers, in units of the centers' range. Each
# outer knot adds two standard deviations to the standardized value.
_OUTER_KNOT_OFFSETS = np.array([0.4, 2, 50])
_MAX_ONE_HOT_CATEGORIES = 32


def _compute_standardization_knots(
    values: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the inputs and outputs at the knots of a robust piecewise-linear standardization.

    `values` are a column's distinct values in ascending order, and `weights` their total weights.
    The map compresses outliers. Its slope is at least half that of the map to normal scores, so a
    placeholder such as -999 cannot collapse the other values to a point.
    """
    if not len(values):
        return np.zeros(1), np.zeros(1)
    probabilities = weights / weights.sum()
    cdf = np.cumsum(probabilities)
    knot_indices = np.unique(cdf[:-1].searchsorted(_KNOT_QUANTILES))
    low, median, high = values[cdf[:-1].searchsorted([0.01, 0.5, 0.99])]
    knots, scores = values[knot_indices], np.zeros(len(knot_indices))
    if len(knots) > 1:
        winsorized = values.clip(low, high) - median
        spread = np.sqrt(probabilities @ (winsorized - probabilities @ winsorized) ** 2)
        spread = spread or np.ptp(knots) / _LINEAR_RANGE_SIGMAS
        z_scores = (knots - median) / spread
        asinh_scores = _LINEAR_RANGE_SIGMAS * np.arcsinh(z_scores / _LINEAR_RANGE_SIGMAS)
        normal_scores = ndtri((cdf - probabilities / 2)[knot_indices].clip(1e-4, 0.9999))
        scores[1:] = np.cumsum(np.maximum(np.diff(asinh_scores), np.diff(normal_scores) / 2))
        scores -= np.interp(median, knots, scores)
    offsets = _OUTER_KNOT_OFFSETS * max(np.ptp(knots), 1e-12 * abs(knots[0]), 1 / MAX_ABS_VALUE)
    score_offsets = np.arange(1, len(offsets) + 1) * _LINEAR_RANGE_SIGMAS / 2
    return (
        np.r_[knots[0] - offsets[::-1], knots, knots[-1] + offsets],
        np.r_[scores[0] - score_offsets[::-1], scores, scores[-1] + score_offsets],
    )


class RowEncoder:
    """Encodes rows as scaled numbers, missing-value indicators and one-hot frequent categories.

    Args:
        inputs: The reference. Each column with a missing value in it gets an indicator.
        center_indices: The reference rows from which the parameters are estimated, shape (m,).
        scale: The divisor of each column, shape (d,). `None` selects a robust piecewise-linear
            standardization.
    """

    def __init__(
        self, inputs: ReferenceInputs, center_indices: np.ndarray, scale: np.ndarray | None
    ) -> None:
        rows = inputs.rows[center_indices].clip(-MAX_ABS_VALUE, MAX_ABS_VALUE)
        weights = inputs.absolute_weights[center_indices]
        is_numeric = np.array([categories is None for categories in inputs.columns.categories])
        self._numeric_columns, self._scale = np.flatnonzero(is_numeric), scale
        self._indicator_columns = np.flatnonzero(np.isnan(inputs.rows).any(axis=0))
        self._knots, self._fill_values, self._category_codes = [], [], []
        for index, column in enumerate(rows.T):
            values, _, totals = count_unique_values(column, weights)
            if not is_numeric[index]:
                frequent_indices = np.argsort(-totals, kind="stable")[:_MAX_ONE_HOT_CATEGORIES]
                self._category_codes.append((index, values[frequent_indices]))
            elif scale is None:
                self._knots.append(_compute_standardization_knots(values, totals))
            else:
                median_index = np.cumsum(totals).searchsorted(totals.sum() / 2)
                median = values[median_index] / scale[index] if len(values) else 0.0
                self._fill_values.append(median)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Encode `rows`, shape (n, d), as points, shape (n, p). NaN becomes the median."""
        if self._scale is None:
            columns, fill_values = rows.T[self._numeric_columns], np.zeros(1)
            for column, knots in zip(columns, self._knots, strict=True):
                column[:] = np.interp(column, *knots)
            numbers = columns.T
        else:
            scale, fill_values = self._scale[self._numeric_columns], np.array(self._fill_values)
            limits = MAX_ABS_VALUE * scale
            numbers = rows.take(self._numeric_columns, axis=1).clip(-limits, limits) / scale
        np.copyto(numbers, fill_values, where=np.isnan(numbers))
        one_hot_blocks = (rows[:, [index]] == codes for index, codes in self._category_codes)
        return np.ascontiguousarray(
            np.hstack([numbers, np.isnan(rows[:, self._indicator_columns]), *one_hot_blocks])
        )


def _compute_row_norms(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))


class CenterAssignment(NamedTuple):
    """The result of a nearest-center search.

    Attributes:
        points: The query points, shape (n, p).
        nearest_indices: The index of each point's nearest distinct center, shape (n,).
        second_distances: Each point's distance to its second nearest center, shape (n,).
    """

    points: np.ndarray
    nearest_indices: np.ndarray
    second_distances: np.ndarray


class ClippedEncoder:
    """Encodes rows, and clips the distance of each point to its nearest center.

    Every kernel vanishes far from the centers, so without clipping the most extreme rows would not
    contribute to the statistic.

    Args:
        encode_rows: Maps rows, shape (n, d), to points, shape (n, p).
        center_rows: The centers in the user's units, shape (m, d).
        max_center_distance: The distance at which points are clipped. It may be infinite.

    Attributes:
        centers: The encoded centers, shape (m, p).
        origin: The coordinate-wise median of `centers`, shape (p,).
    """

    def __init__(
        self,
        encode_rows: Callable[[np.ndarray], np.ndarray],
        center_rows: np.ndarray,
        max_center_distance: float,
    ) -> None:
        self._encode_rows, self._max_center_distance = encode_rows, max_center_distance
        self.centers = encode_rows(center_rows)
        self.origin = np.median(self.centers, axis=0)
        self._distinct_centers = self.centers[find_unique_rows(self.centers)[0]]
        self._neighbor_index = NearestNeighborIndex(self._distinct_centers - self.origin)
        (self._central_center,) = self._find_nearest_centers(self.origin[None])

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Encode `rows`, shape (n, d), as clipped points, shape (n, p)."""
        points, max_distance = self._encode_rows(rows), self._max_center_distance
        # Nearly all points are within `max_distance` of the central center, and need no search.
        candidates = np.flatnonzero(
            _compute_row_norms(points - self._central_center) > max_distance
        )
        nearest_centers = self._find_nearest_centers(points[candidates])
        offsets = points[candidates] - nearest_centers
        distances = _compute_row_norms(offsets)
        is_far = distances > max_distance
        factors = max_distance / distances[is_far, None]
        points[candidates[is_far]] = nearest_centers[is_far] + factors * offsets[is_far]
        return points

    def find_nearest_indices(self, points: np.ndarray, rank: int = 1) -> np.ndarray:
        """Search the distinct centers.

        Args:
            points: The query points, shape (n, p).
            rank: 1 for the nearest center, or 2 for the second nearest.

        Returns:
            Indices into the distinct centers, shape (n,).
        """
        return self._neighbor_index(points - self.origin, rank)

    def _find_nearest_centers(self, points: np.ndarray, rank: int = 1) -> np.ndarray:
        return self._distinct_centers[self.find_nearest_indices(points, rank)]

    def _compute_second_distances(self, points: np.ndarray) -> np.ndarray:
        return _compute_row_norms(points - self._find_nearest_centers(points, rank=2))

    def compute_center_distances(self, points: np.ndarray) -> np.ndarray:
        """Compute the distance of each point to the nearest center that differs from it.

        Skipping an identical center makes rows copied from the reference, which may be centers,
        comparable with new rows.

        Args:
            points: The encoded rows, shape (n, p).

        Returns:
            The distances, shape (n,).
        """
        distances = _compute_row_norms(points - self._find_nearest_centers(points))
        zero_indices = np.flatnonzero(distances == 0)
        distances[zero_indices] = self._compute_second_distances(points[zero_indices])
        return distances

    def assign_centers(self, points: np.ndarray) -> CenterAssignment:
        """Return the assignment of `points`, shape (n, p), that `update_center_distances` takes."""
        second_distances = self._compute_second_distances(points)
        return CenterAssignment(points, self.find_nearest_indices(points), second_distances)

    def update_center_distances(self, points: np.ndarray, previous: CenterAssignment) -> np.ndarray:
        """Compute `compute_center_distances(points)`, searching only where the center may change.

        Args:
            points: The points after a shift, shape (n, p).
            previous: The assignment of the same points before the shift.

        Returns:
            The distances, shape (n,).
        """
        distances = _compute_row_norms(points - self._distinct_centers[previous.nearest_indices])
        # By the triangle inequality, no other center is nearer than this bound.
        lower_bounds = previous.second_distances - _compute_row_norms(points - previous.points)
        stale_indices = np.flatnonzero((distances >= lower_bounds) | (distances == 0))
        distances[stale_indices] = self.compute_center_distances(points[stale_indices])
        return distances
