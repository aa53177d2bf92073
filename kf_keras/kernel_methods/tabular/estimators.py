"""The regressor and the classifier for raw tables."""

from typing import Any, Self

import numpy as np
from scipy.special import softmax
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from kf_keras.kernel_methods.base import check_multiple_classes
from kf_keras.kernel_methods.tabular.base import BaseTabularEstimator
from kf_keras.kernel_methods.tabular.training import TabularTrainingSet
from kf_keras.kernel_methods.tabular.uncertainty import (
    compute_half_widths,
    fit_probability_calibration,
)
from kf_keras.tables.schema import Columns


class KFRegressor(MultiOutputMixin, RegressorMixin, BaseTabularEstimator):
    """Kernel regression on a raw table, with a kernel that is learned by Kernel Flows.

    A feature map applies a monotone warp and a scale to each column, and mixes the columns. It is
    trained to minimize the leave-one-out error within each batch. Kernel ridge regression then fits
    all mapped rows. A sixth of the rows, up to 2,000, are held out from the training of the map.
    Their errors determine the penalty and the prediction intervals.

    Args:
        n_steps: The number of gradient steps. `None` means 100 to 1,000, depending on the number
            of rows.
        n_centers: The number of centers for Falkon. Up to `3 * n_centers` rows are fitted exactly.
        memory_gb: The approximate memory limit in gigabytes, excluding the data. `fit` raises a
            `MemoryError` if it requires more.
        random_state: The seed or generator of the batches, the held-out rows and the centers.
        verbose: Whether to show a progress bar. With `None`, it appears on a terminal after two
            seconds.

    Attributes:
        kernel_: The kernel, which applies to the output of `transform`.
        penalty_: The selected λ.
        loss_curve_: The loss of each batch, of shape (n_steps,).

    Example:
        >>> import numpy as np
        >>> from kf_keras.kernel_methods import KFRegressor
        >>> rng = np.random.default_rng(0)
        >>> table = {"size": rng.random(300), "noise": rng.random(300), "city": ["A", "B"] * 150}
        >>> price = np.sin(6 * table["size"]) + (np.array(table["city"]) == "A")
        >>> model = KFRegressor(random_state=0).fit(table, price)
        >>> list(model.feature_importances_.to_dict())[-1]
        'noise'
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the feature map and fit the regressor.

        Args:
            X: A data frame, a dict of columns or an array, with n rows. Values may be missing.
            y: Real targets, of shape (n,) or (n, n_outputs).
            sample_weight: Non-negative weights of shape (n,). Only their ratios matter.

        Returns:
            The fitted estimator.

        Raises:
            ValueError: A parameter is invalid, a value is infinite, a target is missing, or fewer
                than 3 distinct rows have a positive weight.
            MemoryError: The fit requires more than `memory_gb`.
        """
        table = self._read_training_table(X, y)
        y = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
        y_columns = y.reshape(len(y), -1)
        row_indices, weights, rng = self._select_training_rows(
            table, y_columns, sample_weight, y_columns.shape[1]
        )
        means = np.average(y_columns[row_indices], axis=0, weights=weights)
        targets = y_columns[row_indices] - means
        # Divide by the largest magnitudes before squaring, which could otherwise overflow.
        max_magnitudes = np.abs(targets).max(axis=0).clip(min=1e-300)
        mean_squares = np.average((targets / max_magnitudes) ** 2, 0, weights)
        output_scales = max_magnitudes * np.sqrt(mean_squares).clip(min=1e-12)
        targets /= output_scales

        training_set = TabularTrainingSet(table.values, row_indices, targets, weights, None)
        fit, _ = self._fit_map_and_ridge(table, training_set, rng)
        self._has_1d_targets = y.ndim == 1
        self._held_out_residuals = fit.residuals * output_scales
        self._held_out_weights = weights[-len(fit.residuals) :].copy()
        self.coef_, self.intercept_ = fit.coefficients * output_scales, means
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the targets.

        Args:
            X: A table or a record with the columns of the training table.

        Returns:
            An array of shape (n,) if `y` was one-dimensional in `fit`, or else (n, n_outputs).

        Raises:
            NotFittedError: The estimator is not fitted.
            ValueError: A column is absent, or a value is invalid for its column's type.
        """
        scores = self._compute_scores(X)
        return scores[:, 0] if self._has_1d_targets else scores

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Predict an interval for each row and output.

        The coverage is marginal: it holds on average over rows from the training distribution. The
        intervals of one output have the same width for all rows.

        Args:
            X: A table or a record with the columns of the training table.
            coverage: The probability that an interval contains its target.

        Returns:
            The lower and the upper bounds, each with the shape of `predict(X)`.

        Raises:
            NotFittedError: The estimator is not fitted.
            ValueError: `X` is invalid, or `coverage` is not between 0 and 1 or is too high for the
                number of held-out rows.
        """
        predictions = self.predict(X)
        half_widths = compute_half_widths(
            self._held_out_residuals, self._held_out_weights, coverage
        )
        return predictions - half_widths, predictions + half_widths


class KFClassifier(ClassifierMixin, BaseTabularEstimator):
    """`KFRegressor` on one-hot classes, with probabilities that are calibrated on held-out rows.

    The feature map is trained to minimize the leave-one-out cross-entropy within each batch. The
    arguments and the other attributes are as in `KFRegressor`.

    Attributes:
        classes_: The sorted class labels, of shape (n_classes,).

    Example:
        >>> from sklearn.datasets import make_moons
        >>> from kf_keras.kernel_methods import KFClassifier
        >>> x, y = make_moons(400, noise=0.1, random_state=0)
        >>> KFClassifier(random_state=0).fit(x[:300], y[:300]).score(x[300:], y[300:]) > 0.95
        True
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the feature map, fit the classifier and calibrate its probabilities.

        Args:
            X: A data frame, a dict of columns or an array, with n rows. Values may be missing.
            y: The class labels, of shape (n,).
            sample_weight: Non-negative weights of shape (n,). Only their ratios matter.

        Returns:
            The fitted estimator.

        Raises:
            ValueError: A parameter is invalid, a value is infinite, a label is missing, or fewer
                than 3 distinct rows or 2 classes have a positive weight.
            MemoryError: The fit requires more than `memory_gb`.
        """
        table = self._read_training_table(X, y)
        label_codes = Columns.from_table(y, "y", is_typed=False).values
        if n_missing := np.count_nonzero(np.isnan(label_codes)):
            raise ValueError(
                "`y` must not contain missing labels (NaN or None); drop those rows. "
                f"Received: {n_missing:,} missing label(s)"
            )
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        row_indices, weights, rng = self._select_training_rows(
            table, labels[:, None], sample_weight, len(classes)
        )
        frequencies = np.bincount(labels[row_indices], weights, len(classes)) / len(row_indices)
        check_multiple_classes("KFClassifier", classes, frequencies)
        targets = (labels[row_indices, None] == np.arange(len(classes))) - frequencies

        training_set = TabularTrainingSet(table.values, row_indices, targets, weights, frequencies)
        fit, score_scale = self._fit_map_and_ridge(table, training_set, rng)
        held_out = slice(-len(fit.residuals), None)
        one_hot = targets[held_out] + frequencies
        self._calibration = fit_probability_calibration(
            one_hot - fit.residuals, one_hot, weights[held_out], score_scale
        )
        self.classes_, self.coef_, self.intercept_ = classes, fit.coefficients, frequencies
        return self

    def _build_keras_outputs(self, scores: Any) -> Any:
        from keras import ops

        return ops.softmax(self._calibration(scores, ops))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict the calibrated class probabilities.

        Args:
            X: A table or a record with the columns of the training table.

        Returns:
            An array of shape (n, n_classes), with the columns in the order of `classes_`.

        Raises:
            NotFittedError: The estimator is not fitted.
            ValueError: A column is absent, or a value is invalid for its column's type.
        """
        scores = self._compute_scores(X)
        return softmax(self._calibration(scores), axis=1)

    def predict(self, X: Any) -> np.ndarray:
        """Predict the most probable class of each row.

        Args:
            X: A table or a record with the columns of the training table.

        Returns:
            Labels from `classes_`, of shape (n,).

        Raises:
            NotFittedError: The estimator is not fitted.
            ValueError: A column is absent, or a value is invalid for its column's type.
        """
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]
