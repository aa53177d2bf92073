"""Base classes of the estimators: input validation, hyperparameter selection and prediction."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin, is_classifier
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from kf_keras.kernel_methods.serialization import StorableEstimator
from kf_keras.kernel_methods.tuning import MAX_TUNING_OUTPUTS, TuningResult, tune_hyperparameters
from kf_keras.kernels import Kernel, check_kernel
from kf_keras.solvers.basis import Basis, estimate_bandwidth_and_origin
from kf_keras.solvers.matrix import KernelMatrix, NumpyMatrix
from kf_keras.utils import validation
from kf_keras.utils.progress import ProgressCallback, make_progress_bar

# The number of arrays of a block's size that the conversion of scores to probabilities allocates.
_N_SCORE_COPIES = 8


def compute_default_basis_size(n_rows: int) -> int:
    """Return the default number of centers or random features: 5√n, clipped to [1000, 6000].

    The theory requires on the order of √n. The upper bound fits in the default `memory_gb`.
    """
    return int(np.clip(5 * math.sqrt(n_rows), 1000, 6000))


def format_output_count(n_outputs: int) -> str:
    """Return "1 output" or, for example, "3 outputs", for an error message."""
    return f"{n_outputs:,} output{'s' * (n_outputs > 1)}"


def check_multiple_classes(
    estimator_name: str, classes: np.ndarray, class_frequencies: np.ndarray
) -> None:
    """Check that at least two classes have rows with a positive weight.

    Args:
        estimator_name: The class name to use in the error message.
        classes: The class labels, of shape (n_classes,).
        class_frequencies: The weighted frequency of each class, of shape (n_classes,).

    Raises:
        ValueError: Only one frequency is positive.
    """
    if np.count_nonzero(class_frequencies) < 2:
        raise ValueError(
            f"{estimator_name} requires rows with a positive weight from at least 2 classes. "
            f"Received: 1 class, {classes[class_frequencies.argmax()]}"
        )


def _make_tuning_targets(targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Select up to `MAX_TUNING_OUTPUTS` columns, and scale each to a mean square of 1.

    The scaling makes all outputs contribute equally to the leave-one-out error.
    """
    targets = targets[:, :: math.ceil(targets.shape[1] / MAX_TUNING_OUTPUTS)]
    return targets / np.sqrt(np.average(targets**2, 0, weights)).clip(min=1e-12)


class BaseKernelEstimator(StorableEstimator):
    """Base class of the estimators that have a `kernel` parameter."""

    kernel: Kernel | None
    verbose: bool | None
    random_state: Any

    def set_params(self, **params: Any) -> Self:
        """Set the parameters of the estimator or of its kernel.

        Args:
            **params: New values by parameter name. A field of the kernel, such as `kernel__sigma`,
                replaces `kernel` with a modified copy.

        Returns:
            The estimator.

        Raises:
            ValueError: A name is not a parameter of the estimator, or a value is invalid for the
                kernel.
            TypeError: A name with the prefix `kernel__` is not a field of the kernel.
        """
        nested_names = [name for name in params if name.startswith("kernel__")]
        if fields := {name.removeprefix("kernel__"): params.pop(name) for name in nested_names}:
            params["kernel"] = replace(check_kernel(params.get("kernel", self.kernel)), **fields)
        return super().set_params(**params)

    def _make_generator(self) -> np.random.Generator:
        return validation.make_generator(self.random_state)

    def _make_progress_bar(
        self, total_rows: int | None = None
    ) -> AbstractContextManager[ProgressCallback]:
        return make_progress_bar(type(self).__name__, " rows", total_rows, self.verbose)


class BaseKernelModel(BaseKernelEstimator):
    """Base class of the models f(x) = intercept_ + Σ_j coef_[j] · basis_[j](x).

    Attributes:
        kernel_: The kernel, with its bandwidth.
        penalty_: The λ of the fit.
        basis_: The m basis functions.
        coef_: The coefficients, of shape (m, n_outputs).
        intercept_: The best constant model, of shape (n_outputs,). It is fitted before `coef_`.
    """

    penalty: float | None
    fit_intercept: bool
    memory_gb: float
    coef_: np.ndarray
    intercept_: np.ndarray
    basis_: Basis

    def _resolve_basis_size(self, x: np.ndarray, n_weighted_rows: int, n_outputs: int) -> int:
        """Return the number of basis functions of a fit to `x`.

        Args:
            x: The training rows, of shape (n, d).
            n_weighted_rows: The number of rows with a positive weight.
            n_outputs: The number of target columns.

        Raises:
            MemoryError: The fit requires more than `memory_gb`.
        """
        raise NotImplementedError

    def _select_hyperparameters(
        self,
        x: np.ndarray,
        get_targets: Callable[[np.ndarray], np.ndarray],
        n_outputs: int,
        weights: np.ndarray,
    ) -> np.ndarray:
        """Set `kernel_` and `penalty_`, tuning the bandwidth and the penalty if they are `None`.

        `x`, `get_targets` and `weights` are as in `tune_hyperparameters`.

        Returns:
            The origin of the basis: the median of each column of `x`, of shape (d,).
        """
        kernel = check_kernel(self.kernel)
        penalty = self.penalty
        if penalty is not None:
            penalty = validation.check_positive_float("penalty", penalty)
        _, origin = estimate_bandwidth_and_origin(replace(kernel, sigma=1.0), x, weights)
        if kernel.sigma is None or penalty is None:
            result = tune_hyperparameters(
                kernel,
                penalty,
                x,
                get_targets,
                weights,
                origin,
                basis_size=self._resolve_basis_size(x, int(np.count_nonzero(weights)), n_outputs),
                budget_bytes=self.memory_gb * 1e9,
                is_classification=is_classifier(self),
            )
            kernel = result.kernel
            penalty = penalty or self._select_ridge(result) / result.n_distinct_rows
        self.kernel_, self.penalty_ = kernel, penalty
        return origin

    def _select_ridge(self, result: TuningResult) -> float:
        """Return the ridge nλ for this model's loss. `result.ridge` is for the squared error."""
        return result.ridge

    def _make_prediction_matrix(self, x: np.ndarray) -> KernelMatrix:
        return NumpyMatrix(x, self.basis_, np.float64)

    def _compute_scores(
        self, X: Any, postprocess: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> np.ndarray:
        """Return `postprocess(f(X))`, computed in blocks of rows that fit in `memory_gb`.

        Args:
            X: The rows, of shape (n, d).
            postprocess: Maps a block of scores (block_size, n_outputs) to one result for each row.
        """
        check_is_fitted(self, "coef_")
        x = validate_data(self, X, reset=False)
        # Normalize the coefficients, so that they fit in float32 for any scale of the targets.
        output_scales = np.abs(self.coef_).max(axis=0).clip(min=1e-300)
        coefficients = self.coef_ / output_scales
        block_size = math.ceil(self.memory_gb * 1e9 / (8 * _N_SCORE_COPIES * len(output_scales)))
        template = postprocess(self.intercept_[None])
        results = np.empty((len(x), *template.shape[1:]), template.dtype)
        for start in range(0, len(x), block_size):
            block = slice(start, start + block_size)
            scores = self._make_prediction_matrix(x[block]).matmul(coefficients)
            results[block] = postprocess(scores * output_scales + self.intercept_)
        return results


class BaseRidge(MultiOutputMixin, RegressorMixin, BaseKernelModel):
    """Base class of the regressors that minimize the weighted mean of (y - f(x))², plus λ|f|²."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model.

        Args:
            X: The training rows, of shape (n, d). The array may be memory-mapped.
            y: The targets, of shape (n,) or (n, n_outputs).
            sample_weight: Non-negative weights of shape (n,). Only their ratios matter.

        Returns:
            The fitted estimator.

        Raises:
            ValueError: A parameter is invalid, or the data has a wrong shape or is not finite.
            TypeError: `kernel` is not from `kf_keras.kernels`.
            MemoryError: The fit requires more than `memory_gb`.
        """
        x, y = validate_data(self, X, y, multi_output=True, y_numeric=True)
        weights = validation.normalize_sample_weights(sample_weight, len(x))
        targets = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y", copy=True)
        self._has_1d_targets = targets.ndim == 1
        targets = targets.reshape(len(x), -1)
        intercept = np.einsum("i,ij->j", weights, targets) * bool(self.fit_intercept)
        targets -= intercept
        output_scales = np.abs(targets).max(axis=0).clip(min=1e-300)
        targets /= output_scales

        def get_targets(row_indices: np.ndarray) -> np.ndarray:
            return _make_tuning_targets(targets[row_indices], weights[row_indices])

        origin = self._select_hyperparameters(x, get_targets, targets.shape[1], weights)
        self.coef_ = self._fit_coefficients(x, targets, weights, origin) * output_scales
        self.intercept_ = intercept
        return self

    def _fit_coefficients(
        self, x: np.ndarray, targets: np.ndarray, weights: np.ndarray, origin: np.ndarray
    ) -> np.ndarray:
        """Set `basis_`, and return its coefficients, of shape (m, n_outputs).

        Args:
            x: The training rows, of shape (n, d).
            targets: The scaled targets minus the intercept, of shape (n, n_outputs).
            weights: The row weights, of shape (n,), which sum to 1.
            origin: The origin of the basis, of shape (d,).
        """
        raise NotImplementedError

    def predict(self, X: Any) -> np.ndarray:
        """Predict the targets.

        Args:
            X: The rows, of shape (n, d).

        Returns:
            An array of shape (n,) if `y` was one-dimensional in `fit`, or else (n, n_outputs).

        Raises:
            NotFittedError: The estimator is not fitted.
            ValueError: `X` is not finite, or its features differ from those in `fit`.
        """
        scores = self._compute_scores(X)
        return scores[:, 0] if self._has_1d_targets else scores
