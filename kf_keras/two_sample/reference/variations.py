"""The validated nuisances of a reference, and their effect on its rows and weights."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kf_keras.tables.schema import Columns
from kf_keras.two_sample.nuisances import Moved, Nuisance, Rate, Reweighted
from kf_keras.two_sample.reference.weights import read_weight_column
from kf_keras.utils import validation


def _compute_row_shifts(
    name: str, nuisance: Moved, columns: Columns
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the c columns that move, and their shifts at ∓1σ, shape (2, N, c)."""
    varied_values = [
        columns.align_table(table, f"nuisances[{name!r}]").values
        for table in (nuisance.down, nuisance.up)
    ]
    if (row_counts := list(map(len, varied_values))) != [len(columns)] * 2:
        raise ValueError(
            f"The nuisance {name!r} must have the reference's {len(columns):,} rows, at -1σ and at "
            f"+1σ. Received: len(down)={row_counts[0]:,}, len(up)={row_counts[1]:,}"
        )
    shifts = np.nan_to_num(np.array(varied_values) - columns.values)
    is_moved = shifts.any(axis=(0, 1))
    is_categorical = np.array([categories is not None for categories in columns.categories])
    changes_missing = (np.isnan(varied_values) != np.isnan(columns.values)).any(axis=(0, 1))
    if invalid_indices := np.flatnonzero(changes_missing | (is_moved & is_categorical)).tolist():
        raise ValueError(
            f"The nuisance {name!r} changes categories or missing values in column "
            f"{columns.get_key(invalid_indices[0])!r}. `Moved` can only shift numbers; use "
            "`Reweighted` for other changes."
        )
    return np.flatnonzero(is_moved), shifts[:, :, is_moved]


def _compute_weight_changes(name: str, nuisance: Reweighted, weights: np.ndarray) -> np.ndarray:
    """Return the relative change of each weight at ∓1σ, shape (2, N)."""
    varied_weights = np.array(
        [
            read_weight_column(f"nuisances[{name!r}]", column, len(weights))
            for column in (nuisance.down, nuisance.up)
        ]
    )
    changes_sign = (np.sign(varied_weights) != np.sign(weights)) & (varied_weights != 0)
    if n_invalid := np.count_nonzero(changes_sign.any(axis=0)):
        raise ValueError(
            f"The nuisance {name!r} changes the sign of {n_invalid:,} weights, or makes zero "
            "weights nonzero. Each varied weight must be 0 or have the nominal weight's sign."
        )
    if not (min_sum := varied_weights.sum(axis=1).min()) > 0:
        raise ValueError(
            f"The weights of the nuisance {name!r} must have a positive sum. "
            f"Received: sum={min_sum:g}"
        )
    ratios = np.divide(
        varied_weights, weights, out=np.ones_like(varied_weights), where=weights != 0
    )
    return ratios - 1


def _interpolate_change(
    nuisance_value: float, one_sigma_changes: np.ndarray, row_indices: np.ndarray | None
) -> np.ndarray:
    """Scale the change at -1σ or +1σ, shape (2, N, ...), to `nuisance_value` for `row_indices`."""
    change = one_sigma_changes[int(nuisance_value > 0)]
    return abs(nuisance_value) * (
        change if row_indices is None else change.take(row_indices, axis=0)
    )


@dataclass(frozen=True, eq=False)
class Variations:
    """The effects of k nuisances on N rows. The dicts are keyed by the nuisance's index.

    Attributes:
        names: The name of each nuisance.
        log_rates: log(1 + share) for each `Rate` and 0 for the other nuisances, shape (k,).
        row_shifts: For each `Moved`, the indices of its c columns and their shifts at -1σ and +1σ,
            shape (2, N, c).
        weight_changes: For each `Reweighted`, the relative changes at -1σ and +1σ, shape (2, N).
    """

    names: tuple[str, ...]
    log_rates: np.ndarray
    row_shifts: dict[int, tuple[np.ndarray, np.ndarray]]
    weight_changes: dict[int, np.ndarray]

    @classmethod
    def from_nuisances(cls, nuisances: Any, columns: Columns, weights: np.ndarray) -> "Variations":
        """Validate the `nuisances` of `NPLM.fit` against the reference.

        Args:
            nuisances: A mapping from names to `Rate`, `Moved` or `Reweighted`.
            columns: The reference's N rows.
            weights: The reference's signed weights, shape (N,).

        Returns:
            The effects of the nuisances on all N rows.

        Raises:
            TypeError: `nuisances` is not such a mapping.
            ValueError: A nuisance is invalid or does not match the reference.
        """
        if not isinstance(nuisances, Mapping) or not all(
            isinstance(nuisance, Nuisance) for nuisance in nuisances.values()
        ):
            raise TypeError("`nuisances` must be a dict from names to Rate, Moved or Reweighted.")
        log_rates, row_shifts, weight_changes = np.zeros(len(nuisances)), {}, {}
        for index, (name, nuisance) in enumerate(nuisances.items()):
            if isinstance(nuisance, Rate):
                log_rates[index] = math.log1p(
                    validation.check_positive_float(f"nuisances[{name!r}]", nuisance.share)
                )
            elif isinstance(nuisance, Moved):
                row_shifts[index] = _compute_row_shifts(name, nuisance, columns)
            else:
                weight_changes[index] = _compute_weight_changes(name, nuisance, weights)
        return cls(tuple(map(str, nuisances)), log_rates, row_shifts, weight_changes)

    def select_rows(self, row_mask: np.ndarray) -> "Variations":
        """Return the variations of the rows where `row_mask`, shape (N,), is true."""
        # Unlike boolean indexing, `compress` keeps the -1σ and +1σ slices contiguous.
        row_shifts = {
            index: (column_indices, shifts.compress(row_mask, 1))
            for index, (column_indices, shifts) in self.row_shifts.items()
        }
        weight_changes = {
            index: changes.compress(row_mask, 1) for index, changes in self.weight_changes.items()
        }
        return Variations(self.names, self.log_rates, row_shifts, weight_changes)

    def make_scan_vectors(self, index: int, scan_values: np.ndarray) -> np.ndarray:
        """Return vectors ν, shape (s, k), that are 0 except for `scan_values` (s,) at `index`."""
        return np.outer(scan_values, np.arange(len(self.names)) == index)

    def move_rows(
        self, rows: np.ndarray, nuisance_values: np.ndarray, row_indices: np.ndarray | None = None
    ) -> np.ndarray:
        """Apply the `Moved` nuisances.

        Args:
            rows: The nominal rows, shape (N, d).
            nuisance_values: ν, shape (k,).
            row_indices: The n rows to return, or `None` for all.

        Returns:
            A shifted copy of the selected rows, shape (n, d).
        """
        rows = rows.copy() if row_indices is None else rows.take(row_indices, axis=0)
        for index, (column_indices, one_sigma_shifts) in self.row_shifts.items():
            shifts = _interpolate_change(nuisance_values[index], one_sigma_shifts, row_indices)
            for column_index, column_shifts in zip(column_indices, shifts.T, strict=True):
                rows[:, column_index] += column_shifts
        return rows

    def compute_weight_factors(
        self, nuisance_values: np.ndarray, row_indices: np.ndarray | None = None
    ) -> Any:
        """Compute the factors by which the `Reweighted` nuisances multiply the weights.

        Args:
            nuisance_values: ν, shape (k,).
            row_indices: The n rows whose factors to return, or `None` for all.

        Returns:
            The factors, shape (n,), or the scalar 1 if there is no `Reweighted` nuisance.
        """
        return math.prod(
            np.maximum(1 + _interpolate_change(nuisance_values[index], changes, row_indices), 0)
            for index, changes in self.weight_changes.items()
        )

    @cached_property
    def _max_weight_changes(self) -> dict[int, float]:
        return {
            index: float(np.abs(changes).max()) for index, changes in self.weight_changes.items()
        }

    def compute_max_weight_factor(self, nuisance_values: np.ndarray) -> float:
        """Return an upper bound on `compute_weight_factors(nuisance_values)`."""
        return math.prod(
            1 + abs(nuisance_values[index]) * max_change
            for index, max_change in self._max_weight_changes.items()
        )

    def compute_fingerprint(self) -> bytes:
        """Return a SHA-256 digest of the nuisances that does not depend on their order."""
        digest = hashlib.sha256()
        for name in sorted(self.names):
            index = self.names.index(name)
            digest.update(name.encode())
            for array in (
                self.log_rates[index],
                *self.row_shifts.get(index, ()),
                self.weight_changes.get(index, 0),
            ):
                digest.update(np.asarray(array, "<f8").tobytes())
        return digest.digest()
