"""The parametric Kernel Flow, which learns the length scales of a kernel."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin, clone

from kf_keras.kernel_methods.base import BaseKernelModel
from kf_keras.kernel_methods.base_flow import BaseFlow, standardize_targets
from kf_keras.kernel_methods.direct import KernelRidge
from kf_keras.kernel_methods.falkon import Falkon
from kf_keras.kernel_methods.optimization import AdamWLoop
from kf_keras.kernels import Kernel, check_kernel
from kf_keras.solvers.basis import estimate_bandwidth_and_origin
from kf_keras.utils import validation

_MAX_EXACT_ROWS = 10_000
# With Falkon's default `n_centers`, the accuracy would drop sharply just above `_MAX_EXACT_ROWS`.
_N_FALKON_CENTERS = 5000


class KernelFlow(MultiOutputMixin, RegressorMixin, BaseFlow):
    """Kernel regression with length scales that are learned by Kernel Flows.

    Each step samples a batch and half of it, and updates the logarithms of the length scales with
    Adam to decrease the loss. The cost of a step does not depend on the number of rows.

    Args:
        kernel: A kernel from `kf_keras.kernels`; Gaussian if `None`. Its `sigma` is the initial
            length scale. Without one, the initial length scales are estimated from the data.
        per_feature: Whether to learn one length scale for each feature, or one for all.
        loss: "rho" (equation 1.2), "e2" (equation 1.3), or "loo" (the leave-one-out error).
        n_steps: The number of gradient steps.
        batch_size: The number of rows in a batch; all rows are used if there are fewer. The length
            scales are optimized for half this many rows, so a small batch suits a large dataset
            poorly.
        learning_rate: The initial step size in the logarithm of a length scale. It decays linearly
            to 0.
        nugget: The value added to the diagonal of the Gram matrix: the assumed noise variance, as a
            fraction of the variance of the targets.
        regressor: The estimator that predicts from the rescaled rows, such as
            `Falkon(penalty=1e-7)`. A clone of it is fitted with `kernel_`. `None` means
            `KernelRidge` for up to 10,000 rows and otherwise `Falkon` on 5,000 centers, with
            `penalty=nugget / n`.
        random_state: The seed or generator of the batches.
        verbose: Whether to show a progress bar, as in `Falkon`.

    Attributes:
        length_scales_: An array of shape (d,), in the units of each feature. A feature with a large
            length scale has little effect on the predictions.
        kernel_: The kernel with `sigma=1`, which applies to the output of `transform`.
        regressor_: The fitted regressor.
        loss_curve_: The loss of each batch, of shape (n_steps,).

    Example:
        >>> import numpy as np
        >>> from kf_keras.kernel_methods import KernelFlow
        >>> x = np.random.default_rng(0).normal(size=(300, 2))
        >>> flow = KernelFlow(random_state=0).fit(x, np.sin(3 * x[:, 0]))
        >>> relevant_scale, irrelevant_scale = flow.length_scales_
        >>> bool(irrelevant_scale > 3 * relevant_scale)
        True

    Reference:
        Yoo and Owhadi, arXiv 2002.08335, section 1.
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        per_feature: bool = True,
        loss: str = "e2",
        n_steps: int = 100,
        batch_size: int = 1024,
        learning_rate: float = 0.1,
        nugget: float = 1e-2,
        regressor: Any = None,
        random_state: Any = None,
        verbose: bool | None = None,
    ) -> None:
        self.kernel = kernel
        self.per_feature = per_feature
        self.loss = loss
        self.n_steps = n_steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.nugget = nugget
        self.regressor = regressor
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any) -> Self:
        """Learn the length scales, and then fit the regressor on all rows.

        Args:
            X: The training rows, of shape (n, d).
            y: Real targets, of shape (n,) or (n, n_outputs). Encode classes as one-hot columns.

        Returns:
            The fitted estimator.

        Raises:
            ValueError: A parameter or the data is invalid, or the Gram matrix of a batch is
                singular in float32.
            TypeError: `kernel` or `regressor` is not from this package.
            MemoryError: The regressor requires more than its `memory_gb`.
        """
        x, y = self._validate_fit_inputs(X, y)
        kernel = check_kernel(self.kernel)
        self.kernel_ = replace(kernel, sigma=1.0)
        regressor = self._make_regressor(len(x))
        initial_scales, origin = self._estimate_initial_scales(kernel, x)
        self.length_scales_, self.loss_curve_ = self._learn_length_scales(
            x, standardize_targets(y), initial_scales, origin
        )
        self.regressor_ = regressor.fit(x / self.length_scales_, y)
        return self

    def _make_regressor(self, n_rows: int) -> Any:
        """Return an unfitted regressor whose kernel is `kernel_`."""
        if self.regressor is not None:
            if not isinstance(self.regressor, BaseKernelModel):
                raise TypeError(
                    "`regressor` must come from kf_keras.kernel_methods. To use another estimator, "
                    "put KernelFlow before it in a pipeline. "
                    f"Received: regressor={self.regressor!r}"
                )
            return clone(self.regressor).set_params(kernel=self.kernel_)
        penalty = self.nugget / n_rows
        if n_rows <= _MAX_EXACT_ROWS:
            return KernelRidge(self.kernel_, penalty=penalty)
        return Falkon(
            self.kernel_,
            n_centers=_N_FALKON_CENTERS,
            penalty=penalty,
            random_state=self.random_state,
            verbose=self.verbose,
        )

    def _estimate_initial_scales(
        self, kernel: Kernel, x: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the initial length scales and the column medians of `x`, each of shape (d,)."""
        from sklearn.preprocessing import StandardScaler

        should_standardize = self.per_feature and kernel.sigma is None
        scales = StandardScaler().fit(x).scale_ if should_standardize else np.ones(x.shape[1])
        kernel, origin = estimate_bandwidth_and_origin(kernel, x / scales, np.ones(len(x)))
        return scales * kernel.widths(x.shape[1]), origin * scales

    def _learn_length_scales(
        self, x: np.ndarray, targets: np.ndarray, initial_scales: np.ndarray, origin: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the length scales, of shape (d,), and the batch losses, of shape (n_steps,)."""
        learning_rate = validation.check_positive_float("learning_rate", self.learning_rate)
        n_parameters = len(initial_scales) if self.per_feature else 1
        optimizer = AdamWLoop(n_parameters, self.n_steps, learning_rate)

        def differentiate_batch(row_indices: np.ndarray) -> tuple[float, np.ndarray]:
            points = (x[row_indices] - origin) / (initial_scales * np.exp(optimizer.parameters))
            loss, point_gradient = self._compute_loss_and_gradient(points, targets[row_indices])
            # The chain rule, with ∂points / ∂log(length_scales) = -points.
            scale_gradient = -np.sum(point_gradient * points, axis=0)
            return loss, scale_gradient if self.per_feature else scale_gradient.sum(keepdims=True)

        losses = optimizer.minimize_loss(self._sample_batches(len(x)), differentiate_batch)
        return initial_scales * np.exp(optimizer.parameters), losses

    def transform(self, X: Any) -> np.ndarray:
        """Divide the rows by `length_scales_`, for use with any kernel method at `sigma=1`.

        Args:
            X: The rows, of shape (n, d).

        Returns:
            The rescaled rows, of shape (n, d).

        Raises:
            NotFittedError: The estimator is not fitted.
            ValueError: `X` is not finite, or its features differ from those in `fit`.
        """
        return self._validate_new_rows(X) / self.length_scales_

    def predict(self, X: Any) -> np.ndarray:
        """Predict the targets with `regressor_`.

        Args:
            X: The rows, of shape (n, d).

        Returns:
            An array of shape (n,) if `y` was one-dimensional in `fit`, or else (n, n_outputs).

        Raises:
            NotFittedError: The estimator is not fitted.
            ValueError: `X` is not finite, or its features differ from those in `fit`.
        """
        points = self._validate_new_rows(X) / self.length_scales_
        return self.regressor_.predict(points)
