"""Row weights: validation, weighted value counts, and a positive approximation of signed ones."""

from typing import Any

import numpy as np

from kf_keras.tables.schema import Columns

_SHRINKAGE_ROWS = 20  # Pseudo-rows that shrink a region's mean sign toward the global one.
_MIN_MEAN_SIGN = 0.02


def read_weight_column(name: str, weights: Any, n_rows: int) -> np.ndarray:
    """Convert a column of finite weights, of any sign, to an array.

    Args:
        name: The argument's name, for error messages.
        weights: A table with one column, in any format that `Columns.from_table` accepts.
        n_rows: The required number of weights.

    Returns:
        The weights, shape (n_rows,).

    Raises:
        ValueError: `weights` has another shape, is not numeric, or is not finite.
    """
    table = Columns.from_table(weights, name)
    if table.values.shape != (n_rows, 1) or any(table.categories):
        raise ValueError(
            f"`{name}` must be one numeric column, with one weight for each of the {n_rows:,} "
            f"rows. Received: shape={table.values.shape}"
        )
    if np.isnan(table.values).any():
        raise ValueError(f"Input {name} contains NaN.")
    return table.values[:, 0]


def count_unique_values(
    column: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Count the distinct values of a column, ignoring NaN.

    Args:
        column: The values, shape (n,).
        weights: The row weights, shape (n,).

    Returns:
        The u distinct values in ascending order, the row count of each, and the total weight of
        each. All have shape (u,).
    """
    column = np.ascontiguousarray(column)
    is_present = ~np.isnan(column)
    if np.ptp(weights) == 0:  # Several times faster than computing the inverse indices.
        values, counts = np.unique(column[is_present], return_counts=True)
        return values, counts, counts * weights[0]
    values, inverse = np.unique(column[is_present], return_inverse=True)
    return values, np.bincount(inverse), np.bincount(inverse, weights[is_present])


def make_positive_weights(signed_weights: np.ndarray, region_indices: np.ndarray) -> np.ndarray:
    """Approximate signed weights by positive sampling weights with a similar sum in each region.

    An approximation suffices, because the residual enters the test exactly, as a shift of the
    reference's means.

    Args:
        signed_weights: The pool's weights, shape (N,).
        region_indices: The index of each row's nearest center, shape (N,).

    Returns:
        Positive weights with the same total, shape (N,).

    Raises:
        ValueError: The sum of `signed_weights` is not positive.
    """
    if not signed_weights.sum() > 0:
        raise ValueError(
            "`weights` must have a positive sum over the rows that are not centers, but the "
            "positive and negative weights nearly cancel."
        )
    magnitudes = np.abs(signed_weights)
    mean_signs = (
        np.bincount(region_indices, signed_weights) + _SHRINKAGE_ROWS * signed_weights.mean()
    ) / (np.bincount(region_indices, magnitudes) + _SHRINKAGE_ROWS * magnitudes.mean())
    positive_weights = magnitudes * mean_signs.clip(min=_MIN_MEAN_SIGN)[region_indices]
    return positive_weights * (signed_weights.sum() / positive_weights.sum())
