"""Base class of the Kernel Flows estimators: random batches, and the loss and its gradient."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from kf_keras.kernel_methods.base import BaseKernelEstimator
from kf_keras.kernel_methods.optimization import compile_loss_and_gradient
from kf_keras.kernels import Kernel
from kf_keras.utils import validation
from kf_keras.utils.array_library import Tensor


@functools.lru_cache(maxsize=16)  # so that a grid search compiles once
def _compile_flow_loss(
    kernel: Kernel, loss_name: str, *shapes: tuple[int, ...]
) -> Callable[..., tuple[Tensor, Tensor]]:
    """Return a function from (points, targets, nugget) to the loss and its gradient in `points`."""
    from kf_keras.losses import e2, leave_one_out, rho

    def compute_loss(points: Tensor, targets: Tensor, nugget: Tensor) -> Tensor:
        gram = kernel.at_unit_width(points, points)
        if loss_name == "loo":
            return leave_one_out(gram, targets, nugget)
        # A batch is in random order, so its first half is a random subset.
        subset_mask = np.arange(points.shape[0]) < points.shape[0] // 2
        return (rho if loss_name == "rho" else e2)(gram, targets, subset_mask, nugget)

    return compile_loss_and_gradient(compute_loss, shapes)


def standardize_targets(y: np.ndarray) -> np.ndarray:
    """Scale real targets to mean 0 and variance 1, so that the loss is independent of their units.

    Args:
        y: The targets, of shape (n,) or (n, n_outputs).

    Returns:
        An array of shape (n, n_outputs).

    Raises:
        ValueError: `y` is not numeric.
    """
    from sklearn.preprocessing import scale  # slow to import, and only `fit` needs it

    try:
        targets = np.asarray(y, np.float64).reshape(len(y), -1)
    except ValueError as error:
        raise ValueError(f"`y` must contain real numbers or one-hot classes: {error}") from error
    # Subtracting the first row makes a constant column exactly 0, without rounding error.
    return scale(targets - targets[0])


class BaseFlow(OneToOneFeatureMixin, TransformerMixin, BaseKernelEstimator):
    """Base class of `KernelFlow` and `NonparametricKernelFlow`."""

    loss: str
    n_steps: int
    batch_size: int
    nugget: float
    kernel_: Kernel

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def _validate_fit_inputs(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        """Check the parameters that both flows have, and return `X` and `y` as arrays."""
        if self.loss not in ("rho", "e2", "loo"):
            raise ValueError(f'`loss` must be "rho", "e2" or "loo". Received: loss={self.loss!r}')
        if validation.check_positive_int("batch_size", self.batch_size) < 2:
            raise ValueError(
                "`batch_size` must be at least 2, because each batch is split in half. "
                f"Received: batch_size={self.batch_size}"
            )
        validation.check_positive_int("n_steps", self.n_steps)
        validation.check_positive_float("nugget", self.nugget)
        return validate_data(self, X, y, multi_output=True, ensure_min_samples=2)

    def _validate_new_rows(self, X: Any) -> np.ndarray:
        """Check that the estimator is fitted, and return `X` as a float64 array."""
        check_is_fitted(self, "loss_curve_")
        return validate_data(self, X, reset=False, dtype=np.float64)

    def _sample_batches(self, n_rows: int) -> Iterator[np.ndarray]:
        """Yield the row indices of each step's batch, in random order."""
        rng, batch_size = self._make_generator(), min(self.batch_size, n_rows)
        with self._make_progress_bar(total_rows=self.n_steps * batch_size) as update_progress:
            for _ in range(self.n_steps):
                yield rng.choice(n_rows, batch_size, replace=False)
                update_progress(batch_size)

    def _compute_loss_and_gradient(
        self, points: np.ndarray, targets: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Return the loss of a batch, and its gradient with respect to `points`.

        Args:
            points: The rows divided by the bandwidth, of shape (batch_size, d).
            targets: The centered targets, of shape (batch_size, n_outputs).

        Raises:
            ValueError: The loss or the gradient is not finite.
        """
        from keras import ops

        inputs = (points - np.median(points, axis=0), targets, self.nugget)
        kernel = replace(self.kernel_, sigma=None)
        differentiate_loss = _compile_flow_loss(kernel, self.loss, *map(np.shape, inputs))
        loss, gradient = map(ops.convert_to_numpy, differentiate_loss(*inputs))
        if not (np.isfinite(loss) and np.isfinite(gradient).all()):
            raise ValueError(
                "The Gram matrix of a batch is singular in float32. Increase `nugget`, or the "
                "kernel's `sigma` if the rows span hundreds of bandwidths. "
                f"Received: nugget={self.nugget}"
            )
        return float(loss), gradient.astype(np.float64)
