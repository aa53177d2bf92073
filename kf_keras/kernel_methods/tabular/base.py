"""Base class of `KFRegressor` and `KFClassifier`: reads a table, learns the map and fits on it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.sparse import issparse
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_array, check_consistent_length
from sklearn.utils.validation import check_is_fitted

from kf_keras.kernel_methods.base import format_output_count
from kf_keras.kernel_methods.serialization import StorableEstimator
from kf_keras.kernel_methods.tabular.calendar_features import (
    append_calendar_features,
    select_calendar_features,
)
from kf_keras.kernel_methods.tabular.deduplication import merge_duplicate_rows
from kf_keras.kernel_methods.tabular.encoding import find_unused_columns, fit_encoding
from kf_keras.kernel_methods.tabular.feature_map import KERNEL, MappedRows
from kf_keras.kernel_methods.tabular.held_out_falkon import HeldOutFalkon
from kf_keras.kernel_methods.tabular.held_out_fit import (
    MAX_SEARCH_ROWS,
    HeldOutFit,
    HeldOutProblem,
    fit_exact_ridge,
    search_ridge,
)
from kf_keras.kernel_methods.tabular.importances import ColumnIndexedArray, PermutationImportance
from kf_keras.kernel_methods.tabular.plotting import plot_feature_map
from kf_keras.kernel_methods.tabular.training import (
    MAX_BUFFER_ROWS,
    TabularTrainingSet,
    compute_default_steps,
    learn_feature_map,
)
from kf_keras.solvers.matrix import NumpyMatrix
from kf_keras.tables.containers import convert_row_to_record, is_data_frame, is_record_list
from kf_keras.tables.schema import Columns
from kf_keras.utils import validation
from kf_keras.utils.progress import make_progress_bar

if TYPE_CHECKING:
    import keras
    from matplotlib.figure import Figure

_MIN_ROWS = 3
_MAX_HELD_OUT_ROWS = 2000
_MAX_ENCODING_ROWS = 50_000


def _validate_table(X: Any) -> Any:
    """Apply `check_array` to an array-like `X`. Return a frame, dict or masked array unchanged."""
    has_names = isinstance(X, Mapping) or getattr(getattr(X, "dtype", None), "names", None)
    if (
        has_names or is_data_frame(X) or is_record_list(X) or np.ma.isMaskedArray(X)
    ) and not issparse(X):
        return X
    array = np.array(X, dtype=object) if isinstance(X, list | tuple) else X
    return check_array(array, dtype=None, ensure_all_finite=False, input_name="X")


class BaseTabularEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, StorableEstimator):
    """Base class of the estimators for raw tables. `KFRegressor` documents the parameters."""

    coef_: np.ndarray
    intercept_: np.ndarray

    def __init__(
        self,
        *,
        n_steps: int | None = None,
        n_centers: int = 3000,
        memory_gb: float = 2.0,
        random_state: Any = None,
        verbose: bool | None = None,
    ) -> None:
        self.n_steps = n_steps
        self.n_centers = n_centers
        self.memory_gb = memory_gb
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _read_training_table(self, X: Any, y: Any) -> Columns:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        return Columns.from_table(_validate_table(X), "X")

    def _select_training_rows(
        self, table: Columns, y: np.ndarray, sample_weight: Any, n_outputs: int
    ) -> tuple[np.ndarray, np.ndarray, np.random.Generator]:
        """Merge duplicate rows, and shuffle the result.

        Returns:
            The row indices, their weights with a mean of 1, and the generator for later draws.
        """
        check_consistent_length(table.values, y)
        # Fail early, with a lower bound on the number of encoded features.
        self._compute_solver_budget(table, len(table), n_outputs, n_features=1)
        weights = validation.check_weights("sample_weight", sample_weight, len(table))
        row_indices, weights = merge_duplicate_rows(table.values, y, weights)
        if len(row_indices) < _MIN_ROWS:
            raise ValueError(
                f"{type(self).__name__} requires at least {_MIN_ROWS} distinct rows with a "
                f"positive weight. Received: {len(row_indices)} sample(s)"
            )
        rng = validation.make_generator(self.random_state)
        order = rng.permutation(len(row_indices))
        return row_indices[order], weights[order] / weights.mean(), rng

    @property
    def _max_exact_rows(self) -> int:
        """The number of rows at which an exact fit takes about as long as Falkon's setup."""
        return 3 * validation.check_positive_int("n_centers", self.n_centers)

    def _compute_solver_budget(
        self, table: Columns, n_rows: int, n_outputs: int, n_features: int
    ) -> float:
        """Return the bytes of `memory_gb` that remain after the copies of `table`.

        Args:
            table: The training table.
            n_rows: The number of rows to fit.
            n_outputs: The number of target columns.
            n_features: The number of encoded features.

        Raises:
            MemoryError: The training, the ridge search or the final fit exceeds `memory_gb`.
        """
        table_bytes = 2 * table.values.nbytes + 8.0 * len(table) * (4 + n_outputs)
        values_per_row = 4 * (n_features + n_outputs)
        if n_rows <= self._max_exact_rows:
            fit_bytes = 8.0 * n_rows * (n_rows + values_per_row + _MAX_HELD_OUT_ROWS)
        else:
            falkon = HeldOutFalkon(n_centers=self.n_centers)
            fit_bytes = falkon.estimate_peak_bytes(n_rows, n_features, n_outputs)
        n_search_rows = min(n_rows, MAX_SEARCH_ROWS, self._max_exact_rows)
        search_bytes = 8.0 * n_search_rows * (2.5 * n_search_rows + values_per_row)
        training_bytes = 40.0 * min(n_rows, MAX_BUFFER_ROWS) * n_features
        peak_bytes = max(fit_bytes, search_bytes, training_bytes)
        return peak_bytes + validation.compute_available_bytes(
            self.memory_gb,
            table_bytes + peak_bytes,
            f"{type(self).__name__} on {len(table):,} rows, {table.values.shape[1]:,} columns and "
            f"{format_output_count(n_outputs)}",
            "Lower `n_centers`, drop rows or columns",
        )

    def _fit_map_and_ridge(
        self, table: Columns, training_set: TabularTrainingSet, rng: np.random.Generator
    ) -> tuple[HeldOutFit, float]:
        """Learn the feature map without the held-out rows, and then fit all rows.

        Returns:
            The fit, and the learned factor that converts class scores to logits.
        """
        schema = replace(table, values=table.values[:0].copy())
        calendar_features = select_calendar_features(table)
        table = append_calendar_features(table, calendar_features)
        training_set = training_set._replace(values=table.values)
        values, row_indices, targets, weights, _ = training_set
        n_rows, class_name = len(row_indices), type(self).__name__
        n_held_out = min(max(n_rows // 6, min(n_rows // 3, 20)), _MAX_HELD_OUT_ROWS)
        is_categorical = [categories is not None for categories in table.categories]
        encoding, n_numeric_columns = fit_encoding(
            values[row_indices[:_MAX_ENCODING_ROWS]], is_categorical
        )
        budget_bytes = self._compute_solver_budget(
            table, n_rows, targets.shape[1], len(encoding.column_indices)
        )

        n_steps = validation.check_positive_int(
            "n_steps",
            compute_default_steps(n_rows - n_held_out) if self.n_steps is None else self.n_steps,
        )
        map_training_set = training_set._replace(row_indices=row_indices[:-n_held_out])
        with make_progress_bar(class_name, " steps", n_steps, self.verbose) as update_progress:
            feature_map, nugget, score_scale, losses = learn_feature_map(
                map_training_set, encoding, n_numeric_columns, n_steps, rng, update_progress
            )

        points = MappedRows(feature_map, values, row_indices)
        problem = HeldOutProblem(points, targets, weights, n_held_out)
        fit = search_ridge(problem, nugget, min(MAX_SEARCH_ROWS, self._max_exact_rows))
        if n_rows > self._max_exact_rows:
            falkon = HeldOutFalkon(
                n_centers=self.n_centers, memory_gb=budget_bytes / 1e9, random_state=rng
            )
            with make_progress_bar(class_name, " rows", None, self.verbose) as update_progress:
                fit = falkon.solve_problem(problem, fit.ridge, update_progress)
        elif len(fit.basis) < n_rows:
            fit = fit_exact_ridge(problem, fit.ridge)

        self._schema, self._calendar_features = schema, calendar_features
        self._feature_map, self._basis = feature_map, fit.basis
        self._permutation_importance = PermutationImportance.from_training_set(
            feature_map, fit.ridge, training_set, n_held_out
        )
        self.kernel_, self.penalty_, self.loss_curve_ = KERNEL, fit.ridge / n_rows, losses
        self.n_features_in_, self._n_features_out = len(schema.types), points.shape[1]
        self.__dict__.pop("feature_names_in_", None)
        if schema.names:
            self.feature_names_in_ = np.array(schema.names, dtype=object)
        return fit, score_scale

    def as_numbers(self, X: Any) -> np.ndarray:
        """Convert a table to the numeric input of the model that `to_keras` returns.

        Args:
            X: A data frame, a dict of columns, a list of records, one record or an array, with the
                columns of the training table. Other named columns are ignored.

        Returns:
            An array of shape (n, d + k). A category becomes its code, a missing value NaN, and a
            timestamp a number of seconds. The last k columns are the weekdays, hours and days of
            the year that are derived from timestamps.

        Raises:
            NotFittedError: The estimator is not fitted.
            ValueError: A column is absent, or a value is invalid for its column's type.
        """
        check_is_fitted(self, "coef_")
        table = _validate_table(convert_row_to_record(X, self._schema.names))
        if isinstance(table, np.ndarray) and table.shape[1:] not in ((), (self.n_features_in_,)):
            raise ValueError(
                f"X has {table.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        columns = self._schema.align_table(
            table, "X", reference_name="the training table", allow_extra_columns=True
        )
        return append_calendar_features(columns, self._calendar_features).values

    def _map_rows(self, X: Any) -> Any:
        """Return the points of the table `X`, as a lazy `MappedRows`."""
        values = self.as_numbers(X)
        return MappedRows(self._feature_map, values, np.arange(len(values)))

    def _compute_scores(self, X: Any) -> np.ndarray:
        matrix = NumpyMatrix(self._map_rows(X), self._basis, np.float64)
        return matrix.matmul(self.coef_) + self.intercept_

    def transform(self, X: Any) -> np.ndarray:
        """Map the rows to the learned space, for use with `kernel_` in any kernel method.

        Args:
            X: A table with the columns of the training table.

        Returns:
            The points, of shape (n, n_dimensions).

        Raises:
            NotFittedError: The estimator is not fitted.
            ValueError: A column is absent, or a value is invalid for its column's type.
        """
        return self._map_rows(X)[:]

    @property
    def _extended_schema(self) -> Columns:
        """The schema of the result of `as_numbers`."""
        return append_calendar_features(self._schema, self._calendar_features)

    @property
    def column_types_(self) -> dict[str | int, str]:
        """The type of each training column, to which later tables are coerced."""
        check_is_fitted(self, "coef_")
        return self._schema.get_type_names()

    @property
    def unused_columns_(self) -> dict[str | int, str]:
        """The training columns whose values the model cannot use, each with the reason."""
        check_is_fitted(self, "coef_")
        return find_unused_columns(self._feature_map.encoding, self._schema)

    @property
    def feature_importances_(self) -> ColumnIndexedArray:
        """The permutation importance of each column, of shape (d,), computed on first use.

        An entry is the increase in the held-out error when that column is permuted, as a fraction
        of the sum over all columns. The array accepts a column name as an index, and has `to_dict`.
        The entry of a timestamp includes those of its weekday, hour and day of the year.
        """
        check_is_fitted(self, "coef_")
        sources = [*range(self.n_features_in_), *(index for index, _ in self._calendar_features)]
        totals = np.bincount(sources, self._permutation_importance.importances)
        importances = totals.view(ColumnIndexedArray)
        importances.keys = tuple(map(self._schema.get_key, range(len(importances))))
        return importances

    def plot(self) -> "Figure":
        """Plot the importances, and the learned distances along the most important columns.

        Returns:
            A Matplotlib figure.

        Raises:
            NotFittedError: The estimator is not fitted.
        """
        check_is_fitted(self, "coef_")
        importances = self._permutation_importance.importances
        return plot_feature_map(self._feature_map, self._extended_schema, importances)

    def to_keras(self) -> "keras.Model":
        """Export the fitted estimator as a frozen float32 Keras model.

        Returns:
            A model that maps `as_numbers(X)` to predictions of shape (n, n_outputs), or to
            probabilities of shape (n, n_classes).

        Raises:
            NotFittedError: The estimator is not fitted.
            ValueError: The values of a column are too far from 0 for float32 to resolve them.
        """
        check_is_fitted(self, "coef_")
        import keras

        from kf_keras.kernel_methods.layer import build_expansion_layer
        from kf_keras.kernel_methods.tabular.map_layer import LearnedMap

        values = keras.Input((len(self._extended_schema.types),))
        points = LearnedMap.from_feature_map(self._feature_map, self._extended_schema)(values)
        scores = build_expansion_layer(self._basis, self.coef_, self.intercept_, None)(points)
        return keras.Model(values, self._build_keras_outputs(scores))

    def _build_keras_outputs(self, scores: Any) -> Any:
        """Convert the symbolic `scores` to the outputs of the model that `to_keras` returns."""
        return scores
