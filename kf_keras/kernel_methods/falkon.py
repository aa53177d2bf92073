"""Falkon: models on m centers, fitted by preconditioned conjugate gradients."""

import warnings
from typing import Any, Self

import numpy as np
from scipy.special import expit, logit, softmax
from sklearn.base import ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from kf_keras.kernel_methods.base import BaseRidge, check_multiple_classes
from kf_keras.kernel_methods.base_nystrom import BaseNystromEstimator
from kf_keras.kernel_methods.tuning import MAX_TUNING_OUTPUTS, TuningResult
from kf_keras.kernels import Kernel
from kf_keras.solvers.iteration import (
    LogisticLoss,
    SolverResult,
    minimize_logistic_loss,
    solve_conjugate_gradients,
)
from kf_keras.utils import validation

_MIN_LOGISTIC_RIDGE = 0.02


class _BaseFalkon(BaseNystromEstimator):
    """The parameters and the convergence check of the iterative estimators."""

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        n_centers: int | None = None,
        centers: Any = None,
        penalty: float | None = None,
        fit_intercept: bool = True,
        tol: float = 0.03,
        max_iter: int = 300,
        memory_gb: float = 2.0,
        engine: str = "auto",
        random_state: Any = None,
        verbose: bool | None = None,
    ) -> None:
        self.kernel = kernel
        self.n_centers = n_centers
        self.centers = centers
        self.penalty = penalty
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.max_iter = max_iter
        self.memory_gb = memory_gb
        self.engine = engine
        self.random_state = random_state
        self.verbose = verbose

    def _validate_stopping_criteria(self) -> tuple[float, int]:
        """Return `tol` and `max_iter`, or raise a `ValueError` if one is not positive."""
        return (
            validation.check_positive_float("tol", self.tol),
            validation.check_positive_int("max_iter", self.max_iter),
        )

    def _record_convergence(self, solution: SolverResult) -> None:
        """Set `n_iter_` and `residual_`, and warn if the residual is above `tol` or NaN."""
        self.n_iter_, self.residual_ = solution.n_iter, solution.residual
        if not solution.residual <= self.tol:
            warnings.warn(
                f"{type(self).__name__} stopped after {solution.n_iter} iterations at a relative "
                f"residual of {solution.residual:.2g}, above tol={self.tol:g}. "
                "Increase `max_iter`, `penalty` or `tol`.",
                ConvergenceWarning,
                stacklevel=3,
            )


class Falkon(_BaseFalkon, BaseRidge):
    """The model of `NystromRidge`, fitted in a few iterations of O(nm) time (Rudi et al., 2017).

    The other arguments are as in `NystromRidge`.

    Args:
        tol: The iteration stops when, for each output, the objective can decrease by at most about
            tol² of its value. If it stops earlier, `fit` emits a `ConvergenceWarning`.
        max_iter: The maximum number of conjugate-gradient iterations.
        memory_gb: The memory limit in gigabytes, excluding the data. The blocks of K_nm that fit
            are cached, and the others are recomputed in each iteration.

    Attributes:
        n_iter_: The number of iterations of the fit.
        residual_: The final relative residual, which is compared with `tol`.

    Example:
        >>> import numpy as np
        >>> from kf_keras.kernel_methods import Falkon
        >>> x = np.random.default_rng(0).normal(size=(5000, 3))
        >>> Falkon(random_state=0).fit(x, np.sin(x[:, 0])).score(x, np.sin(x[:, 0])) > 0.99
        True
    """

    @staticmethod
    def _count_values_per_row(n_outputs: int) -> int:
        return 4 + 3 * n_outputs

    def _fit_coefficients(
        self, x: np.ndarray, targets: np.ndarray, weights: np.ndarray, origin: np.ndarray
    ) -> np.ndarray:
        tol, max_iter = self._validate_stopping_criteria()
        rng, n_outputs = self._make_generator(), targets.shape[1]
        with self._make_progress_bar() as update_progress:
            features = self._build_features(x, weights, origin, rng, update_progress, n_outputs)
            rhs = features.rmatmul(weights[:, None] * targets)
            solution = solve_conjugate_gradients(
                features.make_hessian_operator(self.penalty_, weights[:, None]),
                rhs,
                features.make_preconditioner(self.penalty_, weights, rng),
                tol,
                max_iter,
                mean_squares=np.einsum("i,ij,ij->j", weights, targets, targets),
            )
        self._record_convergence(solution)
        return features.compute_coefficients(solution.beta)


class LogisticFalkon(ClassifierMixin, _BaseFalkon):
    """Kernel logistic regression on m centers, by Newton steps that Falkon's iteration solves.

    It minimizes the weighted mean cross-entropy plus (λ/2)|f|². The model is one function for two
    classes, and otherwise a softmax over one function for each class. The arguments are as in
    `Falkon`, except that `max_iter` and `n_iter_` count Newton steps, and that the intercept is the
    logarithm of the class frequencies.

    Attributes:
        classes_: The sorted class labels, of shape (n_classes,).

    Example:
        >>> import numpy as np
        >>> from kf_keras.kernel_methods import LogisticFalkon
        >>> x = np.random.default_rng(0).normal(size=(2000, 2))
        >>> y = np.hypot(*x.T) > 1
        >>> LogisticFalkon(random_state=0).fit(x, y).score(x, y) > 0.97
        True
    """

    @staticmethod
    def _count_values_per_row(n_outputs: int) -> int:
        return 6 + 12 * n_outputs

    def _select_ridge(self, result: TuningResult) -> float:
        """Convert the ridge of the squared error to that of the logistic loss.

        A Newton step is a ridge fit with the row weights p(1 - p), whose mean is estimated by the
        mean squared error. For separable classes, such as on the features of a network's training
        set, the product tends to 0. The lower bound prevents overconfident probabilities on new
        rows, and slow convergence.
        """
        return max(result.ridge * result.error, _MIN_LOGISTIC_RIDGE)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the classifier.

        Args:
            X: The training rows, of shape (n, d). The array may be memory-mapped.
            y: The class labels, of shape (n,).
            sample_weight: Non-negative weights of shape (n,). Only their ratios matter.

        Returns:
            The fitted estimator.

        Raises:
            ValueError: A parameter is invalid, the data has a wrong shape or is not finite, or
                fewer than two classes have a positive weight.
            TypeError: `kernel` is not from `kf_keras.kernels`.
            MemoryError: The fit requires more than `memory_gb`.
        """
        x, y = validate_data(self, X, y)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        weights = validation.normalize_sample_weights(sample_weight, len(x))
        frequencies = np.bincount(labels, weights)
        check_multiple_classes("LogisticFalkon", classes, frequencies)
        if len(classes) > 2:
            output_labels, intercept = np.arange(len(classes)), np.log(frequencies.clip(min=1e-300))
        else:
            output_labels, intercept = np.array([1]), logit(frequencies[1:])
        n_outputs = len(output_labels)
        if not self.fit_intercept:
            intercept = np.zeros(n_outputs)

        tol, max_steps = self._validate_stopping_criteria()
        rng = self._make_generator()
        # The most frequent classes are sufficient to select the hyperparameters.
        frequency_order = np.argsort(-frequencies[output_labels], kind="stable")
        tuning_labels = output_labels[frequency_order[:MAX_TUNING_OUTPUTS]]

        def get_targets(row_indices: np.ndarray) -> np.ndarray:
            return (labels[row_indices, None] == tuning_labels) - frequencies[tuning_labels]

        origin = self._select_hyperparameters(x, get_targets, n_outputs, weights)
        with self._make_progress_bar() as update_progress:
            features = self._build_features(x, weights, origin, rng, update_progress, n_outputs)
            solution = minimize_logistic_loss(
                features,
                LogisticLoss(labels[:, None] == output_labels, weights),
                self.penalty_,
                beta=np.zeros((len(self.basis_), n_outputs)),
                scores=np.tile(intercept, (len(x), 1)),
                precondition=lambda curvatures: features.make_preconditioner(
                    self.penalty_, curvatures, rng
                ),
                tol=tol,
                max_steps=max_steps,
            )
        self._record_convergence(solution)
        self.classes_, self.intercept_ = classes, intercept
        self.coef_ = features.compute_coefficients(solution.beta)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """Compute the logits.

        Args:
            X: The rows, of shape (n, d).

        Returns:
            For two classes, the log odds of `classes_[1]`, of shape (n,). Otherwise, the logits, of
            shape (n, n_classes).

        Raises:
            NotFittedError: The estimator is not fitted.
            ValueError: `X` is not finite, or its features differ from those in `fit`.
        """
        scores = self._compute_scores(X)
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict the class probabilities.

        Args:
            X: The rows, of shape (n, d).

        Returns:
            An array of shape (n, n_classes), with the columns in the order of `classes_`.

        Raises:
            NotFittedError: The estimator is not fitted.
            ValueError: `X` is not finite, or its features differ from those in `fit`.
        """
        return self._compute_scores(X, _compute_probabilities)

    def predict(self, X: Any) -> np.ndarray:
        """Predict the most probable class of each row.

        Args:
            X: The rows, of shape (n, d).

        Returns:
            Labels from `classes_`, of shape (n,).

        Raises:
            NotFittedError: The estimator is not fitted.
            ValueError: `X` is not finite, or its features differ from those in `fit`.
        """
        class_indices = self._compute_scores(
            X, lambda scores: _compute_probabilities(scores).argmax(axis=1)
        )
        return self.classes_[class_indices]


def _compute_probabilities(scores: np.ndarray) -> np.ndarray:
    """Convert log odds (n, 1) or logits (n, n_classes) to probabilities (n, n_classes)."""
    return expit(scores * [-1, 1]) if scores.shape[1] == 1 else softmax(scores, axis=1)
