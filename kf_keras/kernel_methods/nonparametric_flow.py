"""The nonparametric Kernel Flow, which learns a deformation of the input space."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from sklearn.utils.multiclass import type_of_target

from kf_keras.kernel_methods.base_flow import BaseFlow, standardize_targets
from kf_keras.kernels import Kernel, check_kernel
from kf_keras.solvers.basis import CenterBasis, estimate_bandwidth_and_origin
from kf_keras.solvers.matrix import NumpyMatrix
from kf_keras.utils import validation

# A zero gradient has about this norm after float32 rounding. Normalizing must not amplify it.
_MIN_GRADIENT_NORM = 1e-6


class NonparametricKernelFlow(BaseFlow):
    """A transformer that learns a deformation F, such that the kernel k(F(x), F(x')) predicts `y`.

    Each step samples a batch and half of it, computes the negative gradient of the loss at the
    batch's points, extends it to a vector field by kernel interpolation, and moves every point
    along that field. The steps are stored, and `transform` applies them to new rows.

    The other arguments are as in `KernelFlow`. `nugget` also regularizes the interpolation of the
    gradient.

    Args:
        kernel: A kernel from `kf_keras.kernels`; Gaussian if `None`. If it has no `sigma`, the
            bandwidth is half the median distance of the rows from their median.
        step_size: The largest displacement of a batch's points in one step, in bandwidths.
        target_type: "classes", "continuous" or "auto". "auto" treats one column of strings or
            integers as classes, but raises an error if it has more than max(30, √n) values.
        memory_gb: The memory limit for the stored steps, in gigabytes. `fit` raises a
            `MemoryError` if they require more.

    Attributes:
        kernel_: The kernel, with its bandwidth.
        centers_: The points of each step's batch, of shape (n_steps, batch_size, d).
        coef_: An array of the same shape. Step t moves x by Σ_i k(x, centers_[t, i]) coef_[t, i].
        loss_curve_: The loss of each batch, of shape (n_steps,).

    Example:
        >>> from sklearn.datasets import make_moons
        >>> from kf_keras.kernel_methods import NonparametricKernelFlow
        >>> x, y = make_moons(200, random_state=0)
        >>> NonparametricKernelFlow(n_steps=50).fit_transform(x, y).shape
        (200, 2)

    Reference:
        Yoo and Owhadi, arXiv 2002.08335, section 1 and Figure 1.
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        loss: str = "e2",
        n_steps: int = 1000,
        batch_size: int = 128,
        step_size: float = 0.1,
        nugget: float = 0.3,
        target_type: str = "auto",
        memory_gb: float = 2.0,
        random_state: Any = None,
        verbose: bool | None = None,
    ) -> None:
        self.kernel = kernel
        self.loss = loss
        self.n_steps = n_steps
        self.batch_size = batch_size
        self.step_size = step_size
        self.nugget = nugget
        self.target_type = target_type
        self.memory_gb = memory_gb
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any) -> Self:
        """Learn the deformation.

        Args:
            X: The training rows, of shape (n, d).
            y: Class labels of shape (n,), or real targets of shape (n,) or (n, n_outputs).

        Returns:
            The fitted estimator.

        Raises:
            ValueError: A parameter or the data is invalid, or the Gram matrix of a batch is
                singular in float32.
            TypeError: `kernel` is not from `kf_keras.kernels`.
            MemoryError: The stored steps require more than `memory_gb`.
        """
        self._learn_deformation(X, y)
        return self

    def fit_transform(self, X: Any, y: Any) -> np.ndarray:
        """Learn the deformation and return the deformed rows, without a second pass over the steps.

        The arguments and the errors are as in `fit`.

        Returns:
            The deformed training rows, of shape (n, d).
        """
        return self._learn_deformation(X, y)

    def transform(self, X: Any) -> np.ndarray:
        """Apply all steps to the rows.

        Args:
            X: The rows, of shape (n, d).

        Returns:
            The deformed rows, of shape (n, d), in the units of `X`.

        Raises:
            NotFittedError: The estimator is not fitted.
            ValueError: `X` is not finite, or its features differ from those in `fit`.
        """
        return deque(self.staged_transform(X), maxlen=1).pop()

    def staged_transform(self, X: Any) -> Iterator[np.ndarray]:
        """Apply the steps to the rows one at a time.

        Args:
            X: The rows, of shape (n, d).

        Yields:
            The rows after each step, of shape (n, d).

        Raises:
            NotFittedError: The estimator is not fitted.
            ValueError: `X` is not finite, or its features differ from those in `fit`.
        """
        x = self._validate_new_rows(X)
        for centers, coefficients in zip(self.centers_, self.coef_, strict=True):
            x = self._apply_step(x, centers, coefficients)
            yield x

    def _apply_step(
        self, x: np.ndarray, centers: np.ndarray, coefficients: np.ndarray
    ) -> np.ndarray:
        basis = CenterBasis(self.kernel_, self._origin, centers)
        return x + NumpyMatrix(x, basis, np.float64).matmul(coefficients)

    def _encode_targets(self, y: np.ndarray) -> np.ndarray:
        """Return standardized real targets or centered one-hot classes, of shape (n, n_outputs)."""
        if self.target_type not in ("auto", "classes", "continuous"):
            raise ValueError(
                '`target_type` must be "auto", "classes" or "continuous". '
                f"Received: target_type={self.target_type!r}"
            )
        if self.target_type == "continuous" or (
            self.target_type == "auto"
            and type_of_target(y, "y", raise_unknown=True) not in ("binary", "multiclass")
        ):
            return standardize_targets(y)
        classes, labels = np.unique(y.reshape(len(y), -1).astype(str), axis=0, return_inverse=True)
        if self.target_type == "auto" and len(classes) > max(30, len(y) ** 0.5):
            raise ValueError(
                f"`y` has {len(classes):,} distinct values in {len(y):,} rows, which is too many "
                'to infer that they are classes. Set `target_type` to "continuous" or "classes". '
                "Received: target_type='auto'"
            )
        one_hot = labels.reshape(-1, 1) == np.arange(len(classes))
        return one_hot - one_hot.mean(axis=0)

    def _learn_deformation(self, X: Any, y: Any) -> np.ndarray:
        """Set the fitted attributes, and return the deformed training rows."""
        x, y = self._validate_fit_inputs(X, y)
        x, targets = x.astype(np.float64), self._encode_targets(y)
        step_size = validation.check_positive_float("step_size", self.step_size)
        batch_size, n_features = min(self.batch_size, len(x)), x.shape[1]
        shape = (self.n_steps, batch_size, n_features)
        validation.compute_available_bytes(
            self.memory_gb,
            16.0 * np.prod(shape),
            f"Storing {self.n_steps:,} steps of {batch_size:,} rows and {n_features:,} features",
            "Lower `n_steps` or `batch_size`",
        )
        kernel = check_kernel(self.kernel)
        estimated_kernel, self._origin = estimate_bandwidth_and_origin(kernel, x, np.ones(len(x)))
        self.kernel_ = replace(kernel, sigma=kernel.sigma or estimated_kernel.sigma / 2)
        bandwidths = self.kernel_.widths(n_features)

        self.centers_, self.coef_, losses = np.empty(shape), np.empty(shape), np.empty(self.n_steps)
        nugget_matrix = self.nugget * np.eye(batch_size)
        for step, row_indices in enumerate(self._sample_batches(len(x))):
            points = (x[row_indices] - self._origin) / bandwidths
            losses[step], gradient = self._compute_loss_and_gradient(points, targets[row_indices])
            gram = self.kernel_.at_unit_width(points, points, np)
            coefficients = cho_solve(cho_factor(gram + nugget_matrix), -gradient)
            max_norm = max(np.linalg.norm(gram @ coefficients, axis=1).max(), _MIN_GRADIENT_NORM)
            self.centers_[step] = x[row_indices]
            self.coef_[step] = coefficients * (step_size * bandwidths / max_norm)
            x = self._apply_step(x, self.centers_[step], self.coef_[step])
        self.loss_curve_ = losses
        return x
