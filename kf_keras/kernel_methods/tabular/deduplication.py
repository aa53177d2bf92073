"""Sorts the rows of a table, and merges duplicate rows by summing their weights."""

import numpy as np

# The expected number of rows that equal a given row if the columns are independent.
_MIN_EXPECTED_COLLISIONS = 0.1
# The fraction of the repeated rows whose duplicates have different targets.
_MAX_CONFLICT_FRACTION = 0.1


def _mark_changes(column: np.ndarray) -> np.ndarray:
    """Return a mask of the values that differ from their predecessor, with NaN equal to NaN."""
    current, previous = column[1:], column[:-1]
    return np.r_[True, (current != previous) & ~(np.isnan(current) & np.isnan(previous))]


def _has_independent_duplicates(
    values: np.ndarray, row_indices: np.ndarray, group_ids: np.ndarray, is_first: np.ndarray
) -> bool:
    """Return whether equal rows are independent observations, as with a few discrete columns.

    They are if their targets often differ, or if independent columns would also produce duplicates.

    Args:
        values: The table, of shape (n, d).
        row_indices: The sorted indices of the rows with a positive weight.
        group_ids: For each of `row_indices`, an ID that equal rows have in common.
        is_first: For each of `row_indices`, whether its row or target differs from the previous.
    """
    group_sizes, target_counts = np.bincount(group_ids), np.bincount(group_ids, is_first)
    n_conflicting_rows = group_sizes[target_counts > 1].sum()
    if n_conflicting_rows > _MAX_CONFLICT_FRACTION * group_sizes[group_sizes > 1].sum():
        return True
    distinct_indices = row_indices[np.cumsum(group_sizes) - 1]
    expected_collisions = float(len(group_sizes))
    for column in values.T:
        counts = np.unique(column[distinct_indices], return_counts=True)[1]
        frequencies = counts / len(distinct_indices)
        expected_collisions *= float(frequencies @ frequencies)
        if expected_collisions < _MIN_EXPECTED_COLLISIONS:
            return False
    return True


def merge_duplicate_rows(
    values: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Merge the rows that have equal values and equal targets, and drop those with a weight of 0.

    A held-out row would be predicted from its duplicate, which rewards overfitting. Duplicates are
    kept only if they are independent observations, because new rows then have duplicates too.

    Args:
        values: The table, of shape (n, d).
        y: Real targets of shape (n, n_outputs), or class indices of shape (n, 1).
        weights: The row weights, of shape (n,).

    Returns:
        The indices of the remaining rows and their summed weights. The rows are sorted by content,
        so the fit does not depend on their original order.
    """
    row_indices = np.lexsort([weights, *y.T, *values.T])
    row_indices = row_indices[weights[row_indices] > 0]
    is_first = np.zeros(len(row_indices), bool)
    for column in values.T:
        is_first |= _mark_changes(column[row_indices])
    group_ids = np.cumsum(is_first) - 1
    for column in y.T:
        is_first |= _mark_changes(column[row_indices])
    if is_first.all() or _has_independent_duplicates(values, row_indices, group_ids, is_first):
        return row_indices, weights[row_indices]
    return row_indices[is_first], np.add.reduceat(weights[row_indices], np.flatnonzero(is_first))
