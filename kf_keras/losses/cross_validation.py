"""The leave-one-out error of kernel regression, in closed form."""

from typing import Any

import numpy as np
from keras import ops

from kf_keras import backend
from kf_keras.backend import Tensor
from kf_keras.losses.checks import mask_invalid_with_nan, prepare_regression_inputs


@backend.define_custom_gradient
def _compute_residuals_from_inverse(matrix: Tensor, targets: Tensor, inverse: Tensor) -> Any:
    """Return (A Y)_i / A_ii, where A is the `inverse` of `matrix`. Only `matrix` has a gradient."""
    inverse_diagonal = backend.get_diagonal(inverse)[:, None]
    coefficients = backend.matmul(inverse, targets)
    residuals = coefficients / inverse_diagonal

    # dA = -A dK A needs one large matrix product here, and three with automatic differentiation.
    def compute_gradients(upstream: Tensor) -> tuple[Tensor, ...]:
        upstream = upstream / inverse_diagonal
        # The terms are separate products because jaxlib 0.10.2 miscompiles the fused one on a CPU.
        diagonal_term = backend.matmul(inverse * ops.sum(upstream * residuals, axis=1), inverse)
        coefficient_term = backend.matmul(
            backend.matmul(inverse, upstream), coefficients, transpose_b=True
        )
        return diagonal_term - coefficient_term, ops.zeros_like(targets), ops.zeros_like(inverse)

    return residuals, compute_gradients


def compute_leave_one_out_residuals(
    gram: Tensor, targets: Tensor, nuggets: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute each row's target minus its prediction from all other rows.

    Args:
        gram: The Gram matrix, of shape (n, n).
        targets: The targets, of shape (n, k). They receive no gradient.
        nuggets: The values that are added to the diagonal of `gram`: a scalar, or of shape (n,).

    Returns:
        The residuals, of shape (n, k), and a boolean scalar that is true if the solve succeeded.
    """
    identity = backend.make_identity(gram.shape[0])
    matrix = gram + nuggets * identity
    inverse, is_solved = backend.solve_positive_definite(ops.stop_gradient(matrix), identity)
    return _compute_residuals_from_inverse(matrix, targets, ops.stop_gradient(inverse)), is_solved


def compute_log_mean_square(residuals: Tensor, weights: Tensor) -> Tensor:
    """Compute the logarithm of the weighted mean squared residual.

    The logarithm keeps the magnitude of the gradient constant as the error decreases, and limits
    the influence of a batch that contains outliers.

    Args:
        residuals: A tensor of shape (n, k).
        weights: Row weights of shape (n,).

    Returns:
        A scalar.
    """
    weighted_sum = ops.sum(weights * ops.mean(residuals * residuals, axis=1))
    return ops.log(weighted_sum / ops.sum(weights) + 1e-12)


def leave_one_out(gram: Tensor, targets: Tensor, nugget: float = 0.0) -> Tensor:
    """Compute the logarithm of the mean squared leave-one-out residual.

    This is the mean term of e₂ when each row is held out in turn, instead of half of the batch.

    Args:
        gram: The Gram matrix K of the batch, of shape (n, n).
        targets: The targets, of shape (n,) or (n, k). They receive no gradient.
        nugget: The value that is added to the diagonal of K.

    Returns:
        A float32 scalar, which is NaN if K is singular in float32.

    Raises:
        ValueError: If the shapes do not match, or `nugget` is negative.
    """
    all_rows_mask = np.ones(gram.shape[0])
    gram, targets, weights = prepare_regression_inputs(gram, targets, all_rows_mask, nugget)
    residuals, is_solved = compute_leave_one_out_residuals(gram, targets, nugget)
    return mask_invalid_with_nan(compute_log_mean_square(residuals, weights), is_solved)
