"""The permutation importance of each column of a table."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from kf_keras.kernel_methods.serialization import register_record
from kf_keras.kernel_methods.tabular.feature_map import KERNEL, TableFeatureMap
from kf_keras.kernel_methods.tabular.held_out_fit import HeldOutProblem, fit_exact_ridge
from kf_keras.kernel_methods.tabular.training import TabularTrainingSet

_MAX_FITTED_ROWS = 1500
_MAX_SCORED_ROWS = 1000


class ColumnIndexedArray(np.ndarray):
    """An array with one entry for each column, which also accepts a column name as an index.

    Attributes:
        keys: The name of each column, or its index if the table has no names.
    """

    keys: tuple[str | int, ...] = ()

    def __getitem__(self, index: Any) -> Any:
        return self.to_dict()[index] if isinstance(index, str) else np.asarray(self)[index]

    def to_dict(self) -> dict[str | int, float]:
        """Return the entries by column name, or else by column index, in descending order."""
        return dict(sorted(zip(self.keys, self.tolist(), strict=True), key=lambda item: -item[1]))


@register_record("importance_sample")
@dataclass(frozen=True, eq=False)
class PermutationImportance:
    """A sample of rows, from which the importances are computed on first use.

    A small exact fit on the first rows is scored on the last `n_held_out` rows, which were used
    neither for that fit nor for learning `feature_map`.

    Attributes:
        feature_map: The learned map.
        ridge: The nλ of the fit.
        values: The rows, of shape (n, d), in the format of `Columns.values`.
        targets: Their centered targets, of shape (n, n_outputs).
        weights: Their weights, of shape (n,).
        n_held_out: The number of rows to score.
    """

    feature_map: TableFeatureMap
    ridge: float
    values: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    n_held_out: int

    @classmethod
    def from_training_set(
        cls,
        feature_map: TableFeatureMap,
        ridge: float,
        training_set: TabularTrainingSet,
        n_held_out: int,
    ) -> Self:
        """Copy the sample from `training_set`, whose last `n_held_out` rows were held out."""
        n_rows, n_scored = len(training_set.row_indices), min(n_held_out, _MAX_SCORED_ROWS)
        indices = np.r_[: min(n_rows - n_held_out, _MAX_FITTED_ROWS), n_rows - n_scored : n_rows]
        return cls(
            feature_map,
            ridge,
            values=training_set.values[training_set.row_indices[indices]],
            targets=training_set.targets[indices],
            weights=training_set.weights[indices],
            n_held_out=n_scored,
        )

    @cached_property
    def importances(self) -> np.ndarray:
        """The increase in error when each column is permuted, of shape (d,), scaled to sum to 1."""
        encoding, linear_map, _ = self.feature_map
        fitted, held_out = slice(-self.n_held_out), slice(-self.n_held_out, None)
        features = encoding(self.values)
        centers, points = linear_map(features[fitted]), linear_map(features[held_out])
        problem = HeldOutProblem(centers, self.targets[fitted], self.weights[fitted], n_held_out=1)
        coefficients = fit_exact_ridge(problem, self.ridge).coefficients
        base_products, center_norms = points @ centers.T, np.sum(centers**2, axis=1)

        def compute_error(feature_changes: np.ndarray, directions: np.ndarray) -> float:
            """Return the squared error after the points move by `feature_changes @ directions`.

            The map is linear in the features, so this is a low-rank update of `base_products`.
            """
            products = base_products + feature_changes @ (directions @ centers.T)
            point_norms = np.sum((points + feature_changes @ directions) ** 2, axis=1)
            squared_distances = point_norms[:, None] + center_norms - 2 * products
            predictions = KERNEL.profile(squared_distances, np) @ coefficients
            squared_errors = (predictions - self.targets[held_out]) ** 2
            return float(np.sum(self.weights[held_out] @ squared_errors))

        base_error = compute_error(points[:, :0], points[:0])
        # The rows are in random order, so each cyclic shift pairs them at random.
        n_shifts = _MAX_SCORED_ROWS // self.n_held_out
        shifts = np.unique(np.linspace(0, self.n_held_out, n_shifts + 2, dtype=int)[1:-1])
        increases = np.zeros(self.values.shape[1])
        for column_index in np.unique(encoding.column_indices):
            feature_indices = np.flatnonzero(encoding.column_indices == column_index)
            column_features = features[held_out, feature_indices]
            directions = linear_map(feature_indices[:, None] == np.arange(features.shape[1]))
            errors = [
                compute_error(np.roll(column_features, shift, axis=0) - column_features, directions)
                for shift in shifts
            ]
            increases[column_index] = np.subtract(errors, base_error).mean().clip(min=0)
        return increases / max(increases.sum(), 1e-300)
